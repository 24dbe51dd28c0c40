"""What the outputs of old post-processing hold, found by running it beside the bare detector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.interface import dtype_of, image_input
from onnxpost.model.runtime import Tensors
from onnxpost.model.structure import all_graphs, copy_of, declared_shape, stored_tensors
from onnxpost.model.tensors import Watcher, input_dependent
from onnxpost.model.view import GraphView
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode import decode_scores, read_columns
from onnxpost.reference.frames.preprocess import prepare
from onnxpost.reference.suppression import Pairs
from onnxpost.rewrite.restoring.selection import Unreadable, is_nms
from onnxpost.rewrite.restoring.settings import Settings
from onnxpost.scenes import generate_scene
from onnxpost.spec.head import Column, Head
from onnxpost.spec.layouts import Content, OldOutput
from onnxpost.spec.options import MOST_DETECTIONS, Options
from onnxpost.utils.images import Pixels

PRECISION = 1e-4  # between two runs of one network, which onnxruntime may have folded differently
COMPETING_ANCHORS = 300
_LIMITS = {"Min": "onnxpost/ceiling", "Max": "onnxpost/floor"}  # inputs, for score thresholds
_SAMPLED_ROWS, _SAMPLED_PAIRS = 48, 4000


class Sighting(NamedTuple):
    """What the old model and the bare detector make of one picture."""

    outputs: Tensors  # the old model's
    tensors: list[Array]  # the bare detector's
    size: tuple[int, int]
    options: Options  # the old ones, with the score threshold of this run
    candidates: Pairs  # best first, with those that fail that threshold by a rounding
    columns: Mapping[Any, Array]  # the head's, in the first image

    def values(self, content: Content) -> Array:
        """For each candidate, what an output's column would hold."""
        (name, index), pairs = content, self.candidates
        own = {"score": pairs.scores, "label": pairs.labels + index, "anchor": pairs.anchors}
        own["image"] = own["constant"] = np.full_like(pairs.anchors, index)
        return own[name] if name in own else self.columns[name][pairs.anchors, index]

    def rows(self, name: str, axis: int) -> Array:
        """The first image's rows [n, columns] of an output that has them on this axis."""
        rows, batch = np.moveaxis(self.outputs[name], axis, 0), len(self.tensors[0])
        rows = rows[:, 0] if axis else rows[: len(rows) // batch]  # the images are all alike
        return rows.reshape(len(rows), math.prod(rows.shape[1:])).astype(float)

    def picks(self, interface: Sequence[OldOutput]) -> Pairs:
        """The candidates that the old outputs hold. Every column of a row must fit one of them."""
        tables = [each for each in interface if each.row_axis is not None]
        table = np.hstack([self.rows(each.name, each.row_axis or 0) for each in tables])
        contents = [content for each in tables for content in each.columns]
        if ("score", 0) in contents:
            table = table[table[:, contents.index(("score", 0))] > 0]
        elif padding := [fill for each in tables for fill in each.padding or ()]:
            table = table[(table != padding).any(1)]
        expected = np.column_stack([*map(self.values, contents)])
        key, picks = int(np.argmax([len(np.unique(each)) for each in table.T])), list[int]()
        for row in table:
            alike = np.setdiff1d(np.flatnonzero(_errors(expected[:, key], row[key]) <= 1), picks)
            errors = _errors(expected[alike], row).max(1)
            if not (errors <= 1).any():
                raise Unreadable(f"its row {row[:7].round(4).tolist()} is no candidate of ours")
            picks.append(alike[errors.argmin()])
        return self.candidates.at(np.array(picks, int))


class Swap:
    """A detector whose NMS was removed, which runs beside the `original` to be compared with it.

    `watched` are the original's tensors that hold its picks, and `outputs` those of the head.
    """

    def __init__(
        self,
        original: onnx.ModelProto,
        watched: Sequence[str],
        model: onnx.ModelProto,
        outputs: tuple[str, ...],
        head: Head,
        settings: Settings,
    ) -> None:
        self.model, self.outputs, self.head, self.settings = model, outputs, head, settings
        old = _comparable(original, settings)
        self._feeds, self._image = made_up_feeds(old), image_input(old)
        self._detector = Watcher(_comparable(model, settings), outputs)
        self.telling = input_dependent(old.graph, through_shapes=False)
        self._open_thresholds(old.graph)
        self._old = Watcher(old, [], watched)
        self._on_scene = self._detect(generate_scene(0, 320).image)
        self.results = _read_results(self, original)  # what the watched tensors hold
        self.interface: tuple[OldOutput, ...] = ()  # all of the original's outputs
        self.unrelated: list[str] = []  # those that have nothing to do with its detections

    @property
    def options(self) -> Options:
        return Options.choose(self.settings.options, {"max_det": MOST_DETECTIONS})

    def run(self, picture: Pixels | None = None, anchors: int | None = None) -> Sighting:
        """On a picture, or else a generated scene. The score threshold lets `anchors` pass."""
        feeds, tensors = self._on_scene if picture is None else self._detect(picture)
        options, size = self.options, self._image.size if self._image else (1, 1)
        columns = {name: each[0] for name, each in read_columns(self.head, tensors).items()}
        scores, limits = np.nan_to_num(decode_scores(self.head, columns)), [1.0, -np.inf]
        if anchors and self.settings.score_readers:
            least = np.unique(scores.max(1))[-anchors:][0] * (1 - 10 * PRECISION)
            options, limits = options.replace(score=float(least)), [least, least]
        rows, labels = np.nonzero(scores > options.score * (1 - 2 * PRECISION))
        found = Pairs(rows, labels, scores[rows, labels])
        candidates = found.at(np.argsort(-found.scores, kind="stable"))
        fed = {name: np.array(n, "f") for name, n in zip(_LIMITS.values(), limits, strict=True)}
        return Sighting(self._old(feeds | fed), tensors, size, options, candidates, columns)

    def _detect(self, picture: Pixels) -> tuple[Tensors, list[Array]]:
        feeds = dict(self._feeds)
        if image := self._image:
            feeds |= image.feed(prepare(picture, image.size, self.options))
        return feeds, [*self._detector(feeds).values()]

    def _open_thresholds(self, graph: onnx.GraphProto) -> None:
        """Add inputs that limit the old score thresholds, and fix those that were fed."""
        readers, options = dict(self.settings.score_readers), self.options
        usual = [np.array([options.max_det]), *np.array([[options.iou], [options.score]], "f")]
        for name in _LIMITS.values():
            graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []))
        for depth, body in enumerate(all_graphs(graph)):
            view = GraphView(body, f"onnxpost/{depth}")
            for node in [n for n in body.node if n.output[0] in readers or is_nms(n)]:
                with view.before(node):
                    for at, name in enumerate(node.input[2:], 2):
                        if name in self._feeds:
                            node.input[at] = view.constant(usual[at - 2])
                    for op_type, limit in _LIMITS.items() if node.output[0] in readers else ():
                        at = readers[node.output[0]]
                        node.input[at] = view.add(op_type, node.input[at], limit)


