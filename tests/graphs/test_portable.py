"""A portable graph equals the default one wherever it says that it is complete."""

import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import onnxpost
from compatibility import detectors
from onnxpost import OnnxpostError, graphs, reference
from onnxpost.errors import IncompleteWarning
from onnxpost.model.structure import all_nodes, declared_shape
from onnxpost.spec.nms_kinds import NMS_KINDS
from tests.graphs.test_other_runtimes import evaluator, nms_model, to_float16
from tests.support.helpers import (
    KINDS,
    SHAPES,
    assert_same_detections,
    crowd,
    evaluate,
    floats,
    session,
)


def portable(boxes, scores, opset=17, **options):
    return evaluate(lambda *x: graphs.nms(*x, portable=True, **options), boxes, scores, opset=opset)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 99),
    opset=st.sampled_from([11, 17]),
    top_k=st.sampled_from([3, 12, 25, 200]),
    is_dirty=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "nms": st.sampled_from(KINDS),
            "iou": st.sampled_from([0.2, 0.6]),
            "score": st.sampled_from([0.1, 0.7]),
            "max_det": st.sampled_from([2, 40]),
            "multi_label": st.booleans(),
            "agnostic": st.booleans(),
        },
        optional={
            "classes": st.just([0, 2]),
            "class_score": st.just({1: 0.5}),
            "min_size": st.just(24),
        },
    ),
)
def test_complete_means_equal_to_no_cap(seed, opset, top_k, is_dirty, options):
    boxes, scores = crowd(seed, batch=2, anchors=30)
    scores = np.round(scores * 16) / 16
    if is_dirty:
        scores[0, 3, 0], scores[1, 5, 1], boxes[0, 7, 2] = np.nan, np.inf, np.nan
    found = portable(boxes, scores, opset, top_k=top_k, **options)
    expected = reference.nms(boxes, scores, **options)
    for image in np.flatnonzero(found["complete"]):
        np.testing.assert_array_equal(found["anchors"][image], expected["anchors"][image])
        np.testing.assert_array_equal(found["labels"][image], expected["labels"][image])
        np.testing.assert_allclose(found["scores"][image], expected["scores"][image], 1e-4)
    if top_k == 200 and options["nms"] in ("matrix", "none"):
        assert found["complete"].all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("multi_label", [False, True])
def test_the_cap_is_reported_from_the_first_candidate_beyond_it(kind, multi_label):
    boxes = floats([[[20 * n, 0, 20 * n + 10, 10] for n in range(12)]] * 2)
    scores = np.zeros((2, 12, 3), "f")
    scores[0, :8, 1], scores[1, :9, 2] = np.linspace(0.9, 0.3, 8), np.linspace(0.3, 0.9, 9)
    options = {"nms": kind, "top_k": 8, "multi_label": multi_label}
    found = portable(boxes, scores, **options)
    assert found["complete"].tolist() == [1, 0]
    assert_same_detections(found, reference.nms(boxes, scores, **options))
    # What the cap left out would not have had room anyway.
    assert portable(boxes, scores, max_det=5, **options)["complete"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["hard", "soft-linear", "soft-gaussian"])
def test_too_few_rounds_are_reported(kind):
    """In a chain of overlaps, each box waits for the one before it."""
    for count, is_complete in (NMS_KINDS[kind].rounds - 1, 1), (60, 0):
        boxes = floats([[[3 * n, 0, 3 * n + 10, 10] for n in range(count)]])
        scores = floats(np.linspace(0.95, 0.9, count)[None, :, None])
        found = portable(boxes, scores, nms=kind, top_k=64, iou=0.5, score=0.01)
        assert found["complete"] == is_complete


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_in_float16_with_a_top_k_that_prefers_the_last_of_equals(kind):
    """Boxes from 4 to 4,000 pixels, each with a twin of equal score, among many anchors."""
    objects = [[0, 0, side, side * tall] for side in (4, 40, 400, 4000) for tall in (0.5, 0.4375)]
    boxes, scores = np.zeros((1, 5000, 4), np.float16), np.zeros((1, 5000, 4), np.float16)
    anchors = 4000 + np.random.default_rng(0).permutation(1000)[:8]
    boxes[0, anchors] = objects
    scores[0, anchors, np.arange(8) // 2] = np.repeat([0.9, 0.8, 0.7, 0.6], 2)
    options = {"nms": kind, "max_det": 12, "score": 0.1}
    model = to_float16(nms_model(boxes, scores, portable=True, top_k=16, **options))
    found, expected = evaluator(model)(b=boxes, s=scores), reference.nms(boxes, scores, **options)
    np.testing.assert_array_equal(found["anchors"], expected["anchors"])
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=0.01)
    assert found["complete"] == 1 < 3 < found["count"]


