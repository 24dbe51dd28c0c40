import json

import numpy as np
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from PIL import Image

import onnxpost
from compatibility.detectors import shapes_model
from onnxpost import Detector, OnnxpostError
from onnxpost.inference.frames import from_rgb, to_rgb
from onnxpost.inference.preparer import Preparer
from onnxpost.reference import iou
from onnxpost.reference.frames.preprocess import prepare
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import read_recipe
from onnxpost.utils.images import read_image
from tests.support import parts
from tests.support.helpers import SHAPES, boxes_detector, constant_detector, floats, session

SCENE = generate_scene(3)
# Three times the size, and cut so that the letterbox has an odd gap.
PHOTO = SCENE.image.repeat(3, 0).repeat(3, 1)[:, :423]


def detector(bare=SHAPES, **options):
    return Detector(onnxpost.attach(bare, verify=False, **{"iou": 0.5} | options))


def assert_same(actual, expected):
    assert len(expected) > 0
    np.testing.assert_array_equal(actual.labels, expected.labels)
    for name in ("boxes", "scores", "keypoints", "angles"):
        if getattr(expected, name) is not None:
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-3)


@pytest.mark.parametrize("fit", ["letterbox", "corner", "stretch", "tight"])
def test_objects_are_found_where_they_are_in_the_photo(fit):
    found = detector(fit=fit, fill=200, iou=0.7)(PHOTO)
    whole = SCENE.boxes[:, 2] * 3 < PHOTO.shape[1]
    overlaps = iou(SCENE.boxes[whole] * 3, found.boxes)
    assert overlaps.max(1).min() > 0.8
    np.testing.assert_array_equal(found.labels[overlaps.argmax(1)], SCENE.labels[whole])


@pytest.mark.parametrize("preprocess", [False, True])
def test_an_odd_gap_is_mapped_back_exactly_and_clipped(preprocess):
    # 1283×720 becomes 640×359, with 140 rows above it and 141 below.
    boxes = floats([[[0, 140, 640, 499], [320, 400, 700, 520]]])
    bare = constant_detector([boxes, floats([[[0.9], [0.8]]])])
    found = detector(bare, head="boxes", preprocess=preprocess)(np.zeros((720, 1283, 3), np.uint8))
    expected = [[0, 0, 1283, 720], [641.5, 260 * 720 / 359, 1283, 720]]
    np.testing.assert_allclose(found.boxes, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (None, {"preprocess": True}),
        (None, {"preprocess": True, "pixels": "bgr"}),
        (None, {"preprocess": True, "pixels": "rgba"}),
        (None, {"layout": "ultralytics"}),
        (None, {"layout": "efficientnms"}),
        (1, {"static": True}),
        (2, {"layout": "flat"}),
        (2, {"preprocess": True}),
    ],
)
def test_the_form_of_a_model_does_not_change_the_result(batch, options):
    assert_same(detector(shapes_model(batch), **options)(Image.fromarray(PHOTO)), detector()(PHOTO))


@pytest.mark.parametrize("options", [{}, {"layout": "ultralytics"}, {"layout": "flat"}])
@pytest.mark.parametrize("extra", ["keypoints", "angles", "masks"])
def test_extras_come_back_as_the_graph_maps_them(extra, options):
    bare = shapes_model(1, extra)
    mapping, expected = detector(bare, **options), detector(bare, preprocess=True)(PHOTO)
    assert_same(found := mapping(PHOTO), expected)
    assert len(getattr(found, extra)) == len(found)
    assert len(getattr(mapping(np.full((30, 30, 3), 200, np.uint8)), extra)) == 0
    if extra == "masks":
        assert (found.masks & expected.masks).sum() > 0.95 * (found.masks | expected.masks).sum()


def test_size_is_the_canvas_of_a_dynamic_detector():
    feeds, _ = detector(size=(96, 224)).prepare(PHOTO)
    assert feeds["images"].shape == (1, 3, 96, 224)


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 2), (160, 160), (333, 517)])
def test_preparation_follows_the_recipe(size):
    options = Options(fit="corner", fill=9, channels="bgr", mean=(1, 2, 3), std=(4, 5, 6))
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    feeds, _ = Preparer(shapes_model(), options)(pixels[::-1])
    expected = prepare(pixels[::-1], (160, 160), options).transpose(2, 0, 1)
    np.testing.assert_allclose(feeds["images"][0], expected, atol=0.01)


def test_files_arrays_and_pillow_images_agree(tmp_path):
    Image.fromarray(PHOTO).save(path := tmp_path / "photo.png")
    detect = detector()
    for source in (path, str(path), Image.fromarray(PHOTO)):
        assert_same(detect(source), detect(PHOTO))
    assert detect.names == {0: "circle", 1: "square", 2: "triangle"}


@pytest.mark.parametrize("pixels", ["bgr", "rgba", "nv12", "nv21", "grey"])
def test_an_array_means_what_it_means_to_the_model(pixels):
    model = onnxpost.attach(SHAPES, preprocess=True, pixels=pixels, score=0.1, verify=False)
    frame = from_rgb(photo := PHOTO[:, :422], camera := read_recipe(model).options.camera)
    found = Detector(model)(frame)
    assert_same(found, onnxpost.Result.of(session(model)(image=frame[None])))
    assert_same(found, Detector(model)(Image.fromarray(photo)))
    assert onnxpost.run(model, frame)[0].detections == found.to_dicts(Detector(model).names)
    if pixels != "grey":
        assert abs(to_rgb(frame, camera) - photo.astype(int)).mean() < 4