def _read_results(swap: Swap, original: onnx.ModelProto) -> list[OldOutput]:
    """What each of the old model's results holds. Raises Unreadable for one that we cannot give."""
    many, few = swap.run(anchors=COMPETING_ANCHORS), swap.run(anchors=1)
    batch, axes = len(many.tensors[0]), _row_axes(many, few)
    tables = {name: many.rows(name, axis) for name, axis in axes.items()}
    one_class = swap.head.foreground.stop - swap.head.foreground.start == 1
    contents = iter(_contents(swap.head, many, np.hstack([*tables.values()]), one_class))
    columns = {name: [next(contents) for _ in table.T] for name, table in tables.items()}
    for name, table in tables.items():
        for at, column in enumerate(table.T):
            # It is a number that no pixel affects, or that stands for the only class.
            is_free = name not in swap.telling or (one_class and not columns[name][at])
            if is_free and len(column) > 1 and (column == column[0].round()).all():
                columns[name][at] = "constant", int(column[0])
    declared = {value.name: value for value in original.graph.output}
    interface = []
    for name, values in many.outputs.items():
        own = columns.get(name, [("count", 0) if values.size == batch else None])
        if None in own:
            raise Unreadable(f"its output {name!r} holds values that onnxpost cannot give")
        shape, padding = [1, *values.shape[1:]][: values.ndim], None
        value = declared.get(name, onnx.ValueInfoProto())
        if (axis := axes.get(name)) is not None:
            shape[axis], rows = -1, few.rows(name, axis)
            is_padded = len(rows) > len(few.candidates.scores)
            stated = declared_shape(value)[axis : axis + 1] == values.shape[axis : axis + 1]
            if len(rows) == len(tables[name]) and (is_padded or stated):
                padding = np.where(is_padded & (rows[-1] % 1 == 0), rows[-1], 0).tolist()
        dtype = dtype_of(value) if value.type.tensor_type.elem_type else values.dtype
        fields = {"dtype": dtype.name, "shape": shape, "columns": own, "padding": padding}
        interface.append(OldOutput.parse({"name": name, **fields}))
    count = len(many.picks(interface).scores)
    for each in interface:
        if each.row_axis is None and many.outputs[each.name].flat[0] != count:
            raise Unreadable(f"its output {each.name!r} does not count its detections")
    return interface