@pytest.mark.parametrize("extra", [None, "keypoints", "angles", "masks"])
def test_frame_to_boxes_is_one_graph_of_fixed_shapes(extra):
    frame = detectors.photos()[0][None, :122].repeat(2, 1).repeat(2, 2)
    detector = detectors.shapes_model(1 if extra else None, extra)
    options = {"max_det": 12, "nms": "soft-linear"}
    model = onnxpost.attach(detector, frame=(244, 320), portable=True, top_k=128, **options)
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    ours = [value for value in inferred.value_info if value.name.startswith("onnxpost/")]
    for value in (*inferred.input, *ours, *inferred.output):
        assert all(isinstance(n, int) for n in declared_shape(value)), value.name
    control = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Mod"}
    assert not control & {node.op_type for node in all_nodes(model)}
    assert model.graph.output[-1].name == "complete"
    default = onnxpost.attach(detector, preprocess=True, verify=False, **options)
    assert_same_detections(session(model)(image=frame), session(default)(image=frame), atol=0.05)
    assert onnxpost.verify(detector, model, frame[0]).compared_in_images


def test_verify_catches_a_graph_that_always_says_the_same():
    for answer, fault in (1, "is missing"), (0, "complete is"):
        model = onnxpost.attach(SHAPES, portable=True, top_k=16, verify=False)
        (node,) = (node for node in model.graph.node if node.output[0] == "complete")
        value = onnx.numpy_helper.from_array(np.int32([answer]))
        node.CopyFrom(onnx.helper.make_node("Constant", [], ["complete"], node.name, value=value))
        assert fault in " ".join(onnxpost.verify(SHAPES, model).faults)


def test_an_incomplete_frame_is_reported(cli, tmp_path):
    Image.fromarray(photo := detectors.photos()[0]).save(tmp_path / "a.png")
    for top_k, is_complete in (4, False), (256, True):
        onnxpost.attach(SHAPES, tmp_path / "m.onnx", portable=True, top_k=top_k, verify=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert onnxpost.Detector(tmp_path / "m.onnx")(photo).complete is is_complete
        assert [each.category for each in caught] == [IncompleteWarning] * (not is_complete)
        ran = cli("run", tmp_path / "m.onnx", tmp_path / "a.png")
        assert ("Incomplete" in ran.out, ran.err) == (not is_complete, "")


def test_the_refusal_suggests_a_cap():
    with pytest.raises(OnnxpostError, match="try --top-k 512, or give --images"):
        onnxpost.attach("not even read.onnx", portable=True)
    photo = detectors.photos()[0]
    (rows,) = session(SHAPES)(images=photo.transpose(2, 0, 1)[None] / np.float32(255)).values()
    count = (rows[0, 4:].max(0) > 0.25).sum()
    with pytest.raises(OnnxpostError, match=f"up to {count}: try --top-k {64 * (count // 32 + 1)}"):
        onnxpost.attach(SHAPES, portable=True, images=[photo])


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"preprocess": True}, "--frame 1080,1920"),
        ({"batch": "any"}, "give --batch a number"),
        ({"fit": "tight"}, "give --size or --frame"),
        ({"static": True}, "drop --static"),
        ({"fuse": True}, "--portable forbids"),
        ({"tile": 160}, "unlike --portable"),
        ({"layout": "flat"}, "cannot be --portable"),
        ({"top_k": 10_001}, "at most 10,000"),
    ],
)
def test_what_cannot_be_portable_is_refused_before_any_work(options, advice):
    with pytest.raises(OnnxpostError, match=advice):
        onnxpost.attach("not even read.onnx", **{"portable": True, "top_k": 9} | options)
