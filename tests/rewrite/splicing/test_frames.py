"""--preprocess: pixels in, and detections in those pixels out."""

from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers import float16
from PIL import Image

import onnxpost
from compatibility.detectors import shapes_model
from onnxpost import OnnxpostError, reference
from onnxpost.inference.frames import frame_size, from_rgb
from onnxpost.model.interface import ImageInput
from onnxpost.model.structure import copy_of, declared_shape, metadata_of, subgraphs
from onnxpost.reference import iou
from onnxpost.reference.frames.preprocess import prepare, prepare_frame
from onnxpost.rewrite.splicing.frames import preprocessing_model
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import Interpolation, Options
from onnxpost.spec.pixels import PLANES, YUV_FORMATS, Camera
from onnxpost.spec.recipe import read_recipe
from tests.support.helpers import SHAPES, boxes_detector, constant_detector, session

IMAGE = ImageInput("x", np.dtype(np.float32), ("B", 3, 48, 64), False, (48, 64))


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@settings(max_examples=160)
@given(
    size=st.tuples(st.integers(1, 100), st.integers(1, 100)).map(lambda s: (2 * s[0], 2 * s[1]))
    | st.tuples(st.integers(1, 200), st.integers(1, 200))
    | st.sampled_from([(48 * ratio, width * ratio) for ratio in range(1, 7) for width in (16, 64)]),
    scaling=st.sampled_from([{}, {"mean": (1, 20, 100), "std": (2, 1, 3)}]),
    fit=st.sampled_from(["letterbox", "corner", "stretch", "tight", "native"]),
    fill=st.sampled_from([7, "mean", (1, 2.5, 200)]),
    pixels=st.sampled_from(list(PLANES)),
    channels=st.sampled_from(["rgb", "bgr"]),
    rotate=st.sampled_from([0, 0, 90, 180, 270]),
    yuv=st.sampled_from(["bt601", "bt709", "jfif"]),
    static=st.booleans(),
    rounding=st.sampled_from(["nearest", "down"]),
    interpolation=st.just("bilinear") | st.sampled_from(get_args(Interpolation)),
    padding=st.sampled_from([None, None, 0, 6]),
)
def test_preparation_equals_the_reference(size, scaling, padding, **choices):
    options = Options(preprocess=True, stride=16, **scaling, **choices)
    size = options.camera.turned(
        frame_size(from_rgb(noise(*size, 3), options.camera), options.camera)
    )
    if padding is not None:
        row = size[1] * len(options.camera.planes[0].sample)
        options = options.replace(frame=size, pitch=(padding and row + padding) or None)
    frames = noise(2, *options.camera.shape(*size))
    prepared = session(preprocessing_model(IMAGE, options))(image=frames)["pixels"]
    expected = [prepare_frame(each, IMAGE.size, options) for each in frames]
    rounding = 1.7 if options.camera.is_yuv else 0.51  # means round to bytes
    slack = rounding if size[0] % 32 == 0 or size[1] % 32 == 0 else 0.01
    slack += 0.5 * options.camera.is_yuv  # and so do converted colours
    assert_allclose(prepared.transpose(0, 2, 3, 1), expected, atol=slack / min(options.std))


@pytest.mark.parametrize(("rounding", "height"), [("nearest", 43), ("down", 42)])
def test_a_scaled_side_is_rounded_as_asked(rounding, height):
    run = session(preprocessing_model(IMAGE, Options(rounding=rounding)))
    assert run(image=noise(1, 20, 30, 3))["placement"][2:].tolist() == [height, 64]


def test_native_pads_a_frame_to_the_stride_and_does_not_scale_it():
    options, frame = Options(fit="native", stride=16, fill=7, std=1), noise(1, 70, 30, 3)
    (pixels,) = session(preprocessing_model(IMAGE, options))(image=frame)["pixels"]
    expected = np.pad(frame[0], [(0, 10), (0, 2), (0, 0)], constant_values=7)
    assert np.array_equal(pixels.transpose(1, 2, 0), expected)


def test_an_output_may_be_declared_for_the_usual_size_alone():
    detector = onnx.load(SHAPES)
    detector.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 525  # at 160 by 160
    model = onnxpost.attach(detector, preprocess=True, fit="native", nms="soft-linear")
    assert session(model)(image=generate_scene(0, 256).image[None])["count"] > 2


