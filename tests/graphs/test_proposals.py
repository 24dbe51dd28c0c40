"""Anchors, matching, proposals and the box head's post-processing."""

import numpy as np
import pytest

from onnxpost import OnnxpostError
from onnxpost.graphs.two_stage.box_head import box_detections
from onnxpost.graphs.two_stage.proposals import make_anchors, match_anchors, rpn_proposals
from onnxpost.reference.two_stage import box_head as reference_box_head
from onnxpost.reference.two_stage import proposals as reference_proposals
from onnxpost.spec.style import STYLES, AnchorStyle
from tests.support.helpers import OPSETS, assert_same_detections, crowd, evaluate, floats

SIZE, STRIDES = (100, 136), [8, 16]
SOME_OPSETS = [11, 17, OPSETS[-1]]


def small(name, **changes):
    style = STYLES[name]
    return style.replace(
        anchors=style.anchors.replace(sizes=[[24], [48]]),
        proposals=style.proposals.replace(**{"top_k": 150, "count": 120} | changes),
    )


def rpn_maps(channels=3, batch=3):
    rng, sides = np.random.default_rng(0), [(13, 17), (7, 9)]
    # Rounding makes many logits equal.
    logits = [floats(rng.normal(size=(batch, channels, *side)).round(1)) for side in sides]
    return logits, [floats(rng.normal(0, 0.3, (batch, 12, *side))) for side in sides]


def propose(logits, deltas, style, opset=17):
    def build(*maps):
        return rpn_proposals(maps[:2], maps[2:], STRIDES, SIZE, style)

    return evaluate(build, *logits, *deltas, opset=opset, dynamic=1)


def test_anchors_by_hand():
    style, grid = AnchorStyle(sizes=[[32]]), np.zeros((1, 1, 13, 17), np.float32)
    found = evaluate(lambda m: make_anchors([m], [64], (800, 1088), style), grid, dynamic=4)
    assert found[:3].tolist() == [[-23, -11, 23, 11], [-16, -16, 16, 16], [-11, -23, 11, 23]]
    assert (found[[3, 17 * 3]] - found[0]).tolist() == [[64, 0, 64, 0], [0, 61, 0, 61]]
    style = STYLES["detectron2"].anchors.replace(sizes=[[32, 64]], ratios=[0.25, 1], offset=0.5)
    found = evaluate(lambda m: make_anchors([m], [4], (52, 68), style), grid)
    assert found[:3].tolist() == [[-30, -6, 34, 10], [-14, -14, 18, 18], [-62, -14, 66, 18]]


@pytest.mark.parametrize("name", STYLES)
def test_anchors_of_a_pyramid_at_dynamic_sizes(name):
    style, (maps, _) = STYLES[name].anchors.replace(sizes=[[20, 30], [50]]), rpn_maps()
    found = evaluate(
        lambda image, *m: make_anchors(m, STRIDES, (image.size(0), image.size(1)), style),
        *(np.zeros((*SIZE, 1, 1), np.float32), *maps),
        dynamic=4,
    )
    np.testing.assert_array_equal(
        found, reference_proposals.make_anchors(maps, STRIDES, SIZE, style)
    )


@pytest.mark.parametrize("opset", SOME_OPSETS)
def test_matching(opset):
    def both(priors, boxes, **settings):
        found = evaluate(
            lambda a, b: match_anchors(a, b, **settings), priors, boxes, opset=opset, dynamic=1
        )
        assert (
            found.tolist() == reference_proposals.match_anchors(priors, boxes, **settings).tolist()
        )
        return found.tolist()

    priors = floats([[0, 0, 10, 10], [0, 0, 10, 5], [0, 0, 10, 2], [50, 50, 60, 60]])
    boxes = floats([[58, 58, 70, 70], [0, 0, 10, 10], [200, 200, 210, 210]])
    assert both(priors, boxes) == [1, -2, -1, 0]
    assert both(priors, boxes, low=0.2, high=0.5, rescue=False) == [1, 1, -2, -1]
    assert both(priors, boxes[:0]) == [-1] * 4
    assert both(priors[:0], boxes) == []
    assert {-2, -1, 0} <= set(both(crowd(0, anchors=200)[0][0], crowd(1, anchors=5)[0][0]))


