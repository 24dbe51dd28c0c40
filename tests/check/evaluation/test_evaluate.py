import copy
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.check.evaluation.classes import ClassMap
from onnxpost.check.evaluation.labels.dataset import LabelledImage, LabelledObject
from onnxpost.check.evaluation.metrics import measure
from onnxpost.check.evaluation.truth import KeypointTruth, MaskTruth, with_run_lengths
from onnxpost.inference.result import Result, run_lengths
from onnxpost.scenes import generate_scene
from tests.support.helpers import SHAPES, floats
from tests.support.labelled import (
    pycocotools_stats,
    write_coco,
    write_scenes,
    write_voc,
    write_yolo,
)
from tests.support.networks import fitted, network

pytest.importorskip("faster_coco_eval")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    coco = write_scenes(folder, 12)
    write_coco(folder / "labels.json", coco)
    onnxpost.attach(SHAPES, folder / "fair.onnx", score=0.001, multi_label=True, verify=False)
    return folder, coco


def evaluate(data, model=None, labels=None, **settings):
    folder = data[0]
    labels = labels or folder / "labels.json"
    return onnxpost.evaluate(model or folder / "fair.onnx", folder / "images", labels, **settings)


def assert_as_pycocotools(result, labels, saved, kind="boxes"):
    pytest.importorskip("pycocotools")
    ours, expected = getattr(result, kind, result), pycocotools_stats(labels, saved, kind)
    assert expected["AP"] > 0.1
    assert {name: getattr(ours, name) for name in expected} == pytest.approx(expected, abs=1e-6)


def test_boxes_agree_with_pycocotools(data, tmp_path):
    result = evaluate(data, save=tmp_path / "found.json")
    assert_as_pycocotools(result, data[0] / "labels.json", tmp_path / "found.json")
    assert np.mean([each.AP for each in result.classes]) == pytest.approx(result.AP)


def test_the_three_formats_give_one_ap(data, tmp_path):
    expected = evaluate(data)
    assert expected.AP > 0.5 and not expected.notes
    for labels in (
        write_yolo(tmp_path / "yolo", data[1]),
        write_yolo(tmp_path / "nameless", data[1], names=False),
        write_voc(tmp_path / "voc", data[1]),
    ):
        result = evaluate(data, labels=labels)
        assert pytest.approx((expected.AP, expected.AR100)) == (result.AP, result.AR100)
        assert [each.name for each in result.classes] == ["circle", "square", "triangle"]


def test_what_is_found_in_an_image_without_objects_is_wrong(data, tmp_path):
    labels = write_yolo(tmp_path / "yolo", data[1])
    (labels / "00000.txt").write_text("")
    (labels / "00001.txt").unlink()
    result = evaluate(data, labels=labels)
    assert result.images == 12
    assert result.AP50 < evaluate(data).AP50 - 0.05


def test_precision_and_recall_are_those_at_the_models_own_threshold(data):
    options = {"score": 0.6, "multi_label": True, "verify": False}
    fixed = onnxpost.attach(SHAPES, **options)
    result, detector = evaluate(data, fixed), onnxpost.Detector(fixed)
    found = np.concatenate([detector(path).labels for path in (data[0] / "images").iterdir()])
    for label, each in enumerate(result.classes):
        right = each.recall * each.objects
        assert each.recall == pytest.approx(np.mean(np.array(each.precision_curve) > 0), abs=0.011)
        assert each.precision == pytest.approx(right / (found == label).sum())
    right = sum(each.recall * each.objects for each in result.classes)
    assert pytest.approx(2 * right / (len(found) + len(data[1]["annotations"]))) == result.F1 > 0.5
    tunable = evaluate(data, onnxpost.attach(SHAPES, tunable=True, **options))
    assert (tunable.score, tunable.precision, tunable.F1) == (0.6, result.precision, result.F1)
    assert tunable.detections > result.detections
    assert evaluate(data, SHAPES).F1 == evaluate(data, SHAPES, score=0.25).F1 != result.F1


def test_roboflows_parent_category_is_no_class(data, tmp_path):
    bare = onnx.load(SHAPES)
    onnx.helper.set_model_props(bare, {"imgsz": "[160, 160]"})
    categories = [each | {"supercategory": "shapes"} for each in data[1]["categories"]]
    categories.insert(0, {"id": 0, "name": "shapes", "supercategory": "none"})
    labels = write_coco(tmp_path / "labels.json", data[1] | {"categories": categories})
    assert evaluate(data, bare, labels, max_det=300).AP == evaluate(data).AP


