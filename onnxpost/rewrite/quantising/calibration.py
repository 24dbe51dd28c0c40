"""Measuring a float detector's tensors on photos, and choosing the range that 8 bits cover."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import onnx

from onnxpost.model.interface import image_input
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import extract, upstream
from onnxpost.model.tensors import input_dependent
from onnxpost.model.view import GraphView
from onnxpost.rewrite.quantising.layers import SAME_SCALE, layers_of
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.schema import Schema

_SILU_FLOOR = -6.3  # below it, an 8-bit sigmoid is 0
_LOGITS = -10.0, 4.0  # scores from 0.00005 to 0.98
# Of the photos, whose values a range holds. The first is finer, but may clip rare objects.
_SHARES = 0.8, 1.0
_Ranges = dict[str, tuple[float, float]]  # by tensor


class Calibration(Schema):
    """All that quantising needs of the photos. The model stores it, so that `verify` needs none."""

    version: Literal[1] = 1
    ranges: _Ranges
    means: dict[str, tuple[float, ...]]  # of each channel that a convolution reads
    float_layers: tuple[str, ...] = ()  # by the outputs of their convolutions


def calibrations(
    ready: onnx.ModelProto, spliced: onnx.ModelProto, recipe: Recipe, photos: Iterable[Tensors]
) -> list[Calibration]:
    """For each of `_SHARES`, the ranges that hold all values of that share of the photos.

    `photos` are the feeds of `spliced`, which is the `ready` detector with the recipe built on it.
    """
    view = GraphView(ready.graph)
    nodes = [node for layer in layers_of(view).values() for node in layer]
    read = {node.input[0] for node in nodes if node.op_type == "Conv"}
    touched = {name for node in nodes for name in (*node.input, *node.output)}
    names = sorted(touched & input_dependent(ready.graph, through_shapes=True))
    session = Session(extract(spliced, [*map(recipe.spliced_name, names)]))
    extremes, means = dict[str, list[tuple[float, float]]](), dict[str, list[np.ndarray]]()
    for feeds in photos:
        for name, values in zip(names, session(feeds).values(), strict=True):
            if values.dtype == np.float32 and values.size:
                extremes.setdefault(name, []).append((values.min(), values.max()))
            if name in read:
                means.setdefault(name, []).append(values[0].reshape(values.shape[1], -1).mean(1))
    if (image := image_input(ready)) and image.name in extremes:  # a step for each grey level
        levels = (np.array([[0], [255]]) - recipe.options.mean) / recipe.options.std
        extremes[image.name] = [(levels.min(), levels.max())]
    rounded = {k: [float(f"{x:.2g}") for x in np.mean(each, 0)] for k, each in means.items()}
    inner = upstream(ready.graph, read)  # the last layers' extremes are the detections themselves
    found = []
    for share in _SHARES:
        ranges = {}
        for name, seen in extremes.items():
            low, high = np.quantile(np.multiply(seen, (-1, 1)), share if name in inner else 1, 0)
            ranges[name] = _useful(view, name, -float(f"{low:.5g}"), float(f"{high:.5g}"))
        found.append(Calibration.parse({"ranges": _shared(ranges, nodes), "means": rounded}))
    return found


def _useful(view: GraphView, name: str, low: float, high: float) -> tuple[float, float]:
    """The range without the values that the activation after it cannot tell apart."""
    readers = view.readers(name)
    kinds = [node.op_type for node in readers]
    if kinds == ["Sigmoid", "Mul"] and readers[0].output[0] in readers[1].input:
        return max(low, _SILU_FLOOR), high
    if kinds == ["Add", "Mul"] and (clip := view.source(readers[1].input[1])).op_type == "Clip":
        shift = view.scalar(readers[0].input, 1) if view.scalar(clip.input, 1) == 0 else None
        return max(low, -shift) if shift else low, high
    return (_LOGITS[0], max(high, _LOGITS[1])) if _only_sigmoid(view, name) else (low, high)


def _only_sigmoid(view: GraphView, name: str) -> bool:
    readers = [node for node in view.readers(name) if node.op_type != "Shape"]
    return bool(readers) and all(
        node.op_type == "Sigmoid"
        or (node.op_type in SAME_SCALE and all(_only_sigmoid(view, each) for each in node.output))
        for node in readers
    )


def _shared(ranges: _Ranges, nodes: list[onnx.NodeProto]) -> _Ranges:
    """With one range on both sides of each node that moves values, which then only copies bytes."""
    groups = {name: {name} for name in ranges}
    for node in (node for node in nodes if node.op_type in SAME_SCALE):
        data = node.input if node.op_type == "Concat" else node.input[:1]
        joined = set[str]().union(*(groups.get(name, ()) for name in (*data, *node.output)))
        groups |= dict.fromkeys(joined, joined)
    bounds = {name: [ranges[each] for each in group] for name, group in groups.items()}
    return {name: (min(x[0] for x in own), max(x[1] for x in own)) for name, own in bounds.items()}