@pytest.mark.parametrize("interpolation", get_args(Interpolation))
def test_each_interpolation_equals_that_of_its_library(interpolation):
    cv2, name = pytest.importorskip("cv2"), interpolation.removeprefix("pillow-").upper()
    options = Options(fit="stretch", std=(1, 1, 1), interpolation=interpolation)
    run = session(preprocessing_model(IMAGE, options))
    for size in (144, 192), (131, 203), (30, 41), (48, 64):
        frame = noise(*size, 3) // 2 + 64  # Pillow also clips between its two passes
        if interpolation.startswith("pillow"):
            expected = Image.fromarray(frame).resize((64, 48), Image.Resampling[name])
        else:
            flag = getattr(cv2, f"INTER_{name.removeprefix('BI')}")
            expected = cv2.resize(frame, (64, 48), interpolation=flag)
        assert_allclose(run(image=frame[None])["pixels"][0].transpose(1, 2, 0), expected, atol=1.3)


@pytest.mark.parametrize("pixels", YUV_FORMATS)
def test_camera_frames_are_converted_as_opencv_does(pixels):
    cv2, frame = pytest.importorskip("cv2"), noise(*Camera(pixels).shape(48, 64)).clip(16, 235)
    model = preprocessing_model(IMAGE, Options(pixels=pixels, std=(1, 1, 1)))
    prepared = session(model)(image=frame[None])["pixels"][0].transpose(1, 2, 0)
    expected = cv2.cvtColor(frame, getattr(cv2, f"COLOR_YUV2RGB_{pixels.upper()}"))
    assert_allclose(prepared, expected, atol=1)
    assert (prepared == expected).mean() > 0.95


@pytest.mark.parametrize(
    ("choices", "yuv"),
    [
        ({"pixels": "nv21"}, (76, 85, 255)),  # JFIF, which spans 0 to 255
        ({"pixels": "nv21", "yuv": "bt601"}, (81, 90, 240)),
        ({"pixels": "nv21", "yuv": "bt709"}, (63, 102, 240)),
    ],
)
def test_each_standard_gives_its_own_red(choices, yuv):
    frame = np.vstack([np.full((48, 64), yuv[0]), np.tile([yuv[2], yuv[1]], (24, 32))])
    options = Options.choose(choices | {"preprocess": True, "std": 1})
    prepared = session(preprocessing_model(IMAGE, options))(image=np.uint8([frame]))["pixels"]
    assert_allclose(prepared.mean((0, 2, 3)), [255, 0, 0], atol=1)


@pytest.mark.parametrize(("rotate", "corner"), [(90, (0, -1)), (180, (-1, -1)), (270, (-1, 0))])
def test_a_frame_is_turned_clockwise(rotate, corner):
    frame = np.zeros((1, *((48, 64) if rotate == 180 else (64, 48)), 3), np.uint8)
    frame[0, 0, 0] = 255
    prepared = session(preprocessing_model(IMAGE, Options(rotate=rotate)))(image=frame)["pixels"]
    assert prepared[0, 0][corner] == prepared[0, 0].sum() == 1


@pytest.mark.parametrize("pixels", YUV_FORMATS)
@pytest.mark.parametrize("ratio", range(1, 7))
def test_camera_frames_at_each_whole_ratio(pixels, ratio):
    options = Options(pixels=pixels, std=(1, 1, 1))
    frames = noise(2, *options.camera.shape(48 * ratio, 64 * ratio))
    prepared = session(preprocessing_model(IMAGE, options))(image=frames)["pixels"]
    expected = [prepare_frame(frame, IMAGE.size, options) for frame in frames]
    rounding = 0.51 if ratio % 2 else 2.1  # colours and means are rounded to bytes
    assert_allclose(prepared.transpose(0, 2, 3, 1), expected, atol=rounding)


@pytest.mark.parametrize("shape", [(72, 63), (73, 64)])
def test_an_odd_camera_frame_is_an_error_that_says_so(shape):
    model = onnxpost.attach(SHAPES, preprocess=True, pixels="nv12", verify=False)
    with pytest.raises(Exception, match="nv12_needs_an_even_height_and_width"):
        session(model)(image=noise(1, *shape))
    with pytest.raises(OnnxpostError, match="an even height and an even width"):
        onnxpost.Detector(model)(noise(*shape))


def test_a_static_graph_casts_the_frame_first():
    model = onnxpost.attach(SHAPES, preprocess=True, static=True, pixels="nv12", verify=False)
    assert [node.op_type for node in model.graph.node if "image" in node.input] == ["Cast"]