def _row_axes(many: Sighting, few: Sighting) -> dict[str, int]:
    """The axis along which each output has a row for each detection, if it has one."""
    batch, axes = len(many.tensors[0]), {}
    largest = max(many.outputs, key=lambda name: many.outputs[name].size)
    for name in sorted(many.outputs, key=lambda name: name != largest):
        shape, other = many.outputs[name].shape, few.outputs[name].shape
        lengths = [shape[0] // batch, *(shape[1:] if shape[0] == batch else ())] if shape else []
        if name == largest:
            changing = [n for n, a, b in zip(lengths, shape, other, strict=False) if a != b]
            capped = [n for n in lengths if n == many.options.max_det]
            rows = (changing or capped or [n for n in lengths if n > 1] or [1])[0]
        if rows in lengths:
            axes[name] = lengths.index(rows)
    return axes


def _contents(head: Head, seen: Sighting, table: Array, one_class: bool) -> list[Content | None]:
    """For each column of the old rows, the value of their candidates that it holds, if any."""
    table = np.unique(table, axis=0)
    table = table[:: len(table) // _SAMPLED_ROWS + 1]
    spans: list[Column] = ["box", "keypoints", "coefficients", "angle"]
    known: list[Content] = [("score", 0), ("anchor", 0)]
    known += [(name, at) for name in filter(head.has, spans) for at in range(head.width(name))]
    known += [("label", 0), ("label", 1), ("label", -1), ("image", 0)]
    boxes, anchors = seen.columns["box"], seen.candidates.anchors
    coarse = [each.clip(-6e4, 6e4).astype(np.float16) for each in (boxes, table)]
    held = np.min(np.isin(coarse[0], coarse[1]), 1)
    likely = np.flatnonzero(held[anchors] | np.isin(anchors, table))[:_SAMPLED_PAIRS]
    values = np.column_stack([seen.values(content)[likely] for content in known])
    if not (table.size and values.size):
        raise Unreadable("on a generated picture, its outputs hold none of the boxes that it reads")
    # A row stands for the candidate whose score, anchor and box it holds most of. Zeros tell
    # nothing, and nor do anchors that could be labels.
    telling = np.where(values[:, :6] != 0, values[:, :6], np.nan)
    telling[telling[:, 1] <= head.width("classes"), 1] = np.nan
    hits = np.array([(_errors(telling[..., None], row) <= 1).any(2).sum(1) for row in table])
    labelled = np.array([np.isin(values[:, -4], row) for row in table]) * (1 + (values[:, -4] > 0))
    pairs, best = (3 * hits + labelled).argmax(1), hits.max(1)
    sure = best >= max(np.sort(best)[-3:][0], best.max() - 1, 1)  # a hit or two may be chance
    shares = (_errors(values[pairs[sure], None], table[sure, :, None]) <= 1).mean(0)
    found = [known[each.argmax()] if each.max() > 0.5 else None for each in shares]
    # A column of zeros may be the image's or, if the picture shows only class 0, the label's.
    labels = sum(each is not None and each[0] == "label" for each in found)
    if shares[0, -1] == 1 and (labels > 1 or one_class):
        found[0] = "image", 0
    return found


def _errors(expected: Array, found: Any) -> Array:
    """1 is as much as rounding explains. Whole numbers, such as indices, must be equal."""
    whole = (expected % 1 == 0) & (found % 1 == 0)
    return abs(expected - found) / np.where(whole, 0.5, PRECISION * (abs(expected) + 0.01))


def _comparable(model: onnx.ModelProto, settings: Settings) -> onnx.ModelProto:
    """A copy that does not clip the boxes that it has kept, and computes in float32.

    In float16, an old graph's class offsets would round its boxes away.
    """
    model, half = copy_of(model), onnx.TensorProto.FLOAT16
    for tensor in (tensor for tensor in stored_tensors(model) if tensor.data_type == half):
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for graph in all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == half:
                value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        for target in (each for node in graph.node for each in node.attribute if each.name == "to"):
            target.i = onnx.TensorProto.FLOAT if target.i == half else target.i
        view = GraphView(graph)
        for node in (node for node in graph.node if node.output[0] in settings.clips):
            view.become(node, "Identity", node.input[settings.clips[node.output[0]]])
    return model
