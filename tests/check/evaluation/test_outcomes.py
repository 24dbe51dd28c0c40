"""COCO's figures on tangled boxes, masks and keypoints are those of pycocotools."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onnxpost.check.evaluation.classes import ClassMap
from onnxpost.check.evaluation.labels.dataset import LabelledImage, LabelledObject
from onnxpost.check.evaluation.metrics import measure
from onnxpost.check.evaluation.outcomes import Outcomes
from onnxpost.check.evaluation.truth import KeypointTruth, MaskTruth, Truth, with_run_lengths
from onnxpost.inference.result import Result
from tests.support.helpers import floats
from tests.support.labelled import pycocotools_stats, write_coco

cocoeval = pytest.importorskip("pycocotools.cocoeval")

CLASSES = ClassMap([0, 1], ["a", "b"], np.array([0, 1, -1]), False, [])
SIDE = 160


def tangle(rng, count, cell):
    """Boxes on a coarse grid, so that overlaps tie with each other, thresholds and sizes."""
    return np.hstack([rng.integers(0, 3, (count, 2)), rng.integers(4, 9, (count, 2))]) * float(cell)


def body(rng, box):
    """17 points along a box's diagonal, a little off."""
    return box[:2] + box[2:] * (np.linspace(0, 1, 17)[:, None] + rng.normal(0, 0.03, (17, 2)))


def scene(rng, cell, most):
    objects = []
    for box in tangle(rng, rng.integers(12), cell):
        (x, y, w, h), seen = box.tolist(), rng.integers(0, 3, 17) * (rng.random() < 0.8)
        outline, points = [[x, y, x + w, y, x + w, y + h, x, y + h]], np.c_[body(rng, box), seen]
        details = w * h, rng.random() < 0.15, outline, points.ravel().tolist()
        objects.append(LabelledObject(int(rng.integers(2)), (x, y, w, h), *details))
    boxes = tangle(rng, rng.integers(most), cell)
    points = floats([body(rng, box) for box in boxes]).reshape(-1, 17, 2)
    boxes[:, 2:] += boxes[:, :2]
    inside = (boxes[:, :2, None] <= np.arange(SIDE)) & (np.arange(SIDE) < boxes[:, 2:, None])
    scores, labels = np.sort(rng.random(len(boxes)))[::-1], rng.integers(0, 3, len(boxes))
    masks = inside[:, 1, :, None] & inside[:, 0, None]
    found = Result(floats(boxes), floats(scores), labels, points, masks=masks)
    return LabelledImage(0, Path(), (SIDE, SIDE), objects), found


def expected(folder, scenes, kind):
    images = [{"id": n, "height": SIDE, "width": SIDE} for n in range(len(scenes))]
    labels, entries = [], []
    for n, (image, found) in enumerate(scenes):
        for each in image.objects:
            entry = {"id": len(labels) + 1, "image_id": n, "category_id": each.category}
            entry |= {"bbox": each.box, "area": each.area, "iscrowd": each.crowd}
            entry |= {"segmentation": each.outline, "keypoints": each.keypoints}
            labels.append(entry | {"num_keypoints": sum(v > 0 for v in each.keypoints[2::3])})
        for row, (x1, y1, x2, y2) in enumerate(found.boxes.tolist()):
            entry = {"image_id": n, "category_id": int(found.labels[row])}
            entry |= {"score": float(found.scores[row]), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            entry["keypoints"] = np.c_[found.keypoints[row], np.ones(17)].ravel().tolist()
            entries.append(entry | {"segmentation": kind == "masks" and found.masks[row]})
    coco = {"images": images, "annotations": labels, "categories": [{"id": 0}, {"id": 1}]}
    (saved := folder / "found.json").write_text(json.dumps(entries))
    return pycocotools_stats(write_coco(folder / "labels.json", coco), saved, kind)


@pytest.mark.parametrize("kind", ["boxes", "masks", "keypoints"])
@pytest.mark.parametrize("seed", range(3))
def test_every_figure(tmp_path, kind, seed):
    rng = np.random.default_rng(seed)
    images, found = zip(*(scene(rng, cell, 90) for cell in (4, 4, 8, 8, 16, 16)), strict=True)
    images += (images[0], replace(images[0], objects=[]))  # none found, and none to find
    found += (scene(rng, 4, 1)[1], found[0])
    found = [replace(each, scores=each.scores.round(1)) for each in found]  # so that scores tie
    truth = Truth(images, CLASSES)
    if kind == "masks":
        pytest.importorskip("faster_coco_eval")
        truth, found = MaskTruth(images, CLASSES), [*map(with_run_lengths, found)]
    if kind == "keypoints":
        truth = KeypointTruth(images, CLASSES, cocoeval.Params("keypoints").kpt_oks_sigmas)
    ours, theirs = (
        measure(truth, found),
        expected(tmp_path, [*zip(images, found, strict=True)], kind),
    )
    assert theirs["AR_medium"] > 0.05
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, abs=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_ap_on_resampled_images(tmp_path, seed):
    rng = np.random.default_rng(seed)
    scenes = [scene(rng, 4, most) for most in (20, 20, 20, 20, 500, 500)]
    truth = Truth([image for image, _ in scenes], CLASSES)
    outcomes = Outcomes([truth.overlaps(n, found) for n, (_, found) in enumerate(scenes)], truth)
    weights = np.array([[1] * 6, [0, 2, 1, 0, 3, 1]])
    for draw, actual in zip(weights, outcomes.average_precision(weights * 1.0), strict=True):
        drawn = [scenes[n] for n in np.repeat(np.arange(6), draw)]
        assert actual == pytest.approx(expected(tmp_path, drawn, "boxes")["AP"], abs=1e-9)
        assert actual > 0


@pytest.mark.filterwarnings("error")
def test_an_empty_or_inverted_box_overlaps_nothing():
    crowd = LabelledObject(0, (0, 0, 50, 50), crowd=True)
    truth = Truth([LabelledImage(0, Path(), (SIDE, SIDE), [crowd])], CLASSES)
    boxes = floats([[10, 10, 10, 20], [20, 20, 10, 10], [10, 10, 20, 20]])
    found = Result(boxes, floats([1, 1, 1]), np.zeros(3, int))
    assert truth.compare(found, np.arange(1))[0].tolist() == [[0], [0], [1]]