def test_onnxruntime_loads_it_without_warnings(capfd):
    model = onnxpost.attach(SHAPES, preprocess=True, verify=False)
    onnxruntime.InferenceSession(model.SerializeToString())
    assert "onnxpost" not in capfd.readouterr().err


def test_static_preparation_survives_float16():
    model = preprocessing_model(IMAGE._replace(size=(640, 640)), Options(static=True))
    frame = generate_scene(0).image.repeat(7, 0).repeat(12, 1)[None]
    halved = float16.convert_float_to_float16(model)
    # onnx's own runtime, since onnxruntime would compute in float32 all the same.
    pixels, placement = ReferenceEvaluator(halved).run(None, {"image": frame})
    assert placement.tolist() == [133, 0, 373, 640]
    expected = prepare(frame[0], (640, 640), Options())
    assert_allclose(pixels[0].transpose(1, 2, 0), expected, atol=1 / 255)


@pytest.mark.parametrize(
    ("frame", "canvas"), [((90, 160), (96, 160)), ((500, 30), (160, 32)), ((7, 7), (160, 160))]
)
def test_tight_pads_only_to_the_stride(frame, canvas):
    model = onnxpost.attach(SHAPES, preprocess=True, fit="tight")
    model.graph.output.append(helper.make_empty_tensor_value_info("images"))
    assert session(model)(image=noise(1, *frame, 3))["images"].shape == (1, 3, *canvas)


def test_a_fractional_fill_in_a_head_file_is_read_like_the_flag(tmp_path):
    (file := tmp_path / "a.toml").write_text('extends = "yolov8"\ndefaults.fill = [0.2, 0.4, 0.6]')
    model = onnxpost.attach(SHAPES, head=file, verify=False)
    assert read_recipe(model).options.fill == (51, 102, 153)


@pytest.mark.parametrize("fill", ["mean", (0.485, 0.456, 0.406)])
def test_the_mean_colour_is_0_after_normalising(fill):
    imagenet = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    model = preprocessing_model(IMAGE, Options.choose({"fill": fill, **imagenet}))
    pixels = session(model)(image=np.full((1, 8, 64, 3), 255, np.uint8))["pixels"][0]
    assert not pixels[:, :20].any()
    assert_allclose(pixels[:, 24, 0], [2.2489, 2.4286, 2.64], atol=1e-4)


@pytest.mark.parametrize(
    ("mean", "std", "advice"),
    [((104, 117, 123), (0.2,) * 3, "--std 51,51,51"), ((104,) * 3, (0.02,) * 3, "--std 50,50,50")],
)
def test_a_std_on_another_scale_than_the_mean_is_refused(mean, std, advice):
    with pytest.raises(OnnxpostError, match=advice):
        Options.choose({"mean": mean, "std": std})


@pytest.mark.parametrize(
    "options",
    [{"fit": fit} for fit in ("letterbox", "corner", "stretch", "tight")] + [{"pixels": "nv21"}],
)
def test_verify_exercises_every_way_of_resizing(options):
    model = onnxpost.attach(SHAPES, preprocess=True, size=(64, 96), verify=False, **options)

    def ways(model):
        prepares = (
            node for node in model.graph.node if "/prepare/" in node.name and node.op_type == "If"
        )
        graphs = [graph for node in prepares for graph in subgraphs(node)]
        return [graph for graph in graphs if graph.node[-1].op_type != "If"]

    assert len(ways(model)) == (7 if "pixels" in options else 8)
    for index in range(len(ways(model))):
        way = ways(broken := copy_of(model))[index]
        way.node[-1].output[0] = "right"
        way.node.append(helper.make_node("Neg", ["right"], [way.output[0].name], "wrong"))
        assert "not prepared" in str(onnxpost.verify(SHAPES, broken))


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


@pytest.mark.parametrize("fit", ["letterbox", "corner", "tight"])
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
    ],
)
def test_what_cannot_go_together_is_refused(detector, options, reason):
    with pytest.raises(OnnxpostError, match=reason):
        onnxpost.attach(detector, head="auto" if detector is SHAPES else "boxes", **options)


@pytest.mark.parametrize("stride", [7, 16, 48])
def test_a_stride_at_which_some_frames_would_fail_is_refused(stride):
    with pytest.raises(OnnxpostError, match=f"multiple of {stride}: .* multiple of 32"):
        onnxpost.attach(SHAPES, fit="tight", stride=stride)


