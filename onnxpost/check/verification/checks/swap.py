"""Checking that a detector, with hard NMS at its old thresholds, finds what it found before."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from onnxpost.check.verification.report import Verification
from onnxpost.check.verification.tolerances import iou_slack
from onnxpost.reference.decode import decode, decode_extras, levels_of
from onnxpost.reference.geometry import convert_boxes
from onnxpost.reference.suppression import Pairs, overlaps_with, select, shorter_sides
from onnxpost.rewrite.restoring import Restored
from onnxpost.rewrite.restoring.outputs import COMPETING_ANCHORS, PRECISION, Sighting, Swap
from onnxpost.rewrite.restoring.selection import Unreadable
from onnxpost.utils.images import ImageSource, readable_images

_LARGEST_CLASS_OFFSET = 8192  # pixels, by which old graphs move the boxes of each further class


def check_swap(
    restored: Restored, report: Verification, images: Sequence[ImageSource] = ()
) -> None:
    """Compare the original's detections with the reference's on the detector that is left.

    A generated scene holds little that a detector knows, so on that scene the old score threshold
    is also lowered until boxes compete. The other checks tie the reference to the new model.
    """
    if not (swap := restored.swap) or swap.settings.polygons:
        return
    scenes = (("a generated image", swap.run(anchors=n)) for n in (None, COMPETING_ANCHORS))
    photos = ((title, swap.run(rgb)) for title, rgb in readable_images(images))
    for title, seen in chain(scenes, photos):
        try:
            report.compared_with_old += _count_equal(swap, seen)
        except Unreadable as difference:
            report.faults.append(
                f"{title}: detections differ between the model's own NMS and ours at the same "
                f"thresholds, so it was not understood: {difference}. Name the boxes and scores "
                "before it with --outputs"
            )


def _count_equal(swap: Swap, seen: Sighting) -> int:
    theirs = seen.picks(swap.results)
    # Outputs with neither labels nor scores do not tell an anchor's classes apart.
    classed = any(name in ("label", "score") for each in swap.results for name, _ in each.columns)
    ours = _reference_picks(swap, seen, theirs)
    old, new = (Counter(zip(x.anchors, x.labels * classed, strict=True)) for x in (theirs, ours))
    if old != new:
        raise Unreadable(f"it alone keeps {len(old - new)} boxes, and ours {len(new - old)}")
    return old.total()


def _reference_picks(swap: Swap, seen: Sighting, theirs: Pairs) -> Pairs:
    """The reference's detections in the first image, with the old graph's known departures.

    Whatever rounding could tip goes the old graph's way, so any difference that is left is a fault.
    """
    head, settings, options = swap.head, swap.settings, seen.options
    boxes, scores = (each[0] for each in decode(head, seen.tensors, seen.size))
    sides = np.full(scores.shape, -1)  # 1 for the old graph's picks
    sides[theirs.anchors, theirs.labels] = 1
    scores = scores * (1 + sides * PRECISION)
    if settings.best_anchors:
        scores[np.argsort(-scores.max(1), kind="stable")[settings.best_anchors :]] = 0
    if settings.misread:
        boxes = convert_boxes(boxes, "cxcywh", "xyxy")
    boxes = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)  # ONNX's NMS takes any two corners
    if settings.rotated:
        boxes = np.column_stack([boxes, decode_extras(head, seen.tensors, seen.size)["angles"][0]])
    found = select(boxes, scores, options, levels_of(head, seen.tensors, seen.size))
    found = found.at(np.argsort(-found.scores, kind="stable"))

    # A box that was moved far by its class has coarser corners in float32.
    offsets = np.float32(found.labels * settings.offsets * _LARGEST_CLASS_OFFSET)
    slack = 4 * np.spacing(offsets) / shorter_sides(boxes[found.anchors], options).clip(1e-3)
    slack += iou_slack(boxes)
    limits = (options.iou + sides[found.anchors, found.labels] * slack).clip(0)
    alive, kept, counts = np.ones(len(limits), bool), list[int](), Counter[int]()
    for index, label in enumerate(found.labels.tolist()):
        if len(kept) == options.max_det:
            break
        if stays := alive[index] and counts[label] != settings.per_class:
            kept.append(index)
            counts[label] += 1
        if stays or settings.rotated:  # in Fast NMS, a suppressed box suppresses too
            alive &= overlaps_with(index, boxes, found, options) <= limits
    return found.at(np.array(kept, int))
