"""--tile: sliced inference inside the graph."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper
from PIL import Image

import onnxpost
from compatibility.detectors import shapes_model
from onnxpost import Detector, OnnxpostError
from onnxpost.graphs.frames import tiles
from onnxpost.graphs.suppression.candidates import NmsParams
from onnxpost.model.structure import all_graphs, metadata_of
from onnxpost.reference import iou
from onnxpost.reference.frames.tiles import tile_windows
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import Options
from tests.support.helpers import SHAPES, constant_detector, evaluate

SCENES = [generate_scene(seed) for seed in range(12)]
MOSAIC = np.vstack([np.hstack([s.image for s in SCENES[row::3]]) for row in range(3)])
TRUTH = np.vstack([s.boxes + [i // 3 * 160, i % 3 * 160] * 2 for i, s in enumerate(SCENES)])
OLD = constant_detector([[[[0, 0, 9, 9], [9, 9, 99, 640]]], [[[0.1, 0.2], [0.1, 0.9]]]], opset=11)
OPTIONS = Options(tile=1000, max_det=5)


def tiled(detector=SHAPES, **options):
    return onnxpost.attach(detector, **{"tile": 160, "verify": False} | options)


def merged(*found, nms="hard", width=180):
    """Each of `found` is a window's number, a box from x1 to x2 in the frame, and its score.

    The unit is 10 pixels. The windows are the whole frame, and tiles from 0, 80, 160 and so on.
    """
    windows = tile_windows((1000, 10 * width), OPTIONS)
    boxes, scores = (np.zeros((len(windows), 5, *more), np.float32) for more in ([4], []))
    for row, (window, x1, x2, score) in enumerate(found):
        x1, x2 = np.multiply([x1, x2], 10) - windows[window, 0]
        boxes[window, row], scores[window, row] = (x1, 100, x2, 200), score

    def merge(windows, boxes, scores):
        params = NmsParams.of(windows.graph, OPTIONS.replace(nms=nms, score=0.01))
        labels = (scores * 0).astype(np.int32)
        each = {"boxes": boxes, "scores": scores, "labels": labels}
        return tiles.merge_tiles(windows, each, params, 1)

    result = evaluate(merge, windows, boxes, scores)
    rows = np.c_[result["boxes"][0, :, ::2] / 10, result["scores"][0]][: result["count"][0]]
    return rows.astype(float).round(3).tolist()


@pytest.mark.parametrize("nms", ["hard", "soft-gaussian"])
@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([], []),
        ([(1, 90, 100, 0.9), (2, 90, 130, 0.5)], [[90, 130, 0.5]]),  # whole in the next tile
        ([(0, 50, 140, 0.4), (1, 50, 100, 0.9), (2, 80, 140, 0.8)], [[50, 140, 0.4]]),
        ([(1, 50, 100, 0.7), (2, 80, 140, 0.8)], [[50, 140, 0.8]]),  # whole nowhere
        ([(1, 50, 100, 0.7), (2, 80, 140, 0.7)], [[50, 140, 0.7]]),
        ([(1, 90, 100, 0.7)], [[90, 100, 0.7]]),
        ([(1, 50, 100, 0.7)], []),  # large, and yet no other run sees anything there
        ([(2, 170, 180, 0.9), (1, 0, 10, 0.8)], [[170, 180, 0.9], [0, 10, 0.8]]),
    ],
)
def test_a_fragment_neither_survives_beside_its_object_nor_suppresses_it(found, expected, nms):
    assert merged(*found, nms=nms) == expected


def test_a_small_object_does_not_explain_a_large_fragment():
    found = (1, 20, 100, 0.7), (2, 80, 150, 0.6), (2, 83, 98, 0.8)
    assert merged(*found) == [[83, 98, 0.8], [20, 150, 0.7]]


def test_within_an_object_of_the_whole_frame_only_small_whole_boxes_are_objects():
    whole, small, large, cut = (
        (0, 5, 175, 0.5),
        (1, 9, 20, 0.9),
        (1, 30, 70, 0.8),
        (2, 80, 90, 0.7),
    )
    assert merged(whole, small, large, cut) == [[9, 20, 0.9], [5, 175, 0.5]]
    assert len(merged(small, large, cut)) == 3
    assert len(merged((0, 5, 175, 0.1), small, large, cut)) == 4  # too doubtful to overrule them


@pytest.mark.parametrize("scores", [(9, 8, 7, 6, 5), (5, 6, 7, 8, 9), (9, 5, 8, 5, 9)])
def test_fragments_join_across_any_number_of_tiles(scores):
    found = [
        (n + 1, max(80 * n, 20), min(80 * n + 100, 400), score / 10)
        for n, score in enumerate(scores)
    ]
    assert merged(*found, width=420) == [[20, 400, 0.9]]


def test_tiles_invent_nothing_inside_a_bus_or_its_passengers(zoo):
    photo = Image.open(zoo / "images/bus.jpg")
    model = tiled(zoo / "models/yolov8n.onnx", tile=640, fuse=True)
    found = Detector(model)(photo.resize((2 * photo.width, 2 * photo.height)))
    assert sorted(found.labels) == [0, 0, 0, 0, 5]


@settings(max_examples=25)
@given(st.integers(1, 400), st.integers(1, 400), st.integers(32, 200), st.floats(0, 0.9))
def test_tiles_cover_the_frame(height, width, side, overlap):
    options = Options(tile=side, overlap=overlap)
    windows = evaluate(
        lambda size: tiles.tile_windows(size.graph, (size[:1], size[1:]), options), [height, width]
    )
    assert_array_equal(windows, tile_windows((height, width), options))
    covered = np.zeros((height, width), bool)
    for x1, y1, x2, y2 in windows[len(windows) > 1 :]:
        covered[y1:y2, x1:x2] = True
        assert (y2 - y1, x2 - x1) == (min(side, height), min(side, width))
    assert covered.all()


def test_tiles_find_what_the_whole_frame_misses():
    def recall(model):
        return (iou(TRUTH, Detector(model)(MOSAIC).boxes).max(1, initial=0) > 0.7).mean()

    assert recall(tiled()) > 0.85 > 0.6 > recall(tiled(tile=None))


@pytest.mark.parametrize("nms", ["hard", "soft-gaussian", "soft-linear"])
def test_a_small_frame_runs_once_and_scores_decay_once(nms):
    frame, options = SCENES[3].image, {"nms": nms, "score": 0.05, "preprocess": True}
    found, expected = (Detector(tiled(tile=tile, **options))(frame) for tile in (160, None))
    assert len(expected) > 3
    assert_allclose(found.scores, expected.scores, atol=1e-5)


@pytest.mark.parametrize(
    ("detector", "options"),
    [
        (SHAPES, {"fuse": True, "tunable": True, "nms": "soft-linear"}),
        (SHAPES, {"pixels": "nv12", "fit": "tight", "layout": "flat", "overlap": 0.33}),
        (SHAPES, {"require_thresholds": True, "nms": "matrix", "class_score": {1: 0.6}}),
        (shapes_model(1, "keypoints"), {"pixels": "grey", "multi_label": True, "max_det": 7}),
        (shapes_model(1, "angles"), {"layout": "efficientnms", "min_size": 9, "agnostic": True}),
        (OLD, {"head": "boxes", "tile": 3333, "top_k": 20, "classes": [1]}),
    ],
)
def test_it_works_with_other_options(detector, options):
    model = tiled(detector, fill=200, **options)
    onnx.checker.check_model(model, full_check=True)
    report = onnxpost.verify(detector, model, [MOSAIC[:300, :400]])
    assert report, report
    assert report.compared_in_images
    if detector is not OLD:
        assert len(Detector(model)(Image.new("RGB", (400, 9), (200,) * 3))) == 0


def test_the_command_reports_a_fused_tiled_model(tmp_path, cli):
    cli("attach", SHAPES, "-o", tmp_path / "tiled.onnx", "--tile", "160", "--fuse")
    assert Detector(tmp_path / "tiled.onnx").recipe.options.tile == 160


def test_a_frame_of_too_many_tiles_is_refused():
    with pytest.raises(OnnxpostError, match="17,289 tiles"):
        Detector(tiled(tile=32, overlap=0.9))(MOSAIC)


def test_the_weights_are_there_once_and_can_be_attached_to_again():
    model, plain = tiled(), onnxpost.attach(SHAPES, verify=False)
    assert not model.graph.initializer
    assert model.ByteSize() < 1.3 * plain.ByteSize()
    assert onnxpost.attach(model, verify=False).SerializeToString() == plain.SerializeToString()


@pytest.mark.parametrize("built", [{"overlap": 0.25}, {"tile": 162}, {"iou": 0.3}])
def test_verify_sees_other_settings(built):
    helper.set_model_props(model := tiled(**built), metadata_of(tiled()))
    assert not onnxpost.verify(SHAPES, model)


@pytest.mark.parametrize("number", [0.5, 1.6, 50 / 160, 0.3])  # the numbers of spec/tiles.py
def test_verify_sees_a_wrong_merge(number):
    model, changed = tiled(), 0
    for node in (node for graph in all_graphs(model.graph) for node in graph.node):
        if node.op_type == "Constant" and "/join/" in node.name:
            tensor = node.attribute[0].t
            if np.array_equal(numpy_helper.to_array(tensor), np.float32(number)):
                tensor.CopyFrom(numpy_helper.from_array(np.float32(number * 1.9)))
                changed += 1
    assert changed
    assert "objects in the tiles" in str(onnxpost.verify(SHAPES, model))


@pytest.mark.parametrize(
    ("detector", "options", "reason"),
    [
        (shapes_model(1, "masks"), {}, "cannot join the masks"),
        (shapes_model(2), {}, "add --batch 1"),
        (SHAPES, {"static": True}, "drop one"),
        (SHAPES, {"nms": "none"}, "needs NMS"),
        (SHAPES, {"tile": 161, "pixels": "nv12"}, "even --tile"),
    ],
)
def test_what_cannot_be_tiled_is_refused(detector, options, reason):
    with pytest.raises(OnnxpostError, match=reason):
        tiled(detector, **options)
