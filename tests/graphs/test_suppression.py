"""The rules of the result, with values worked out by hand, in the graph and in the reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnxpost import graphs, reference
from tests.support.helpers import KINDS, assert_same_detections, crowd, evaluate, floats

A, B = [0, 0, 10, 10], [0, 0, 10, 5]
FAR = [100, 100, 110, 110]


@pytest.fixture(params=["reference", "graph", "static"])
def batch_nms(request):
    def run(boxes, scores, **options):
        boxes, scores = floats(boxes), floats(scores)
        if request.param == "reference":
            return reference.nms(boxes, scores, **options)
        options["static"] = request.param == "static"
        if options["static"] and options.get("nms") == "matrix":
            options.setdefault("top_k", 1000)
        return evaluate(lambda b, s: graphs.nms(b, s, **options), boxes, scores, dynamic=2)

    return run


@pytest.fixture
def nms(batch_nms):
    """One image's detections as (anchor, label, score)."""

    def run(boxes, scores, **options):
        found = batch_nms([boxes], np.reshape(scores, (1, len(boxes), -1)), **options)
        rows = zip(found["anchors"][0], found["labels"][0], found["scores"][0], strict=True)
        return [(a, c, round(float(s), 5)) for a, c, s in rows][: found["count"][0]]

    return run


def test_overlap_at_the_threshold_stays(nms):
    assert nms([A, B], [0.9, 0.8], iou=0.5) == [(0, 0, 0.9), (1, 0, 0.8)]
    assert nms([A, B], [0.9, 0.8], iou=0.5, nms="soft-linear") == [(0, 0, 0.9), (1, 0, 0.8)]
    assert nms([A, B], [0.9, 0.8], iou=0.5, plus_one=True) == [(0, 0, 0.9)]


def test_gaussian(nms):
    assert nms([A, B], [0.9, 0.8], nms="soft-gaussian") == [(0, 0, 0.9), (1, 0, 0.48522)]


def test_linear(nms):
    assert nms([A, B], [0.9, 0.8], nms="soft-linear", iou=0.3) == [(0, 0, 0.9), (1, 0, 0.4)]
    assert nms([A, B], [0.9, 0.8], nms="soft-linear", iou=0.3, score=0.45) == [(0, 0, 0.9)]


def test_matrix_allows_for_how_suppressed_the_better_box_is(nms):
    # IoU: 1/2 of the first with the second, 1/3 with the third, and 2/3 between those two.
    found = nms([[0, 0, 10, 12], [0, 0, 10, 6], [0, 0, 10, 4]], [0.9, 0.8, 0.7], nms="matrix")
    assert found == [(0, 0, 0.9), (1, 0, 0.48522), (2, 0, round(0.7 * np.exp(-7 / 18), 5))]


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_rotated_boxes_overlap_as_they_lie(nms, kind):
    bar, upright = [0, 45, 100, 55], [45, 0, 55, 100]
    boxes = [[*bar, 0], [*bar, np.pi / 2], [*upright, np.pi / 2], [*bar, np.nan]]
    assert [row[0] for row in nms(boxes, [0.9, 0.8, 0.7, 0.95], nms=kind)] == [0, 1]