@pytest.mark.parametrize("pixels", ["rgb", "nv12"])
def test_an_app_may_fix_the_size_of_its_frames(pixels):
    model = onnxpost.attach(SHAPES, preprocess=True, pixels=pixels, score=0.01, verify=False)
    axes = model.graph.input[0].type.tensor_type.shape.dim[1:3]
    for size in (320, 180), (122, 250):
        frame, options = noise(1, *Camera(pixels).shape(*size)), onnxruntime.SessionOptions()
        for axis, length in zip(axes, frame.shape[1:], strict=False):
            options.add_free_dimension_override_by_name(axis.dim_param, length)
        fixed = onnxruntime.InferenceSession(model.SerializeToString(), options)
        expected = session(model)(image=frame)["scores"]
        assert_allclose(fixed.run(["scores"], {"image": frame})[0], expected, atol=1e-4)
        assert expected.any()


@pytest.mark.parametrize("options", [{}, {"preprocess": True}, {"frame": (81, 640)}])
def test_a_box_wholly_in_the_padding_is_no_detection(options):
    frame = np.tile(generate_scene(3).image[:81], (1, 4, 1))
    model = onnxpost.attach(SHAPES, **options)
    boxes = [onnxpost.Detector(model)(frame).boxes]
    if options:
        found = session(model)(image=frame[None])
        boxes.append(found["boxes"][0, : found["count"][0]])
    for each in boxes:
        assert len(each)
        assert (each[:, 2:] > each[:, :2]).all()


def test_one_frame_size_needs_no_branch_and_makes_a_tight_fit_fixed():
    model = onnxpost.attach(shapes_model(), frame=(270, 480), fit="tight")
    assert read_recipe(model).options.size == (96, 160)
    assert declared_shape(model.graph.input[0]) == (1, 270, 480, 3)
    assert not {"If", "Loop"} & {node.op_type for node in model.graph.node}
    with pytest.raises(OnnxpostError, match=r"give uint8 \[270, 480, 3\]"):
        onnxpost.Detector(model)(noise(100, 100, 3))
    photo = Image.fromarray(generate_scene(3).image)
    found, free = (onnxpost.Detector(each)(photo) for each in (model, onnxpost.attach(SHAPES)))
    assert reference.iou(found.boxes[:2], free.boxes).max(1).min() > 0.8


@pytest.mark.parametrize(
    "options",
    [{"fuse": True}, {"tile": 160}, {"portable": True, "top_k": 128}, {"static": True}],
    ids=str,
)
@pytest.mark.parametrize(("pixels", "rotate"), [("i420", 90), ("yuyv", 270), ("bgr", 180)])
def test_a_padded_and_turned_camera_finds_what_an_upright_one_does(pixels, rotate, options):
    picture = np.hstack([generate_scene(seed).image for seed in (3, 5)])
    size = (320, 160) if rotate % 180 else (160, 320)
    camera = {"pixels": pixels, "rotate": rotate, "frame": size, "pitch": 1024}
    model = onnxpost.attach(shapes_model(), score=0.7, **camera, **options)
    upright = onnxpost.attach(shapes_model(), frame=(160, 320), score=0.4, verify=False, **options)
    found = onnxpost.Detector(model)(from_rgb(picture, read_recipe(model).options.camera))
    assert reference.iou(found.boxes, onnxpost.Detector(upright)(picture).boxes).max(1).min() > 0.8
    assert len(found) > 2


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"frame": (0, 5)}, "as in 1080,1920"),
        ({"frame": (481, 640), "pixels": "nv12"}, "an even --frame"),
        ({"preprocess": True, "pitch": 4096}, "add --frame"),
        ({"frame": (480, 640), "pitch": 640}, "a row of rgb has 1920"),
        ({"frame": (480, 640), "pixels": "i420", "pitch": 641}, "an even --pitch"),
        ({"preprocess": True, "rotate": 45}, "90, 180 or 270"),
        ({"rotate": 90}, "add it, or --frame"),
        ({"preprocess": True, "yuv": "bt709"}, "frames in YUV"),
    ],
)
def test_an_impossible_camera_is_refused(options, advice):
    with pytest.raises(OnnxpostError, match=advice):
        onnxpost.attach("not even read.onnx", **options)
