"""Trained weights are told from other constants. The exporter's names say which are which."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxpost
from onnxpost import OnnxpostError
from tests.support.helpers import SHAPES
from tests.support.mutations import model_of, retrained, with_tensor

DETECTOR = onnx.load(SHAPES)
KERNEL = [node for node in DETECTOR.graph.node if node.op_type == "Conv"][-1].input[1]


def without_weights(model):
    return onnxpost.dump(model, ignore=["weights"])


@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"tile": 160}])
def test_a_retraining_changes_only_weights(options):
    old, new = (
        onnxpost.attach(each, verify=False, head="yolov8", **options)
        for each in (DETECTOR, retrained(DETECTOR))
    )
    assert len(str(onnxpost.diff(old, new)).splitlines()) == 2
    assert onnxpost.diff(old, new, ignore=["weights"], atol=1e-9).equal
    assert without_weights(old) == without_weights(new)


@pytest.mark.parametrize(
    ("factor", "fault"),
    [(np.nan, "not finite"), (np.inf, "not finite"), (0, "all zeros"), (1000, "far out of scale")],
)
def test_a_ruined_weight_has_its_own_line(factor, fault):
    ruined = with_tensor(retrained(DETECTOR), KERNEL, lambda values: values * factor)
    _, _, line = str(onnxpost.diff(DETECTOR, ruined)).splitlines()
    (change,) = onnxpost.diff(DETECTOR, ruined, ignore=["weights"]).changes
    assert f"({fault}) at " in line and f"→ trained ({fault}) at " in str(change)


def test_attach_refuses_nan_in_a_weight_only():
    ruined = with_tensor(DETECTOR, KERNEL, lambda values: np.where(values > 0.1, np.nan, values))
    with pytest.raises(OnnxpostError, match=r"weights of .*Conv.* hold NaN"):
        onnxpost.attach(ruined, verify=False)
    spare = onnx.load(SHAPES)
    spare.graph.initializer.append(numpy_helper.from_array(np.float32([np.nan]), "fill"))
    onnxpost.attach(spare, verify=False)


def test_each_use_of_a_constant():
    steps = [  # an operator, the shape of its constant, and whether that is trained
        ("Sub", (3, 1, 1), False),  # the pixels' mean
        ("Conv", (4, 3, 1, 1), True),
        ("Relu", None, None),
        ("Mul", (), False),  # as in a hard swish
        ("Add", (1, 4, 5, 5), True),  # a position embedding
        ("Resize", (4,), False),
        ("MatMul", (5, 6), True),
        ("Add", (6,), True),
        ("Add", (5, 6), False),  # a grid
        ("Softmax", None, None),
        ("MatMul", (6, 1), False),  # the mean of a distribution
        ("Mul", (5,), False),  # strides
    ]
    nodes, constants = [], []
    for n, (op, shape, _) in enumerate(steps):
        nodes.append(
            helper.make_node(op, [f"t{n}", "" if shape is None else f"c{n}"], [f"t{n + 1}"])
        )
        constants.append(numpy_helper.from_array(np.full(shape or (), n + 1, np.float32), f"c{n}"))
    model = model_of(nodes, ["t0"], [f"t{len(steps)}"], constants)
    for n, (op, shape, trained) in enumerate(steps):
        if shape is not None:
            other = with_tensor(model, f"c{n}", lambda values: values + 0.5)
            assert onnxpost.diff(model, other, ignore="weights").equal == trained, (n, op)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("yolov8n", r"weight|bias"),
        ("yolov8n_int8", r"weight|bias"),
        ("yolo11n_pose_int8_shared_scale", r"weight|bias|_scale$"),
        ("ultraface", r"weight|bias|running"),  # which lists them as inputs
    ],
)
def test_real_detectors(zoo, name, parameters):
    old = onnx.load(zoo / f"models/{name}.onnx")
    new = retrained(old, 0.02, parameters)
    assert sum(change.is_weight for change in onnxpost.diff(old, new).changes) > 100
    assert without_weights(old) == without_weights(new)
    assert " trained (" not in without_weights(new)
    constants = [(n.output[0], n.attribute[0].t) for n in old.graph.node if n.op_type == "Constant"]
    constants += [(tensor.name, tensor) for tensor in old.graph.initializer]
    grid = next(name for name, tensor in constants if {8400, 4420} & {*tensor.dims})
    moved = with_tensor(new, grid, lambda values: values + 1)
    assert len(onnxpost.diff(old, moved, ignore=["weights"]).changes) == 1
    assert len(str(onnxpost.diff(old, moved)).splitlines()) == 3
