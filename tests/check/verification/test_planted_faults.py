"""`verify` passes a written model, and fails it once a fault is planted in any one stage."""

from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxpost
from onnxpost.check.verification.timing import Timing
from onnxpost.model.structure import all_graphs, copy_of, metadata_of
from onnxpost.scenes import generate_scene
from onnxpost.workflows import quantise
from tests.rewrite.restoring.forms import FORMS, KNOWN, bare, with_nms
from tests.rewrite.restoring.test_outputs import PICKS
from tests.support.fusable import however_small  # noqa: F401

FRAME = {"frame": (90, 120)}
PORTABLE = {"portable": True, "top_k": 96, "max_det": 100}
OLD = {
    "indices": ("kb, ks, kc, picks", PICKS),
    "rows": FORMS["agnostic, as YOLOv7's end2end without offsets"][:2],
    "counted": FORMS["PaddleDetection"][:2],
    "padded": FORMS["EfficientNMS_TRT"][:2],
}
MODELS = {
    "portable": PORTABLE,
    "portable soft": PORTABLE | {"nms": "soft-gaussian"},
    "frame": FRAME,
    "pitch": FRAME | {"pixels": "nv12", "pitch": 128},
    "rotate": {"preprocess": True, "rotate": 90},
    "tiles": {"tile": 128, "rotate": 180},
    "i420": FRAME | {"pixels": "i420", "yuv": "bt709"},
    "yuyv": FRAME | {"pixels": "yuyv"},
    "split": {"inputs": "int8", "channels_last": True},
    "split whole": {"inputs": "uint8", "channels_last": True, "static": True},
    "int8": {"int8": True},
    "int8 fused": {"int8": True, "fuse": True},
} | {name: {"layout": "original"} for name in OLD}


@cache
def original(name):
    return with_nms(*OLD[name]) if name in OLD else bare()


def build(name, **changes):
    options = KNOWN | MODELS[name] | changes | {"verify": False}
    if name.startswith("split"):
        return onnxpost.split(original(name), **options).post
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantise, "in_turns", lambda *_: Timing(2, 1, "faster", ""))
        photos = [generate_scene(seed).image for seed in range(10)] if "int8" in options else None
        return onnxpost.attach(original(name), images=photos, **options)


@cache
def sound(name):
    model = build(name)
    assert onnxpost.verify(original(name), model)
    return model


def built_with(**changes):
    """Other options than the recipe states."""

    def plant(name):
        helper.set_model_props(model := build(name, **changes), metadata_of(sound(name)))
        return model

    return plant


def altered(ending, op_type, *constants, **attributes):
    """One more node, before all that read the last tensor whose name has this ending."""

    def plant(name):
        graph = (model := copy_of(sound(name))).graph
        tensors = [value.name for value in graph.input] + [n for x in graph.node for n in x.output]
        target = [each for each in tensors if each.endswith(ending)][-1]
        maker = next((at for at, node in enumerate(graph.node) if target in node.output), -1)
        source, result = (target, "spoilt") if maker < 0 else ("sound", target)
        for node in (node for each in all_graphs(graph) for node in each.node):
            listed = node.input if maker < 0 else node.output
            listed[:] = [("spoilt" if maker < 0 else "sound") if n == target else n for n in listed]
        names = [f"planted{index}" for index in range(len(constants))]
        graph.initializer.extend(map(numpy_helper.from_array, map(np.asarray, constants), names))
        node = helper.make_node(op_type, [source, *names], [result], **attributes)
        graph.node.insert(maker + 1, node)
        return model

    return plant


def retyped(output):
    def plant(name):
        model = altered(output, "Cast", to=onnx.TensorProto.INT32)(name)
        (value,) = (value for value in model.graph.output if value.name == output)
        value.type.tensor_type.elem_type = onnx.TensorProto.INT32
        return model

    return plant


def rescaled_activation(name):
    """One tensor in the middle of the network is read at another scale than it was written at."""
    graph = (model := copy_of(sound(name))).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [n for n in graph.node if n.op_type == "DequantizeLinear" and n.input[0] not in stored]
    node = nodes[len(nodes) // 3]
    scale = numpy_helper.to_array(stored[node.input[1]]) * np.float32(1.03)
    graph.initializer.append(numpy_helper.from_array(np.asarray(scale), "planted"))
    node.input[1] = "planted"
    return model


F32 = np.float32
FAULTS = {
    "portable: the IoU": built_with(iou=0.705),
    "portable: a smaller cap": built_with(top_k=48),
    "portable: always complete": altered("complete", "Max", np.int32(1)),
    "portable: never complete": altered("complete", "Min", np.int32(0)),
    "portable soft: sigma": built_with(sigma=0.505),
    "portable soft: the weights of the first round": altered("gaussian/weights", "Mul", F32(0.99)),
    "frame: the boxes are a pixel off": altered("boxes", "Mul", F32(1.01)),
    "frame: another fit": built_with(fit="corner"),
    "pitch: the padding is read": built_with(frame=(90, 128)),
    "rotate: the other way": built_with(rotate=270),
    "tiles: not turned": built_with(rotate=0),
    "i420: read as nv12": built_with(pixels="nv12"),
    "i420: another matrix": built_with(yuv="bt601"),
    "yuyv: read as uyvy": altered("image", "Gather", [1, 0], axis=3),
    "yuyv: full range": built_with(yuv="jfif"),
    "split: a scale": altered("_scale", "Mul", F32(1.01)),
    "split: rows and columns": altered("Conv_output_0", "Transpose", perm=[0, 2, 1, 3]),
    "split: the frame's sides": altered("frame_size", "Gather", [1, 0]),
    "split whole: a scale": altered("_scale", "Mul", F32(1.01)),
    "split whole: a zero point": altered("_zero_point", "Min", np.uint8(1)),
    "int8: a scale": rescaled_activation,
    "int8 fused: a scale": rescaled_activation,
    "indices: the anchors": altered("picks", "Add", [0, 0, 1]),
    "indices: the images": altered("picks", "Add", [1, 0, 0]),
    "indices: a type": retyped("kc"),
    "rows: the labels": altered("out", "Add", F32([0, 0, 0, 0, 0, 1, 0])),
    "counted: the count": altered("count", "Add", 1),
    "padded: the padding": altered("kc", "Max", np.int32(1)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    name = fault.partition(":")[0]
    faults = onnxpost.verify(original(name), FAULTS[fault](name)).faults
    assert faults
    assert not any("cannot load" in each or "does not run" in each for each in faults)
