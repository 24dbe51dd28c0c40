"""The graph against the reference, on inputs that nobody chose."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxpost import graphs, reference
from onnxpost.check.verification.compare.outputs import compare, unpadded
from onnxpost.check.verification.compare.rounding import Decoded
from onnxpost.check.verification.report import Verification
from onnxpost.spec.options import Options
from tests.support.helpers import KINDS, OPSETS, assert_same_detections, crowd, evaluate, floats

OPTIONS = st.fixed_dictionaries(
    {
        "score": st.sampled_from([0, 0.05, 0.25, 0.5]),
        "iou": st.sampled_from([0, 0.3, 0.5, 1]),
        "sigma": st.sampled_from([0.1, 0.5, 4]),
        "max_det": st.sampled_from([1, 7, 300]),
        "multi_label": st.booleans(),
        "agnostic": st.booleans(),
        "plus_one": st.booleans(),
        "classes": st.sampled_from([None, (0,), (0, 2)]),
        "class_score": st.sampled_from([{}, {0: 0.125}, {0: 0.6}]),
        "min_size": st.sampled_from([0, 0, 3]),
        "top_k": st.sampled_from([None, 1, 9, 1000]),
        "top_k_per": st.sampled_from(["image", "class"]),
        "static": st.booleans(),
    }
)


def of_kind(kind, options):
    needs_cap = options["top_k_per"] == "class" or (kind == "matrix" and options["static"])
    return options | {"nms": kind, "top_k": options["top_k"] or (200 if needs_cap else None)}


def assert_allowed(found, boxes, scores, options):
    report, extras = Verification(), {"angles": ()} if "angles" in found else {}
    for answer, own, its_scores in zip(
        unpadded(found, len(boxes), options, extras), boxes, scores, strict=True
    ):
        compare(answer, Decoded(own, its_scores, own), options, report, exact=True)
    assert report.ok


def awkward(seed, batch, anchors, classes):
    """Ties, an empty image, NaN, and empty, flipped and equal boxes. One clean box is sure."""
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, 8, (batch, anchors, 2))
    boxes = floats(np.concatenate([starts, starts + rng.integers(-1, 8, starts.shape)], -1))
    scores = floats(rng.integers(0, 8, (batch, anchors, classes)) / 8)
    for array in boxes, scores:
        spoilt = rng.random(array.shape) < 0.02
        array[spoilt] = rng.choice([np.nan, np.inf, -np.inf], spoilt.sum())
    scores[1:2] = 0
    boxes[0, -1], scores[0, -1, 0] = [1, 1, 6, 6], 0.9
    return boxes, scores


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(
    options=OPTIONS,
    opset=st.sampled_from(OPSETS),
    seed=st.integers(0, 10**6),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 50), st.sampled_from([1, 3, 5])),
    dynamic=st.sampled_from([0, 2]),
)
def test_graph_equals_reference(kind, options, opset, seed, shape, dynamic):
    boxes, scores = awkward(seed, *shape)
    options = of_kind(kind, options)
    build = lambda b, s: graphs.nms(b, s, **options)  # noqa: E731
    found = evaluate(build, boxes, scores, opset=opset, dynamic=dynamic)
    if kind not in ("hard", "none"):  # decays round differently, which can tip a tie
        assert_allowed(found, boxes, scores, Options.choose(options))
    else:
        expected = reference.nms(boxes, scores, **options)
        assert_same_detections(found, expected, atol=0)
        np.testing.assert_array_equal(found["anchors"], expected["anchors"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("opset", OPSETS)
def test_every_opset(kind, opset):
    boxes, scores = crowd(opset, batch=2)
    options = {"nms": kind, "iou": 0.4, "multi_label": True, "score": 0.05}
    found = evaluate(lambda b, s: graphs.nms(b, s, **options), boxes, scores, opset=opset)
    assert_same_detections(found, reference.nms(boxes, scores, **options))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(options=OPTIONS, opset=st.sampled_from(OPSETS), seed=st.integers(0, 10**6))
def test_rotated_graph_equals_reference(kind, options, opset, seed):
    boxes, scores = crowd(seed, batch=2)
    boxes = floats(np.dstack([boxes, np.random.default_rng(seed).uniform(-2, 2, (2, 60))]))
    options = of_kind(kind, options) | {"iou": options["iou"] or 0.1, "classes": None}
    found = evaluate(lambda b, s: graphs.nms(b, s, **options), boxes, scores, opset=opset)
    assert_allowed(found, boxes, scores, Options.choose(options))


@pytest.mark.parametrize("kind", ["soft-linear", "soft-gaussian", "matrix"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_crowd_that_needs_more_than_its_best_candidates(kind, tied):
    boxes, scores = crowd(1, anchors=3000, classes=1)
    boxes[0, :2500], scores[0, :2500] = [0, 0, 50, 50], 1 if tied else scores[0, :2500] / 4 + 0.75
    scores[0, 2500:] /= 2
    options = {"nms": kind, "max_det": 20, "iou": 0.3, "score": 0.01}
    found = evaluate(lambda b, s: graphs.nms(b, s, **options), boxes, scores)
    assert_same_detections(found, reference.nms(boxes, scores, **options))
    assert found["anchors"].max() >= 2500


EVERYTHING_PASSES = """
import sys
from onnxpost import graphs
from tests.support.helpers import crowd, evaluate
options = dict(nms=sys.argv[1], score=0, multi_label=True)
found = evaluate(lambda b, s: graphs.nms(b, s, **options), *crowd(0, 1, 8400, 80))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(found["count"][0], peak.split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("kind", KINDS)
def test_every_score_passing_fits_in_bounded_memory(kind, pytestconfig):
    command = [sys.executable, "-c", EVERYTHING_PASSES, kind]
    count, kilobytes = map(int, subprocess.check_output(command, cwd=pytestconfig.rootpath).split())
    assert count == 300
    assert kilobytes < 500_000
