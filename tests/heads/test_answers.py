"""Published detectors against answers from outside: their makers' and their owners' own code."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.reference import iou

_ZOO = Path(os.environ.get("ONNXPOST_ZOO") or "no zoo")
_ANSWERS = _ZOO / "wild" / "answers.json"
WILD = json.loads(_ANSWERS.read_text()) if _ANSWERS.exists() else {}
CORNER_POINTS = {
    "extends": "yolox",
    "tensors": [
        {"axes": "BNC", "columns": ["keypoints", "objectness", *["unused"] * 4, "classes"]}
    ],
    "box": "keypoints",
    "keypoints": [4, 2],
    "defaults": {"fit": "letterbox", "fill": 0},
}


@pytest.mark.parametrize("name", WILD)
def test_a_known_family_gives_its_makers_boxes_with_no_question(zoo, name):
    entry = WILD[name]
    flags = dict(
        zip((each[2:] for each in entry.get("flags", ())), entry.get("flags", ())[1:], strict=False)
    )
    path = zoo / "wild" / f"{name}.onnx"
    model = onnxpost.attach(path, preprocess=True, score=entry["score"], verify=False, **flags)
    detector, overlaps, misplaced = onnxpost.Detector(model), [], []
    for photo, answers in [*entry["photos"].items()][:3]:
        found = detector(zoo / photo)
        for answer in (each for each in answers if each["sure"]):
            table = np.r_[iou(np.array([answer["box"]]), found.boxes)[0], 0]
            if len({each["label"] for each in answers}) > 1:
                table[:-1] *= found.labels == answer["label"]
            overlaps.append(table.max())
            if "keypoints" in answer and table.max() > 0.7:
                error = abs(found.keypoints[table.argmax(), :, :2] - answer["keypoints"]).mean()
                misplaced.append(error / np.ptp(np.reshape(answer["box"], (2, 2)), axis=0).max())
    assert np.median(overlaps) > 0.93 and np.mean(np.array(overlaps) > 0.7) >= 0.85
    assert np.median(misplaced or [0]) < 0.06


def owners_rows(zoo, name):
    found = {}
    for row in csv.DictReader((zoo / "owners" / f"{name}.csv").read_text().splitlines()):
        numbers = [float(row[key]) for key in ("x1", "y1", "x2", "y2", "score", "label")]
        found.setdefault(zoo / row["image"], []).append(numbers)
    return {photo: np.array(rows) for photo, rows in found.items()}


def share_found(model, rows, least_score):
    detector, twins = onnxpost.Detector(model), []
    for photo, theirs in rows.items():
        ours, theirs = detector(photo), theirs[theirs[:, 4] > least_score + 0.08]
        alike = (iou(theirs[:, :4], ours.boxes) > 0.85) & (abs(theirs[:, 4:5] - ours.scores) < 0.1)
        twins += [*(alike & (theirs[:, 5:] == ours.labels)).any(1)]
        assert len(ours) <= len(rows[photo]) + 2
    return np.mean(twins)


@pytest.mark.parametrize(
    ("name", "score", "keys"),
    [
        ("darknet_voc", 0.5, {"box": "yolov3"}),
        ("yolov5_weeds", 0.25, {"box": "cxcywh", "normalised": True}),
        ("ssd_face_masks", 0.5, {"background": "none"}),
        ("tf_ssd_plates", 0.5, {}),
        ("tf_ssd_cats", 0.5, {}),
        ("yolox_2021", 0.3, {"name": "yolox"}),
    ],
)
def test_half_of_the_owners_detections_give_the_other_half(zoo, name, score, keys):
    rows, path = owners_rows(zoo, name), zoo / "owners" / f"{name}.onnx"
    expect, photos = path.with_suffix(".csv"), [*rows][::2]
    model = onnxpost.attach(path, preprocess=True, expect=expect, images=photos, verify=False)
    assert onnxpost.inspect(model).recipe.head.model_dump(include={*keys}) == keys
    assert share_found(model, dict([*rows.items()][1::2]), score) >= 0.85


@pytest.mark.parametrize("name", ["darknet_voc", "ssd_face_masks", "yolox_2021"])
def test_what_nothing_shows_is_asked_for(zoo, name, capfd):
    with pytest.raises(OnnxpostError, match="--expect"):
        onnxpost.attach(zoo / "owners" / f"{name}.onnx", preprocess=True)
    assert capfd.readouterr().err == ""  # onnxruntime has a warning for the first


@pytest.mark.parametrize(
    ("name", "head", "score"),
    [
        ("tf_ssd_cats", "auto", 0.5),
        ("yolov5_weeds", "auto", 0.25),
        ("yolov5_weeds", {"extends": "yolov5", "normalised": True}, 0.25),
        ("yolox_corner_points", CORNER_POINTS, 0.6),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_convention_or_a_head_file_gives_the_owners_boxes(zoo, name, head, score):
    path, rows = zoo / "owners" / f"{name}.onnx", dict([*owners_rows(zoo, name).items()][:4])
    model = onnxpost.attach(
        path, head=head, preprocess=True, score=score, verify=head is CORNER_POINTS
    )
    assert share_found(model, rows, score) >= 0.85


def test_a_fit_and_a_channel_order_that_only_show_together(zoo, tmp_path):
    path, photos = zoo / "wild" / "fastestdet.onnx", sorted((zoo / "coco" / "images").iterdir())[:8]
    own = {"fit": "corner", "channels": "rgb", "score": 0.5}
    reports = onnxpost.run(onnxpost.attach(path, verify=False, **own), photos)
    (tmp_path / "e.json").write_text(json.dumps({"images": [vars(each) for each in reports]}))
    model = onnxpost.attach(path, expect=tmp_path / "e.json", verify=False)
    assert onnxpost.inspect(model).recipe.options.model_dump(include={*own}) == own


def test_fastestdet_takes_its_own_head(zoo, tmp_path):
    path, saved = zoo / "wild" / "fastestdet.onnx", tmp_path / "head.toml"
    assert onnxpost.inspect(path, head="fastestdet", save_head=saved).question is None
    model = onnxpost.attach(path, head=saved, verify=False)
    assert onnxpost.inspect(onnxpost.attach(model, batch=2, verify=False)).head == "fastestdet"


def test_a_broken_decoding_is_refused_whatever_the_metadata_says(zoo):
    model = onnx.load(zoo / "models" / "yolov8n.onnx")
    first = next(node for node in model.graph.node if node.op_type == "Sub")
    first.input.reverse()
    helper.set_model_props(model, {"names": str(["thing"] * 80), "stride": "32"})
    with pytest.raises(OnnxpostError, match="beyond doubt"):
        onnxpost.attach(model, verify=False)