def test_a_suppressed_box_suppresses_nothing(nms):
    row = [A, [3, 0, 13, 10], [6, 0, 16, 10]]
    assert nms(row, [0.9, 0.8, 0.7], iou=0.5) == [(0, 0, 0.9), (2, 0, 0.7)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_score_threshold_is_strict_and_not_the_iou(nms, kind):
    assert nms([A, FAR], [0.5, 0.2], nms=kind, score=0.2, iou=0.8) == [(0, 0, 0.5)]


def test_labels_of_one_box(nms):
    assert nms([A], [0.6, 0.7], multi_label=True) == [(0, 1, 0.7), (0, 0, 0.6)]
    assert nms([A], [0.6, 0.7], multi_label=True, agnostic=True) == [(0, 1, 0.7)]
    assert nms([A], [0.6, 0.7]) == [(0, 1, 0.7)]


def test_the_class_filter_does_not_relabel(nms):
    assert nms([A, FAR], [[0.6, 0.7], [0.5, 0]], classes=[0]) == [(1, 0, 0.5)]
    assert nms([A, A], [[0.6, 0], [0, 0.9]], classes=[0], agnostic=True) == [(0, 0, 0.6)]


def test_a_class_has_its_own_threshold(nms):
    scores = [[0.45, 0, 0], [0, 0.15, 0], [0, 0, 0.3], [0.5, 0, 0.4]]
    boxes = [[20 * i, 0, 20 * i + 10, 10] for i in range(4)]
    own = {"class_score": {0: 0.5, 1: 0.1}}
    assert nms(boxes, scores, **own) == [(2, 2, 0.3), (1, 1, 0.15)]
    assert nms(boxes, scores, **own, multi_label=True) == [(3, 2, 0.4), (2, 2, 0.3), (1, 1, 0.15)]


@pytest.mark.parametrize("kind", ["soft-gaussian", "matrix"])
def test_a_decayed_score_must_pass_its_classes_threshold(nms, kind):
    assert nms([A, B], [0.9, 0.8], nms=kind, class_score={0: 0.5}) == [(0, 0, 0.9)]
    assert len(nms([A, B], [0.9, 0.8], nms=kind, class_score={0: 0.4}, score=0.6)) == 2


def test_a_box_that_is_too_small_suppresses_nothing(nms):
    assert nms([B, A], [0.9, 0.8], iou=0.3, min_size=6) == [(1, 0, 0.8)]
    assert nms([B, A], [0.9, 0.8], iou=0.3, min_size=5) == [(0, 0, 0.9)]
    assert nms([B, A], [0.9, 0.8], iou=0.3, min_size=6, plus_one=True) == [(0, 0, 0.9)]


def test_a_cap_for_each_class(nms):
    boxes = [[20 * i, 0, 20 * i + 10, 10] for i in range(3)]
    found = nms(boxes, [[0.9, 0], [0.8, 0], [0, 0.7]], top_k=1, top_k_per="class")
    assert found == [(0, 0, 0.9), (2, 1, 0.7)]


def test_top_k_comes_before_suppression(nms):
    assert nms([A, A, FAR], [0.9, 0.8, 0.7], top_k=2) == [(0, 0, 0.9)]


@pytest.mark.parametrize("kind", KINDS)
def test_equal_scores_go_by_anchor_then_class(nms, kind):
    found = nms([FAR, A], [[0, 0.5, 0.5], [0.5, 0, 0.5]], nms=kind, multi_label=True)
    assert [row[:2] for row in found] == [(0, 1), (0, 2), (1, 0), (1, 2)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_cap_keeps_the_best_of_all_classes(nms, kind):
    boxes = [[20 * i, 0, 20 * i + 10, 10] for i in range(12)]
    scores = np.repeat(np.eye(3), 4, 0) * np.linspace(0.4, 0.95, 12)[:, None]
    assert [row[0] for row in nms(boxes, scores, nms=kind, max_det=5)] == [11, 10, 9, 8, 7]


@pytest.mark.parametrize("kind", KINDS)
def test_classes_never_collide(nms, kind):
    boxes = [[600, 600, 700, 700], [-40, -40, 60, 60]]
    assert nms(boxes, [[0.9, 0], [0, 0.8]], nms=kind) == [(0, 0, 0.9), (1, 1, 0.8)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_disturbs_nothing(nms, kind, multi_label, bad):
    boxes = [A, [0, 0, 10, bad], A, FAR]
    scores = [[bad, 0, 0], [0.99, 0, 0], [0.9, 0, 0], [bad, 0.8, bad]]
    assert nms(boxes, scores, nms=kind, multi_label=multi_label) == [(2, 0, 0.9), (3, 1, 0.8)]


@pytest.mark.parametrize("kind", KINDS)
def test_empty_and_flipped_boxes_overlap_nothing(nms, kind):
    boxes = [A, [10, 10, 0, 0], [5, 5, 5, 5], [5, 5, 5, 5]]
    found = nms(boxes, [0.9, 0.8, 0.7, 0.6], nms=kind, iou=0)
    assert [row[2] for row in found] == [0.9, 0.8, 0.7, 0.6]


def test_negative_scores_hide_nothing(nms):
    assert nms([A], [-5, 0.3]) == [(0, 1, 0.3)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("anchors", [0, 5])
@pytest.mark.parametrize("multi_label", [False, True])
def test_nothing_found(batch_nms, kind, anchors, multi_label):
    boxes, scores = np.ones((2, anchors, 4)), np.zeros((2, anchors, 3))
    found = batch_nms(boxes, scores, nms=kind, score=0, top_k=3, multi_label=multi_label)
    assert_array_equal(found["count"], np.zeros(2, np.int32), strict=True)
    assert_array_equal(found["boxes"], np.zeros((2, 300, 4), np.float32), strict=True)
    assert_array_equal(found["scores"], np.zeros((2, 300), np.float32), strict=True)
    assert_array_equal(found["labels"], np.full((2, 300), -1, np.int32), strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_images_do_not_see_each_other(batch_nms, kind):
    boxes, scores = crowd(0)
    alone = batch_nms(boxes, scores, nms=kind)
    together = batch_nms(np.tile(boxes, (3, 1, 1)), [scores[0], scores[0] * 0, scores[0]], nms=kind)
    assert together["count"].tolist() == [alone["count"][0], 0, alone["count"][0]]
    assert alone["count"][0] > 10
    for name in alone:
        assert_array_equal(together[name][[0, 2]], alone[name][[0, 0]])


def test_soft_nms_takes_a_threshold_from_the_graph():
    found = evaluate(
        lambda b, s, iou: graphs.soft_nms(b, s, "linear", iou=iou, max_det=2),
        floats([[A, B]]),
        floats([[[0.9], [0.8]]]),
        floats(0.3),
    )
    assert_allclose(found["scores"], [[0.9, 0.4]])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("kind", "name", "fed", "acts_as"),
    [
        ("soft-gaussian", "sigma", -0.5, 1e-6),
        ("soft-gaussian", "sigma", np.nan, 0.5),
        ("matrix", "sigma", 0, 1e-6),
        ("matrix", "sigma", np.inf, 1e6),
        ("hard", "iou", 7, 1),
        ("hard", "iou", np.nan, 0.7),
        ("soft-linear", "iou", -np.inf, 0),
        ("soft-linear", "score", -1, 0),
        ("hard", "score", np.nan, 0.25),
    ],
)
def test_a_threshold_that_is_fed_is_clamped_to_its_range(kind, name, fed, acts_as, static):
    boxes, scores = crowd(0, anchors=12)
    options = {"nms": kind, "static": static, "top_k": 12}
    found = evaluate(
        lambda b, s, value: graphs.nms(b, s, **options, **{name: value}), boxes, scores, floats(fed)
    )
    assert_same_detections(found, reference.nms(boxes, scores, **options, **{name: acts_as}))
