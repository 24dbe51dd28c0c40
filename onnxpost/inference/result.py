"""One image's detections."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxpost.spec.layouts import EXTRAS
from onnxpost.spec.options import COMPLETE_OUTPUT

Floats: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Result:
    """The n detections of an image, best first, in that image's pixels.

    >>> found = onnxpost.Detector("detector.onnx")("photo.jpg")
    >>> sorted(found.to_dicts()[0])
    ['box', 'label', 'name', 'score']
    """

    boxes: Floats  # [n, 4], x1, y1, x2, y2; clipped to the image unless they are rotated
    scores: Floats  # [n]
    labels: NDArray[np.int32]  # [n]
    keypoints: Floats | None = None  # [n, P, 2 or 3]: x, y and perhaps a score
    angles: Floats | None = None  # [n], radians clockwise about the centre of the box
    masks: NDArray[np.bool_] | None = None  # [n, H, W]
    # False if the cap or the rounds of a portable model may have changed these detections.
    complete: bool = True
    # The outputs that `splice` added, as the model gives them for this image. One that has a row
    # for each padded detection is cut to n rows.
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def of(cls, padded: Mapping[str, NDArray[Any]], index: int = 0, rows: Any = None) -> Self:
        """One image of a batch in the padded layout, as it is; or only its `rows`."""
        rows = slice(padded["count"][index]) if rows is None else rows
        names = padded.keys() & {"boxes", "scores", "labels", *EXTRAS}
        complete = COMPLETE_OUTPUT not in padded or bool(padded[COMPLETE_OUTPUT][index])
        own: dict[str, Any] = {name: padded[name][index, rows] for name in names}
        return cls(**own, complete=complete)

    def to_dicts(self, names: Mapping[int, str] | None = None) -> list[dict[str, Any]]:
        """A dict of plain values for each detection, ready for JSON.

        Each has `label`, `name` (from `names`, or None), `score` and `box`. Where the model gives
        them, it also has `keypoints`, `angle`, and `mask` as COCO's uncompressed RLE.
        """
        labels = self.labels.tolist()
        columns = {"label": labels, "name": [(names or {}).get(label) for label in labels]}
        numbers = self.scores, self.boxes, self.keypoints, self.angles
        for key, values in zip(("score", "box", "keypoints", "angle"), numbers, strict=True):
            if values is not None:
                columns[key] = values.astype(float).round(6).tolist()
        if self.masks is not None:
            columns["mask"] = [run_lengths(mask) for mask in self.masks]
        return [{key: column[row] for key, column in columns.items()} for row in range(len(self))]


def run_lengths(mask: NDArray[np.bool_]) -> dict[str, list[int]]:
    """A mask [H, W] as COCO's uncompressed RLE: runs of 0 and 1 in turn, column by column."""
    columns = np.flatnonzero(mask.any(0))
    first, last = (columns[0], columns[-1]) if len(columns) else (0, 0)
    pixels = mask[:, first : last + 1].ravel("F")
    changes = np.flatnonzero(np.diff(pixels, prepend=False, append=False)) + first * len(mask)
    counts = np.diff(changes[changes < mask.size], prepend=0, append=mask.size)
    return {"size": list(mask.shape), "counts": counts.tolist()}