@pytest.mark.parametrize("options", [{}, {"preprocess": True}, {"layout": "flat"}])
@pytest.mark.parametrize(("batch", "runs"), [(None, 2), (1, 5), (2, 3)])
def test_a_list_runs_in_batches(batch, runs, options, monkeypatch):
    detect = detector(shapes_model(batch), **options)
    images = [generate_scene(seed).image[:, : 160 - seed % 2] for seed in range(5)]
    alone, sizes, infer = [detect(image) for image in images], [], detect.infer
    monkeypatch.setattr(detect, "infer", lambda feeds, n: sizes.append(n) or infer(feeds, n))
    for found, expected in zip(detect(images), alone, strict=True):
        assert_same(found, expected)
    assert len(sizes) <= runs
    assert detect([]) == []


def test_a_list_of_numbers_gets_a_short_message():
    with pytest.raises(OnnxpostError, match=r"^an image cannot be a list.{,80}$"):
        detector()(PHOTO.tolist())


def test_providers_and_session_options(tmp_path):
    model, options = onnxpost.attach(SHAPES, verify=False), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    chosen = Detector(model, providers=[("CPUExecutionProvider", {})], session_options=options)
    assert_same(chosen(PHOTO), Detector(model, providers="cpu")(PHOTO))
    assert (tmp_path / "optimised.onnx").exists()
    with pytest.raises(OnnxpostError, match=r"no provider 'Abacus'.*CPUExecutionProvider"):
        Detector(model, providers=["Abacus", "cpu"])


def test_a_provider_that_does_not_start_is_an_error(monkeypatch):
    model, real = onnxpost.attach(SHAPES, verify=False), onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(Preparer, "__init__", lambda *_: None)
    monkeypatch.setattr(real, "get_providers", lambda _: ["CPUExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda source, *_: real(source))
    with pytest.raises(OnnxpostError, match="could not start CUDAExecutionProvider"):
        Detector(model, providers="cuda")


@pytest.mark.parametrize("threads", [-1, 2**40])
def test_an_absurd_number_of_threads_is_refused(threads):
    with pytest.raises(OnnxpostError, match="give 1 to 1024"):
        Detector(onnxpost.attach(SHAPES, verify=False), threads=threads)


def test_dicts_are_plain():
    found = detector(shapes_model(1, "keypoints"))(PHOTO)
    first = json.loads(json.dumps(found.to_dicts({int(found.labels[0]): "best"})))[0]
    assert list(first) == ["label", "name", "score", "box", "keypoints"]
    assert first["name"] == "best"
    np.testing.assert_allclose(first["keypoints"], found.keypoints[0], atol=1e-6)


def test_thresholds():
    tunable = onnxpost.attach(SHAPES, tunable=True, verify=False)
    loose = Detector(tunable, score=0.01, iou=0.9)(PHOTO)
    assert_same(loose, detector(score=0.01, iou=0.9)(PHOTO))
    assert len(loose) > len(Detector(tunable)(PHOTO))
    with pytest.raises(OnnxpostError, match="--tunable"):
        Detector(onnxpost.attach(SHAPES, verify=False), score=0.5)


def test_models_that_cannot_answer_for_an_image_are_refused():
    with pytest.raises(OnnxpostError, match="takes no image"):
        detector(boxes_detector(), head="boxes")
    with pytest.raises(OnnxpostError, match="another --fit"):
        detector(shapes_model(1, "angles"), fit="stretch")


def test_a_chain_runs_unless_it_needs_proposals():
    networks = parts.backbone(), parts.box_head(), parts.mask_head()
    options = {"style": "torchvision", "size": (64, 96), "max_det": 5, "verify": False}
    options["fit"] = "stretch"  # with padding, only --preprocess can clip to the image before NMS
    found, expected = (
        Detector(onnxpost.chain(*networks, preprocess=each, **options))(PHOTO)
        for each in (False, True)
    )
    assert_same(found, expected)
    assert found.masks.shape == expected.masks.shape == (5, *PHOTO.shape[:2])
    with pytest.raises(OnnxpostError, match="takes proposals"):
        Detector(onnxpost.chain(parts.backbone(rpn=()), parts.box_head(), **options))


def test_a_real_photo_agrees_with_letterboxing_in_opencv(zoo):
    cv2 = pytest.importorskip("cv2")
    detect, photo = detector(zoo / "models/yolov8n.onnx"), read_image(zoo / "images/bus.jpg")
    canvas = np.full((640, 640, 3), 114, np.uint8)
    canvas[:, 80:560] = cv2.resize(photo, (480, 640))
    assert abs(detect.prepare(photo)[0]["images"][0].transpose(1, 2, 0) * 255 - canvas).max() < 1
    assert sorted(detect.names[label] for label in detect(photo).labels) == ["bus"] + ["person"] * 4


def test_a_model_that_lost_an_output_is_refused():
    model = onnxpost.attach(SHAPES, verify=False)
    del model.graph.output[-1]
    with pytest.raises(OnnxpostError, match="lost its output count"):
        onnxpost.Detector(model)


def test_images_do_not_share_the_scales_of_a_dynamically_quantised_model(tmp_path):
    quantize_dynamic(SHAPES, tmp_path / "int8.onnx", weight_type=QuantType.QUInt8)
    detect = onnxpost.Detector(onnxpost.attach(tmp_path / "int8.onnx", head="yolov8", verify=False))
    images = [generate_scene(0).image, generate_scene(1).image // 2]
    for together, image in zip(detect(images), images, strict=True):
        assert len(together) and together.scores.tolist() == detect(image).scores.tolist()
