"""Every pair of choices: each model agrees with the reference, or is refused with a reason."""

import random
from itertools import combinations, product

import pytest

from onnxpost import OnnxpostError
from onnxpost.graphs import Graph
from onnxpost.heads import HEADS
from onnxpost.model.structure import declared_shape
from onnxpost.splicing.append import append
from onnxpost.workflows.attach import attach_and_report
from tests.support.helpers import KINDS
from tests.support.networks import fitted, network

SWITCHES = ["tunable", "static", "preprocess", "fuse", "standalone", "dynamic"]
CHOICES = {
    "head": sorted({*HEADS} - {"yolov5-raw"}),  # that one asks for its anchors
    "nms": KINDS,
    "layout": ["padded", "ultralytics", "efficientnms", "flat"],
    **dict.fromkeys(SWITCHES, (False, True)),
}
CONFLICTS = [
    ({"static": True, "layout": "flat"}, "cannot be --static"),
    ({"preprocess": True, "standalone": True}, "--standalone leaves out"),
    ({"fuse": True, "standalone": True}, "--standalone leaves out"),
    ({"fuse": True, "static": True}, "--static forbids"),
]
MASKS_CONFLICT = {"preprocess": True, "layout": "ultralytics"}


def refusal(case):
    masks = [(MASKS_CONFLICT, "prototypes")] * HEADS[case["head"]].has("coefficients")
    return next((why for clash, why in CONFLICTS + masks if clash.items() <= case.items()), None)


def pairwise():
    """Few cases that hold every pair which can go together."""
    allowed = [dict(zip(CHOICES, values, strict=True)) for values in product(*CHOICES.values())]
    allowed = [case for case in allowed if not refusal(case)]
    random.Random(0).shuffle(allowed)
    missing = {pair for case in allowed for pair in combinations(case.items(), 2)}
    for least_new in range(len(CHOICES) ** 2 // 2, 0, -1):
        for case in allowed:
            if len(new := missing.intersection(combinations(case.items(), 2))) >= least_new:
                missing -= new
                yield case


def attach(head, dynamic=False, **options):
    own = fitted(head)
    # A head without grids still needs some network to give it rows.
    grids = own if own.priors else own.replace(priors={"strides": [8]})
    batch = "B" if dynamic and "B" in own.tensors[0].axes else 1
    joined = not any(tensor.is_map for tensor in own.tensors) and not own.has("label")
    size = ("H", "W") if dynamic else (96, 160)
    detector = network(grids, size, joined=joined, batch=batch, shuffled=False)
    detector.metadata_props.add(key="imgsz", value="[96, 160]")
    if own.has("label"):
        detector = with_whole_labels(detector)
    return attach_and_report(detector, head=own, max_det=12, **options)


def with_whole_labels(detector):
    graph, first = Graph(17), detector.graph.output[0]
    rows = graph.existing(first.name, declared_shape(first))
    graph.output(
        "rows", graph.op("Concat", rows[..., :5], rows[..., 5:6] * 0, rows[..., 6:], axis=2)
    )
    for other in detector.graph.output[1:]:
        graph.output(f"{other.name}_", graph.existing(other.name, declared_shape(other)))
    return append(detector, graph, {})


def label(case):
    return "-".join(value if value is not True else key for key, value in case.items() if value)


@pytest.mark.parametrize("case", list(pairwise()), ids=label)
def test_choices_agree_with_the_reference_together(case, monkeypatch):
    # These hosts are too small to gain from fusing.
    monkeypatch.setattr("onnxpost.fusing.fusing_pays", lambda *_: True)
    monkeypatch.setattr("onnxpost.fusing.costs.NODE", 0)
    assert attach(**case).verification.compared > 0


@pytest.mark.parametrize(("clash", "reason"), [*CONFLICTS, (MASKS_CONFLICT, "prototypes")])
def test_choices_that_clash_are_refused(clash, reason):
    with pytest.raises(OnnxpostError, match=reason):
        attach("yolov8-seg", **clash)
