from dataclasses import replace

import numpy as np
import pytest

from onnxpost.check.evaluation.agreement import Agreement
from onnxpost.inference.result import Result

BOX, HALF_OF_IT, ELSEWHERE = [0, 0, 10, 10], [0, 0, 10, 5], [20, 0, 30, 10]


def found(*rows):
    boxes, scores, labels = zip(*rows, strict=True) if rows else ((), (), ())
    return Result(np.array(boxes, "f").reshape(-1, 4), np.array(scores, "f"), np.array(labels))


@pytest.mark.parametrize(
    ("new", "value", "lost"),
    [
        (found((BOX, 0.8, 0)), 1, 0),
        (found((BOX, 0.4, 0)), 0.5, 0),
        (found((BOX, 0.24, 0)), 0.3, 0),
        (found((BOX, 0.16, 0)), 0.2, 1),
        (found((HALF_OF_IT, 0.8, 0)), 0.5, 0),
        (found((BOX, 0.8, 1)), 0, 1),
        (found((BOX, 0.8, 0), (ELSEWHERE, 0.8, 0)), 0.5, 0),
        (found((BOX, 0.8, 0), (BOX, 0.8, 0)), 0.5, 0),
        (found((BOX, 0.8, 0), (ELSEWHERE, 0.2, 0)), 1, 0),
        (found(), 0, 1),
    ],
)
def test_values_worked_out_by_hand(new, value, lost):
    assert Agreement.of([(found((BOX, 0.8, 0)), new)], 0.25) == Agreement(
        pytest.approx(value), 1, lost
    )


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("masks", np.tri(40, dtype=bool)[None], ~np.tri(40, dtype=bool)[None]),
        ("keypoints", np.zeros((1, 3, 2)), np.full((1, 3, 2), 5)),
        ("angles", np.zeros(1), np.full(1, np.pi / 2)),
    ],
)
def test_wrong_extras_count(name, old, new):
    old, new = (replace(found(([0, 0, 20, 4], 0.8, 0)), **{name: each}) for each in (old, new))
    assert Agreement.of([(old, old)], 0.25).value > 0.99
    assert Agreement.of([(old, new)], 0.25).value < 0.1