@pytest.mark.parametrize("opset", SOME_OPSETS)
@pytest.mark.parametrize(
    "style", [small("torchvision"), small("detectron2", top_k=5000, score=0.7, min_side=20)]
)
def test_proposals(opset, style):
    logits, deltas = rpn_maps()
    for level in logits:
        level[1] = np.nan
    logits[0][0, 0, :3], deltas[0][0, 2, 5], deltas[1][2, 0] = np.inf, np.inf, np.nan
    found = propose(logits, deltas, style, opset)
    expected = reference_proposals.rpn_proposals(logits, deltas, STRIDES, SIZE, style)
    assert found["count"].tolist() == expected["count"].tolist()
    assert found["count"][1] == 0 < found["count"][0]
    np.testing.assert_allclose(found["boxes"], expected["boxes"], atol=1e-4)


@pytest.mark.parametrize(
    ("background", "channels"),
    [
        ("first-half", [3, 4, 5]),
        ("second-half", [0, 1, 2]),
        ("even", [1, 3, 5]),
        ("odd", [0, 2, 4]),
    ],
)
def test_two_channels_of_objectness(background, channels):
    logits, deltas = rpn_maps()
    pairs = [np.zeros_like(level, shape=(3, 6, *level.shape[2:])) for level in logits]
    for pair, level in zip(pairs, logits, strict=True):
        pair[:, channels] = level
    style, expected = (
        small("torchvision", background=background),
        propose(logits, deltas, small("torchvision")),
    )
    for found in (
        propose(pairs, deltas, style),
        reference_proposals.rpn_proposals(pairs, deltas, STRIDES, SIZE, style),
    ):
        np.testing.assert_allclose(found["boxes"], expected["boxes"], atol=1e-4)
    with pytest.raises(OnnxpostError, match="set background"):
        propose(pairs, deltas, small("torchvision"))


@pytest.mark.parametrize(
    ("name", "columns"), [("torchvision", 20), ("detectron2", 16), ("torchvision", 4)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nms": "soft-linear", "multi_label": False},
        {"nms": "soft-gaussian", "agnostic": True},
        {"nms": "matrix", "classes": [1, 3]},
        {"nms": "none", "top_k": 9},
        {"agnostic": True, "plus_one": True},
        {"top_k": 4, "top_k_per": "class", "max_det": 7, "plus_one": True},
    ],
    ids=str,
)
def test_box_detections(name, columns, options):
    rng, regions = np.random.default_rng(0), crowd(0)[0][0]
    logits, deltas = floats(rng.normal(0, 2, (60, 5))), floats(rng.normal(size=(60, columns)))
    logits[0, 1], logits[1, 2], deltas[2], deltas[3] = np.nan, np.inf, np.inf, 900
    images, arguments = rng.choice([0, 2], 60), ((70, 80), STYLES[name])
    found = evaluate(
        lambda r, x, d, i: box_detections(r, x, d, *arguments, i, 3, **options),
        *(regions, logits, deltas, images),
        opset=11 if columns == 4 else 18,
        dynamic=1,
    )
    expected = reference_box_head.box_detections(
        regions, logits, deltas, *arguments, images, 3, **options
    )
    assert_same_detections(found, expected)
    np.testing.assert_array_equal(found["anchors"], expected["anchors"])
    assert (0 if name == "torchvision" else 4) not in found["labels"]


def test_each_class_has_its_own_box():
    logits = np.log(floats([[0.5, 0.3, 0.2]]))
    deltas = floats([[9, 9, 9, 9, 10, 0, 0, 0, 0, 0, 5 * np.log(4), 0]])
    found = evaluate(
        lambda *given: box_detections(*given, (100, 100)),
        floats([[10, 10, 30, 20]]),
        logits,
        deltas,
    )
    assert found["labels"][0, :3].tolist() == [1, 2, -1]
    np.testing.assert_allclose(found["scores"][0, :2], [0.3, 0.2], 1e-6)
    np.testing.assert_allclose(found["boxes"][0, :2], [[30, 10, 50, 20], [0, 10, 60, 20]], 1e-6)
