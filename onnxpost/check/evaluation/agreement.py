"""How closely a changed detector gives the detections of the one that it was made from."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from onnxpost.inference.result import Result
from onnxpost.reference.geometry import iou, rotated_iou

_SAME_OBJECT_IOU = 0.5
_KEYPOINT_TOLERANCE = 0.15  # of the box's size, as is usual in COCO's OKS
_SCORE_SLACK, _MASK_SIDE = 0.05, 320


@dataclass(frozen=True)
class Agreement:
    """`value` is 1 for equal detections. It falls with each that is lost, new, moved or rescored.

    A pair earns its lower score times its overlap, out of its higher score. So a score that only
    slips across the threshold costs little, and a few photos give a steady figure.
    """

    value: float
    detections: int  # of the original, above the threshold
    lost: int  # those of them that the other misses, or scores clearly below the threshold

    @classmethod
    def of(cls, photos: Iterable[tuple[Result, Result]], threshold: float) -> "Agreement":
        """From both detectors' `thinned` results, which should reach well below the threshold."""
        earned, most, detections, lost = 0.0, 0.0, 0, 0
        for old, new in photos:
            overlaps = _overlaps(old, new) * (old.labels[:, None] == new.labels)
            gains = overlaps * np.minimum(old.scores[:, None], new.scores)
            free = np.ones(len(new), bool)
            for row, score in enumerate(old.scores.tolist()):
                choices = gains[row] * (free & (overlaps[row] >= _SAME_OBJECT_IOU))
                gain, found = 0.0, 0.0
                if choices.any():
                    free[twin := int(choices.argmax())] = False
                    gain = choices[twin] * _likeness(old, row, new, twin)
                    found = float(new.scores[twin])
                if (higher := max(score, found)) > threshold:
                    earned, most = earned + gain, most + higher
                detections += score > threshold
                lost += score > threshold and found < max(threshold - _SCORE_SLACK, threshold / 2)
            most += new.scores[free & (new.scores > threshold)].sum()
        return cls(float(earned / most) if most else 0.0, detections, lost)


def thinned(found: Result) -> Result:
    """With masks that are small enough to keep for many photos."""
    if found.masks is None:
        return found
    step = -(-max(found.masks.shape[1:]) // _MASK_SIDE)
    return replace(found, masks=found.masks[:, ::step, ::step].copy())


def _overlaps(old: Result, new: Result) -> np.ndarray:
    if old.angles is None:
        return iou(old.boxes, new.boxes)
    return rotated_iou(np.c_[old.boxes, old.angles], np.c_[new.boxes, new.angles])


def _likeness(old: Result, a: int, new: Result, b: int) -> float:
    """Of two detections' masks or keypoints, from 0 to 1. The root suits it to the boxes' IoU."""
    if old.masks is not None and new.masks is not None:
        both, either = old.masks[a] & new.masks[b], old.masks[a] | new.masks[b]
        return float(np.sqrt((both.sum() + 1) / (either.sum() + 1)))
    if old.keypoints is not None and new.keypoints is not None:
        gaps = np.square(old.keypoints[a] - new.keypoints[b])[:, :2].sum(1)
        spread = 2 * _KEYPOINT_TOLERANCE**2 * np.prod(old.boxes[a, 2:] - old.boxes[a, :2])
        return float(np.sqrt(np.exp(-gaps / spread).mean()))
    return 1.0