def test_a_high_score_threshold_is_noted_or_lowered(data):
    fixed = onnxpost.attach(SHAPES, score=0.9, multi_label=True, verify=False)
    assert "0.9 is too high for a fair AP" in evaluate(data, fixed).notes[0]
    with pytest.raises(OnnxpostError, match=r"fixed at 0\.9"):
        evaluate(data, fixed, score=0.001)
    with pytest.raises(OnnxpostError, match="its nms cannot change"):
        evaluate(data, fixed, nms="soft-linear")
    tunable = onnxpost.attach(SHAPES, score=0.9, multi_label=True, tunable=True, verify=False)
    assert evaluate(data, tunable).AP == evaluate(data).AP
    assert evaluate(data, tunable, score=0.9).AP == evaluate(data, fixed).AP < evaluate(data).AP


def test_the_images_refute_a_wrong_order_of_classes(data, tmp_path):
    bare = onnx.load(SHAPES)
    onnx.helper.set_model_props(bare, {"imgsz": "[160, 160]"})
    nameless = onnxpost.attach(bare, score=0.001, multi_label=True, verify=False)
    assert evaluate(data, nameless).AP == evaluate(data).AP
    shuffled = write_yolo(tmp_path / "yolo", data[1] | {"categories": data[1]["categories"][::-1]})
    with pytest.raises(OnnxpostError, match=r"different orders.*--names"):
        evaluate(data, nameless, shuffled)
    assert evaluate(data, nameless, shuffled, names="circle,square,triangle").AP > 0.5
    assert "Check the class names" in evaluate(data, names="square,triangle,circle").notes[0]


def test_a_chained_model_has_a_background_and_masks(data, tmp_path):
    parts = SHAPES.with_name("shapes_rcnn")
    model = onnxpost.chain(
        *(parts / f"{part}.onnx" for part in ("backbone", "box_head", "mask_head")),
        style=parts / "style.toml",
        verify=False,
    )
    stored = {entry.key: entry.value for entry in model.metadata_props if entry.key != "names"}
    onnx.helper.set_model_props(model, stored)
    result = evaluate(data, model)
    assert result.AP > 0.4 and result.masks is None
    assert "taken as circle, square, triangle" in result.notes[0]
    assert "Masks are not measured" in result.notes[1]

    coco = copy.deepcopy(data[1])
    masks = (mask for seed in range(12) for mask in generate_scene(seed).masks)
    for annotation, mask in zip(coco["annotations"], masks, strict=True):
        annotation["segmentation"] = run_lengths(mask)
    labels, saved = write_coco(tmp_path / "labels.json", coco), tmp_path / "found.json"
    assert_as_pycocotools(evaluate(data, model, labels, save=saved), labels, saved, "masks")


def test_only_the_reported_classes_are_measured(data):
    result = evaluate(data, onnxpost.attach(SHAPES, classes=[1], verify=False))
    assert [each.name for each in result.classes] == ["square"] and result.AP > 0.5


def test_no_detection_at_all_is_ap_zero(data, tmp_path):
    blind = onnxpost.attach(SHAPES, score=0.9999999, verify=False)
    result = evaluate(data, blind, save=tmp_path / "found.json")
    assert (result.AP, result.AR100, result.detections) == (0, 0, 0)
    assert json.loads((tmp_path / "found.json").read_text()) == []


def test_the_command_on_a_bare_detector(data, cli, tmp_path):
    pytest.importorskip("matplotlib")
    coco = json.loads(json.dumps(data[1]).replace("circle", "$\\\\x[red]\\u001b$"))
    labels = write_coco(tmp_path / "labels.json", coco)
    line = ["eval", SHAPES, "--images", data[0] / "images", "--labels", labels]
    line += ["--names", f"{coco['categories'][0]['name']},square,triangle"]
    report = json.loads(cli(*line, "--json", "--nms", "soft-gaussian").out)
    assert 0.5 < report["AP"] <= report["AP50"] <= 1 and {"AP75", "AR100"} < report.keys()
    assert (report["options"]["score"], report["options"]["nms"]) == (0.001, "soft-gaussian")
    assert "names a folder" in cli(*line, "--save", f"{tmp_path}/new/").err
    status, out, _ = cli(*line, "--plot", tmp_path / "curves.png")
    assert status == 0 and "bare detector" in out and "[red]\\x1b" in out
    assert Image.open(tmp_path / "curves.png").width > 500


def test_nothing_is_written_over_an_input(data, tmp_path):
    folder = data[0]
    for path in (folder / "labels.json", folder / "fair.onnx", folder / "images" / "00003.png"):
        with pytest.raises(OnnxpostError, match="is an input"):
            evaluate(data, save=path)
    labels = write_yolo(tmp_path / "yolo", data[1])
    with pytest.raises(OnnxpostError, match="is an input"):
        evaluate(data, labels=labels, save=labels / "00003.txt")
    with pytest.raises(OnnxpostError, match=r"end it in \.png"):
        evaluate(data, plot=tmp_path / "curves.txt")


