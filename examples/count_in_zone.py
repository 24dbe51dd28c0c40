"""Append a count of the people inside a zone to a model that `onnxpost attach` wrote.

    python examples/count_in_zone.py detector.onnx counter.onnx

The new model also takes `zone`, float32 [4]: x1, y1, x2, y2. A person is inside it if the middle of
the lower edge of their box, where they stand, is.
"""

import sys

import numpy as np

import onnxpost
from onnxpost.graphs import Value, ops

PERSON = 0


def count_in_zone(found: dict[str, Value]) -> dict[str, Value]:
    boxes = found["boxes"]
    zone = boxes.graph.input("zone", [4])
    x, y = (boxes[..., 0] + boxes[..., 2]) / 2, boxes[..., 3]
    inside = (x >= zone[0]) & (y >= zone[1]) & (x <= zone[2]) & (y <= zone[3])
    people = inside & found["labels"].equals(PERSON)  # padding has the label -1
    return found | {"in_zone": ops.reduce_sum(people.astype(np.int32), 1)}


def count_in_zone_with_numpy(found: dict[str, np.ndarray], zone: np.ndarray) -> list[int]:
    """The same count, one box at a time, to check the graph against."""
    return [
        sum(
            bool(zone[0] <= (x1 + x2) / 2 <= zone[2] and zone[1] <= y2 <= zone[3])
            for x1, _, x2, y2 in boxes[labels == PERSON]
        )
        for boxes, labels in zip(found["boxes"], found["labels"], strict=True)
    ]


if __name__ == "__main__":
    onnxpost.splice(sys.argv[1], count_in_zone, sys.argv[2])
