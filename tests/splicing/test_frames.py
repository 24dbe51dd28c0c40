"""--preprocess: pixels in, and detections in those pixels out."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from onnx import helper

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.model.interface import ImageInput
from onnxpost.model.structure import declared_shape, metadata_of
from onnxpost.reference import iou
from onnxpost.reference.frames.preprocess import prepare
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import Options
from onnxpost.splicing.frames import preprocessing_model
from tests.support.helpers import SHAPES, boxes_detector, constant_detector, floats, session

IMAGE = ImageInput("x", np.dtype(np.float32), ("B", 3, 48, 64), False, (48, 64))


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@settings(max_examples=60)
@given(
    frame=st.tuples(st.integers(1, 200), st.integers(1, 200))
    | st.sampled_from([(144, 192), (48, 30)]),
    scaling=st.sampled_from([{}, {"mean": (1, 20, 100), "std": (2, 1, 3)}]),
    fit=st.sampled_from(["letterbox", "corner", "stretch"]),
    pixels=st.sampled_from(["rgb", "bgr", "rgba"]),
    channels=st.sampled_from(["rgb", "bgr"]),
    static=st.booleans(),
)
def test_preparation_equals_the_reference(frame, scaling, **choices):
    options = Options(preprocess=True, fill=7, **scaling, **choices)
    rgba = noise(2, *frame, 4)
    frames = rgba[..., ["rgba".index(colour) for colour in options.pixels]]
    prepared = session(preprocessing_model(IMAGE, options))(image=frames)["pixels"]
    expected = [prepare(each[..., :3], IMAGE.size, options) for each in rgba]
    assert_allclose(prepared.transpose(0, 2, 3, 1), expected, atol=0.01 / min(options.std))


def test_resizing_is_opencvs_to_a_grey_level():
    cv2, frame = pytest.importorskip("cv2"), noise(101, 77, 3)
    model = preprocessing_model(IMAGE, Options(fit="stretch", std=(1, 1, 1)))
    prepared = session(model)(image=frame[None])["pixels"][0].transpose(1, 2, 0)
    assert_allclose(prepared, cv2.resize(frame, (64, 48)), atol=1)


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_an_odd_gap_maps_back_exactly_and_clips(opset):
    # 1283 x 720 becomes 640 x 359, with 140 rows above and 141 below.
    boxes = [[[320, 140, 640, 499], [-5, 100, 64, 520]]]
    detector = constant_detector([boxes, [[[0.9], [0.8]]]], opset=opset)
    model = onnxpost.attach(detector, head="boxes", preprocess=True)
    onnx.checker.check_model(model, full_check=True)
    found = session(model)(image=noise(1, 720, 1283, 3))["boxes"][0]
    assert_allclose(found[:3], [[641.5, 0, 1283, 720], [0, 0, 128.3, 720], [0] * 4], atol=1e-3)


@pytest.mark.parametrize("fit", ["letterbox", "corner"])
def test_objects_are_found_where_they_are_in_the_frame(fit):
    scene = generate_scene(1848)
    frame = np.full((320, 401, 3), 200, np.uint8)
    frame[:, 81:] = scene.image.repeat(2, 0).repeat(2, 1)
    model = onnxpost.attach(SHAPES, preprocess=True, pixels="bgr", fit=fit, size=(192, 224))
    assert [declared_shape(value)[3] for value in model.graph.input] == [3]
    found = session(model)(image=np.stack([frame[..., ::-1]] * 2))
    assert (iou(scene.boxes * 2 + [81, 0, 81, 0], found["boxes"][1]).max(1) > 0.75).all()
    assert onnxpost.verify(SHAPES, model, [frame]).compared_in_images >= len(scene.boxes)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ([1, 3, 32, 32], np.float16, 0.2),
        ([1, 32, 32, 3], np.uint8, 51),
        ([2, 1, 32, 32], np.float32, 0.2),
    ],
)
def test_other_kinds_of_input(shape, dtype, expected):
    detector = constant_detector(
        [[[[0, 0, 9, 9]] * 2] * shape[0], [[[0.9], [0]]] * shape[0]], shape, dtype
    )
    model = onnxpost.attach(detector, head="boxes", preprocess=True)
    model.graph.output.append(helper.make_empty_tensor_value_info("raw_image"))
    seen = session(model)(image=np.full((shape[0], 50, 50, 3), 51, np.uint8))["raw_image"]
    assert_allclose(seen, np.full(shape, expected, dtype), 1e-3, strict=True)


@pytest.mark.parametrize("built", [{"channels": "bgr"}, {"fit": "corner"}, {"fill": 113}])
def test_verify_sees_a_wrong_preparation(built):
    model = onnxpost.attach(SHAPES, preprocess=True, verify=False, **built)
    claimed = onnxpost.attach(SHAPES, preprocess=True, verify=False)
    helper.set_model_props(model, metadata_of(claimed))
    assert "not prepared" in str(onnxpost.verify(SHAPES, model))


@pytest.mark.parametrize(
    ("detector", "options", "reason"),
    [
        (boxes_detector(), {"preprocess": True}, "takes no image"),
        (SHAPES, {"preprocess": True, "standalone": True}, "drop one"),
        (SHAPES, {"pixels": "bgr"}, "--preprocess"),
        (SHAPES, {"static": True, "layout": "flat"}, "cannot be --static"),
        (SHAPES, {"static": True, "top_k": 20_000}, "lower --top-k"),
        (
            constant_detector([floats([[[0, 0, 9, 9]]]), [[[0.9]]]]),
            {"size": (8, 8)},
            "only 640,640",
        ),
    ],
)
def test_what_cannot_go_together_is_refused(detector, options, reason):
    with pytest.raises(OnnxpostError, match=reason):
        onnxpost.attach(detector, head="auto" if detector is SHAPES else "boxes", **options)