def test_a_missing_provider_is_an_error(data):
    assert evaluate(data, providers="cpu").AP == evaluate(data).AP
    with pytest.raises(OnnxpostError, match="abacus"):
        evaluate(data, providers="abacus")


def test_only_masks_and_plots_need_the_extra(data, monkeypatch, tmp_path):
    for library in ("faster_coco_eval", "matplotlib"):
        monkeypatch.setitem(sys.modules, library, None)
    assert evaluate(data).AP > 0.5
    for step in (lambda: square(MaskTruth), lambda: evaluate(data, plot=tmp_path / "a.png")):
        with pytest.raises(OnnxpostError, match=r"pip install '\.\[eval\]'"):
            step()


def square(kind, *sigmas, **settings):
    """The metrics of one labelled square, and a detection of all but its last column."""
    image = LabelledImage(
        1, Path("a.png"), (40, 60), [LabelledObject(7, (10, 10, 20, 20), **settings)]
    )
    classes = ClassMap([7], ["square"], np.array([0]), False, [])
    mask = np.zeros((1, 40, 60), bool)
    mask[:, 10:30, 10:29] = True
    points = floats([[[10, 10], [32, 30]]])
    found = Result(floats([[10, 10, 29, 30]]), floats([1]), np.array([0]), points, masks=mask)
    return measure(kind([image], classes, *sigmas), [with_run_lengths(found)])


def test_keypoints_that_a_splice_left_out_are_not_measured(tmp_path):
    head = fitted("scrfd")
    model = onnxpost.attach(network(head), head=head, verify=False, score=0.001, names="face,b,c")
    model = onnxpost.splice(model, lambda found: {n: found[n] for n in found if n != "keypoints"})
    Image.fromarray(generate_scene(0, 64).image).save(tmp_path / "a.png")
    face = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 30, 30]}
    labels = {
        "images": [{"id": 1, "file_name": "a.png", "width": 64, "height": 64}],
        "categories": [{"id": 1, "name": "face"}],
        "annotations": [face | {"keypoints": [5, 5, 2] * 5}],
    }
    (tmp_path / "a.json").write_text(json.dumps(labels))
    result = onnxpost.evaluate(model, tmp_path, tmp_path / "a.json", keypoint_sigmas=[0.05])
    assert result.detections
    assert result.keypoints is None


def test_masks_and_keypoints_by_hand():
    wider = [[10, 10, 40, 10, 40, 30, 10, 30]]  # IoU 19 / 30, above three thresholds
    assert pytest.approx(0.3) == square(MaskTruth, outline=wider)["AR100"]
    # One point is exact, and the other is 2 px off: OKS (1 + exp(-4 / 8)) / 2 = 0.803.
    found = square(KeypointTruth, np.full(2, 0.05), keypoints=[10, 10, 2, 30, 30, 2], area=400)
    assert pytest.approx(0.7) == found["AR20"]


@pytest.mark.parametrize(
    "outline",
    [
        [[0, 0, 1e9, 0, 9, 9]],
        [[0, 0, 9, 0, 9, 9, 5]],
        {"size": [60, 40], "counts": [2400]},
        {"size": [40, 60], "counts": [5, 5]},
        {"size": [40, 60], "counts": "zzzzzz not run lengths"},
    ],
)
def test_a_damaged_outline_is_named(outline):
    with pytest.raises(OnnxpostError, match=r"a\.png is damaged"):
        square(MaskTruth, outline=outline)


def some_photos(zoo, tmp_path, labels, count):
    """The first photos of the zoo's labels, and labels for those alone."""
    coco = json.loads((zoo / "coco" / labels).read_text())
    coco["images"] = coco["images"][:count]
    ids = {image["id"] for image in coco["images"]}
    coco["annotations"] = [each for each in coco["annotations"] if each["image_id"] in ids]
    return zoo / "coco" / "images", write_coco(tmp_path / labels, coco)


def test_masks_are_measured_in_the_ultralytics_layout(zoo, tmp_path):
    images, labels = some_photos(zoo, tmp_path, "instances.json", 2)
    model = onnxpost.attach(zoo / "models" / "yolov8n_seg.onnx", layout="ultralytics", verify=False)
    assert onnxpost.evaluate(model, images, labels).masks.AP > 0.2


@pytest.mark.parametrize(
    ("model", "labels", "kind"),
    [
        ("yolox_nano", "instances.json", "boxes"),
        ("yolov8n_seg", "instances.json", "masks"),
        ("yolo11n_pose", "person_keypoints.json", "keypoints"),
    ],
)
def test_real_detectors_agree_with_pycocotools(zoo, tmp_path, model, labels, kind):
    images, labels = some_photos(zoo, tmp_path, labels, 8)
    saved = tmp_path / "found.json"
    result = onnxpost.evaluate(zoo / "models" / f"{model}.onnx", images, labels, save=saved)
    assert_as_pycocotools(result, labels, saved, kind)
