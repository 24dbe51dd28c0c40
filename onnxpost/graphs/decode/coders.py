"""From the columns that a head gives, and its priors, to corner boxes, scores and keypoints."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self, cast

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value, quotient, remainder
from onnxpost.graphs.geometry import convert_boxes, with_angles
from onnxpost.spec.conventions import BoxFormat
from onnxpost.spec.head import FACTORS, Column, Head
from onnxpost.spec.priors import Priors

# The height and width of the detector's input; None where the head does not need them.
InputSize = tuple[Size, Size] | None


class PriorBoxes(NamedTuple):
    """Each is [n, 2]: x then y, in pixels."""

    centres: Value
    sizes: Value
    steps: Value  # from one cell to the next


def level_sizes(priors: Priors, size: tuple[Size, Size]) -> list[Size]:
    """The number of anchors on each level, for an input of (height, width)."""
    counts = list[Size]()
    for stride, shapes in priors.levels:
        rows, columns = (priors.side(length, stride, quotient) for length in size)
        counts.append(rows * columns * len(shapes))
    return counts


@scoped("prior_boxes")
def prior_boxes(head: Head, anchors: Value, size: tuple[Size, Size]) -> PriorBoxes:
    """The priors of `anchors` [n], for an input of (height, width)."""
    assert head.priors is not None
    if any(isinstance(side, Value) for side in size):
        return _compute(head, head.priors, anchors, size)
    # Runtimes fold these into tables as they load the model, and the file stays small.
    every = ops.arange(anchors.graph, sum(level_sizes(head.priors, size)))
    return PriorBoxes(*(table[anchors] for table in _compute(head, head.priors, every, size)))


def _compute(head: Head, priors: Priors, anchors: Value, size: tuple[Size, Size]) -> PriorBoxes:
    graph, image = anchors.graph, anchors.graph.pack(size[::-1])
    strides = np.array([[stride] for stride, _ in priors.levels])
    per_cell = [len(shapes) for _, shapes in priors.levels]

    sides = priors.side(image, strides, quotient)  # [levels, 2]
    columns, cells = sides[:, 0], ops.reduce_prod(sides, 1)
    earlier = np.tri(len(per_cell), k=-1, dtype=np.int64)
    starts = ops.reduce_sum(cells * (earlier * per_cell), 1)
    level = ops.reduce_sum((anchors[:, None] > starts - 1).astype(np.int64), 1) - 1
    cell, shape = anchors - starts[level], level

    if max(per_cell) > 1:
        period = (cells if head.prior_by_prior else anchors.like(per_cell))[level]
        outer, inner = quotient(cell, period), remainder(cell, period)
        cell, prior = (inner, outer) if head.prior_by_prior else (outer, inner)
        shape = anchors.like([*accumulate(per_cell, initial=0)])[level] + prior
    place = ops.stack([remainder(cell, columns[level]), quotient(cell, columns[level])], 1)

    extent = image.astype(np.float32)
    steps = {
        "stride": graph.constant(strides.repeat(2, 1)),
        "spread": extent / sides.astype(np.float32),
        "spread-floor": quotient(image, sides).astype(np.float32),
    }[priors.step][level]
    offset = graph.constant(np.concatenate(priors.offsets))[shape] if priors.offsets else None
    centres = (place.astype(np.float32) + (priors.offset if offset is None else offset)) * steps
    sizes = graph.constant(np.concatenate([shapes for _, shapes in priors.levels]))
    if priors.relative:
        sizes = sizes * (head.export_size[::-1] if head.export_size else extent)
    if priors.clamp:
        centres, sizes = ops.minimum(centres, extent), ops.minimum(sizes, extent)
    return PriorBoxes(centres, sizes[shape], steps)


@dataclass(frozen=True)
class Rows:
    """Some anchors of a head, and what they decode to."""

    head: Head
    input_size: InputSize
    anchors: Value  # [n], counted over all levels
    columns: dict[Column, Value]  # [n, width]

    @property
    def size(self) -> tuple[Size, Size]:
        assert self.input_size is not None, "this head needs the size of the detector's input"
        return self.input_size

    def __getitem__(self, positions: Value) -> Self:
        columns = {name: values[positions] for name, values in self.columns.items()}
        return replace(self, anchors=self.anchors[positions], columns=columns)

    def decode(self) -> tuple[Value, Value]:
        """Corner boxes [n, 4], or [n, 5] with their angles, and class scores [n, C]."""
        with self.anchors.graph.scope("decode"):
            boxes, scores = self._boxes(), class_scores(self.head, self.columns)
        return with_angles(boxes, self.extras()), scores

    def extras(self) -> dict[str, Value]:
        """Of keypoints [n, P, 2 or 3], angles [n] and mask coefficients [n, C], the head's."""
        head, extras = self.head, {}
        if head.keypoints:
            extras["keypoints"] = self._keypoints(*head.keypoints)
        if head.has("angle"):
            extras["angles"] = self.columns["angle"].squeeze(1)
        if head.query_masks:
            own = abs(self.anchors.astype(np.float32)[:, None] - np.arange(head.coefficients)) < 0.5
            extras["coefficients"] = own.astype(np.float32)
        elif head.has("coefficients"):
            extras["coefficients"] = self.columns["coefficients"]
        return extras

    def _boxes(self) -> Value:
        head = self.head
        if head.box == "keypoints" and head.keypoints:
            points = self._keypoints(*head.keypoints)[:, :, :2]
            corners = ops.concat([ops.reduce_min(points, 1), ops.reduce_max(points, 1)], 1)
            zero_or_nan = ops.reduce_sum(points.reshape(-1, 2 * head.keypoints[0]) * 0, 1)
            corners = corners + zero_or_nan[:, None]
        elif head.coded:
            corners = ops.concat(self._corners(prior_boxes(head, self.anchors, self.size)), 1)
        else:
            corners = convert_boxes(self._codes(), cast(BoxFormat, head.box), "xyxy")
            if head.normalised:
                corners = corners * self._extent(head.export_size or self.size, 2)
        if head.clip:
            # Min and Max may swallow a NaN, and do make infinity finite; such a box is dropped.
            return ops.minimum(ops.relu(corners), self._extent(self.size, 2)) + corners * 0
        return corners

    def _codes(self) -> Value:
        """The four numbers of each box, x before y."""
        halves: tuple[Column, ...] = ("box",) if "box" in self.columns else ("position", "size")
        codes = ops.concat([self.columns[name] for name in halves], 1)
        if (bins := self.head.width("box") // 4) > 1:  # logits of the distances 0, 1, ... bins - 1
            codes = (ops.softmax(codes.reshape(-1, bins)) @ np.arange(bins)[:, None]).reshape(-1, 4)
        return codes[:, [1, 0, 3, 2]] if self.head.y_first else codes

    def _corners(self, priors: PriorBoxes) -> tuple[Value, Value]:
        head, codes = self.head, self._codes()
        if head.box == "distances":
            before, after = ops.split(codes, [2, 2])
            return priors.centres - before * priors.sizes, priors.centres + after * priors.sizes
        coding = head.box_coding
        sigmoid = (lambda t: t) if head.box_sigmoid_applied else ops.sigmoid
        shift, growth = ops.split(codes if {*head.weights} == {1} else codes / head.weights, [2, 2])
        if head.max_growth:
            growth = ops.minimum(growth, math.log(head.max_growth)) + growth * 0
        functions: dict[str, Callable[[Value], Value]] = {
            "linear": lambda t: t,
            "tanh": lambda t: t.graph.op("Tanh", t, shape=t.shape),
            "exp": ops.exp,
            "sigmoid": sigmoid,
            "wide-sigmoid": lambda t: sigmoid(t) * 2 - 1,
            "squared-sigmoid": lambda t: sigmoid(t) * sigmoid(t) * 4,
        }
        shift, half = functions[coding.centre](shift), functions[coding.size](growth) * 0.5
        if coding.centre == "sigmoid":
            shift = shift - 0.5
        centre = priors.centres + shift * (priors.sizes if coding.unit == "prior" else priors.steps)
        return centre - half * priors.sizes, centre + half * priors.sizes

    def _keypoints(self, count: int, width: int) -> Value:
        head, points = self.head, self.columns["keypoints"].reshape(-1, count, width)
        points = points[..., [1, 0, 2][:width]] if head.y_first else points
        if not (head.coded or head.normalised):
            return points
        places, *confidence = ops.split(points, [2, 1][: width - 1])
        if head.normalised:
            places = places * self._extent(head.export_size or self.size)
            return ops.concat([places, *confidence], 2)
        assert head.priors is not None
        priors = prior_boxes(head, self.anchors, self.size)
        start, end = self._corners(priors) if head.box != "keypoints" else priors[:2]
        cell = priors.centres - priors.steps * head.priors.offset
        origin = {"centre": priors.centres, "cell": cell, "box": start}[head.keypoint_origin]
        unit = {"prior": priors.sizes, "step": priors.steps, "box": end - start}[head.keypoint_unit]
        offsets = (places * head.keypoint_gain + head.keypoint_shift) * unit[:, None]
        return ops.concat([origin[:, None] + offsets, *map(ops.sigmoid, confidence)], 2)

    def _extent(self, size: tuple[Size, Size], repeats: int = 1) -> Value:
        """Width and height, from a (height, width)."""
        return self.anchors.graph.pack(size[::-1] * repeats).astype(np.float32)


def _activated(head: Head, column: Column, values: Value) -> Value:
    if column == "iou":
        return ops.clip(values, 0, 1) + values * 0  # Clip may make NaN finite, as it does infinity
    if head.activation == "none":
        return values
    # onnxruntime's Sigmoid is off by 1e-7, which a root would make visible.
    rooted = head.square_root or head.powers != (1, 1)
    return 1 / (1 + ops.exp(-values)) if rooted else ops.sigmoid(values)


def class_scores(head: Head, columns: Mapping[Column, Value]) -> Value:
    """[n, C]; a background scores 0."""
    classes = np.arange(head.width("classes"))
    if head.has("label"):
        # Equal has no float kernel in old runtimes.
        own = abs(columns["label"] - classes) < 0.5
        result = _activated(head, "score", columns["score"]) * own.astype(np.float32)
    elif head.activation == "softmax":
        result = ops.softmax(columns["classes"])
    else:
        result = _activated(head, "classes", columns["classes"])
    factors = [_activated(head, name, columns[name]) for name in FACTORS if name in columns]
    if head.powers != (1, 1):
        factors, result = [f ** head.powers[0] for f in factors], result ** head.powers[1]
    for factor in factors:
        result = result * factor
    if head.background != "none":
        result = result * np.isin(classes, classes[head.foreground])
    return ops.sqrt(result) if head.square_root else result
