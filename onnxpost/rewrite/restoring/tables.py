"""Describing as a head the tensors that old post-processing read, by the values that they hold."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnxpost.model import values
from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.interface import image_input, metadata_pair
from onnxpost.model.operators import MOVING, RESHAPING
from onnxpost.model.structure import attributes_of, upstream
from onnxpost.model.tensors import Watcher
from onnxpost.reference.arrays import Array
from onnxpost.rewrite.restoring.selection import Selection, Unreadable
from onnxpost.rewrite.restoring.settings import Settings
from onnxpost.spec.head import Head
from onnxpost.spec.schema import given

_SAMPLE = 64  # rows that are compared, and blocks of rows whose places are


class PerAnchor(NamedTuple):
    """A tensor with a row for each anchor."""

    name: str
    axes: str  # "BNC" or "BCN"
    rows: Array  # [N, columns], as they are for noise
    dtype: np.dtype[Any]

    def declared(self, batch: int | str, fixed: bool) -> onnx.ValueInfoProto:
        lengths = {"B": batch, "N": len(self.rows) if fixed else None, "C": self.rows.shape[1]}
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, kind, [lengths[axis] for axis in self.axes])


class Tables:
    """The scores and the other reported tensors of each level, from one run of the detector.

    `parts` name those tensors. `labels` tells each anchor's class, should the scores not. `others`
    are outputs that do not depend on the NMS, among which there may be mask prototypes.
    """

    def __init__(
        self, old: Selection, parts: list[list[str]], labels: str | None, others: list[str]
    ) -> None:
        self._old, self._labels, self._image = old, None, image_input(old.model)
        self._batch = self._image.least_batch if self._image else 1
        self._fields: dict[str, Any] = {"name": "restored"}  # of the head
        self.one_score = old.source(parts[0][0], RESHAPING | {"Gather"}).op_type == "ReduceMax"
        whole = [[*map(self._unreduced, names)] for names in parts]
        # Parts that share their boxes are classes, and not levels.
        self.levels = [*{tuple(names[1:]): names for names in reversed(whole)}.values()][::-1]
        wanted = [name for level in self.levels for name in level]
        is_implied = old.source(labels or "", MOVING).op_type in ("Mod", "ConstantOfShape")
        if labels and not (self.one_score or is_implied):
            self._labels = self._unreduced(old.all_rows(labels, 0))
            wanted += [self._labels, *old.source(self._labels, RESHAPING).input[:1]]
        watched = {each for name in wanted for each in self._rearranged(name)}
        self._watcher = Watcher(old.model, sorted({*watched, *others}))
        self._values = self._watcher(made_up_feeds(old.model))
        self._prototypes = [name for name in others if self._values[name].ndim == 4]

    def describe(self, settings: Settings) -> tuple[Head, list[onnx.ValueInfoProto]]:
        """The head, and the outputs that it reads."""
        levels = [self._level(names) for names in self.levels]
        columns, described = self._geometry(*levels[0], settings), []
        for (scores, reported), (read, *_) in zip(levels, self.levels, strict=True):
            tables = {c: self._columns(reported[at], order) for c, (at, order) in columns.items()}
            described.append(tables | self._scored(scores, read, settings))
        tensors = [{"axes": t.axes, "columns": [c]} for c, t in described[0].items()]
        used = [table for level in described for table in level.values()]
        needed = upstream(self._old.graph, [table.name for table in used])
        varies = any(self._old.source(name).op_type in ("NonZero", "If") for name in needed)
        batch, fixed = (self._image.batch, self._image.fixed_size) if self._image else (1, False)
        outputs = [table.declared(batch, fixed and not varies) for table in used]
        if "coefficients" in columns:
            outputs += [v for v in self._old.original.graph.output if v.name == self._prototypes[0]]
        head, (at, order) = Head.parse(self._fields | {"tensors": tensors}), columns["box"]
        fit = self._fit(head, self.levels[0][1 + at], order[0], len(levels[0][0].rows))
        return head.replace(defaults=given({"fit": fit})), outputs

    def _fit(self, head: Head, boxes: str, x: int, anchors: int) -> str | None:
        """How images were fitted to the input, where the column `x` of the boxes shows that."""
        if not (image := self._image) or not image.extras:  # SSD is trained on stretched images
            return "stretch" if head.normalised and head.background != "none" else None
        # The graph maps its boxes to the image. Tell it of one that is twice as high.
        tall = np.ones((2 * image.size[0], image.size[1]), bool)
        feeds = {e.name: e.feed(tall, self._batch) for e in image.extras if e.role != "mask"}
        runs = self._values, self._watcher(made_up_feeds(self._old.model) | feeds)
        before, after = (self._rows(run[boxes], anchors)[1][:, x] for run in runs)
        for fit, gain in (("stretch", 1), ("corner", 2)):
            if np.isclose(after, gain * before, 0.01, 1e-3)[before > 0].mean() > 0.3:
                return fit
        return "letterbox"

    def _level(self, names: list[str]) -> tuple[PerAnchor, list[PerAnchor]]:
        first = max((self._values[name] for name in names[1:]), key=lambda v: v.shape[-1] == 4)
        sides = [length for length in first.shape[self._batch > 1 :] if length > 1]
        if not first.size or not sides:
            raise Unreadable("it has no boxes to choose from when it is shown noise")
        anchors = first.size // self._batch // (4 if sides[-1] == 4 else min(sides))
        return self._table(names[0], anchors), [self._table(name, anchors) for name in names[1:]]

    def _geometry(
        self, scores: PerAnchor, reported: list[PerAnchor], settings: Settings
    ) -> dict[str, tuple[int, list[int]]]:
        """For the box and what comes with it: which reported table holds it, in which columns."""
        held = {i: np.flatnonzero(_is_geometry(t, scores)).tolist() for i, t in enumerate(reported)}
        wide = sorted((i for i in held if len(held[i]) >= 4), key=lambda i: len(held[i]) != 4)
        if not wide:
            raise Unreadable("its outputs hold no boxes")
        box, held[wide[0]] = held[wide[0]][:4], held[wide[0]][4:]
        boxes = reported[wide[0]].rows[:, box]
        # Exports may report another format than their NMS takes, or tell it the wrong one.
        centred, fields = settings.centred, self._fields
        if self._image:  # otherwise the boxes are themselves noise
            fields["normalised"] = values.are_fractions(boxes)
            could_be_corners = values.may_be_corners(boxes) or boxes[:, 2:].min() < 0
            centred = not (values.are_corners(boxes) if centred else could_be_corners)
        settings.misread = settings.centred and not centred
        fields["box"], order = "cxcywh" if centred else "xyxy", _x_first(boxes[:, :2])
        columns = {"box": (wide[0], [box[at + axis] for at in (0, 2) for axis in order])}
        for index, rest in ((index, rest) for index, rest in held.items() if rest):
            rows = reported[index].rows[:, rest]
            if settings.rotated and len(rest) == 1:
                columns["angle"] = index, rest
            elif any(self._values[name].shape[1] == len(rest) for name in self._prototypes[:1]):
                columns["coefficients"], fields["coefficients"] = (index, rest), len(rest)
            elif shape := _keypoint_shape(self._old.model, rows, boxes):
                axes = [*_x_first(rows[:, :2]), 2][: shape[1]]
                points = np.reshape(rest, shape)[:, axes].ravel().tolist()
                columns["keypoints"], fields["keypoints"] = (index, points), shape
            elif settings.weighted:  # otherwise the reading of its outputs names them
                raise Unreadable(f"its outputs have {len(rest)} columns of unknown meaning")
        return columns

    def _scored(self, scores: PerAnchor, read: str, settings: Settings) -> dict[str, PerAnchor]:
        """The tables of a level's scores, which the NMS took from the tensor `read`."""
        if not values.are_probabilities(scores.rows):
            raise Unreadable("the scores that it compares are not between 0 and 1")
        old, fields, (anchors, classes) = self._old, self._fields, scores.rows.shape
        if self._labels and classes == 1:
            source, labels = old.source(self._labels, RESHAPING), self._table(self._labels, anchors)
            self.one_score, fields["num_classes"] = True, int(labels.rows.max()) + 1
            if source.op_type == "ArgMax":
                axis = attributes_of(source).get("axis", 0)
                fields["num_classes"] = self._values[source.input[0]].shape[axis]
            floats = old.add("Cast", labels.name, to=onnx.TensorProto.FLOAT)
            return {"score": scores, "label": labels._replace(name=floats, dtype=np.dtype("f4"))}
        background = settings.background
        # The NMS may have read only the foreground of a wider table.
        wider = [
            name
            for name in self._rearranged(read)
            if name in self._values and self._values[name].shape[-2:-1] == (anchors,)
            if old.source(name).op_type == "Softmax"
            or (settings.labels_from_one and self._values[name].shape[-1] == classes + 1)
        ]
        if wider:
            cuts = map(old.source, self._rearranged(read))
            skips = any(old.scalar(n.input, 1) for n in cuts if n.op_type in ("Gather", "Slice"))
            some, scores = scores.rows, self._table(wider[-1], anchors)
            if some.shape != scores.rows.shape:  # the background was left out
                first_is_used = not skips and np.array_equal(some[:, 0], scores.rows[:, 0])
                background = scores.rows.shape[1] - 1 if first_is_used else 0
        fields["num_classes"] = classes = scores.rows.shape[1]
        fields["background"] = {classes - 1: "last", 0: "first"}.get(background, "none")
        if 0 < background < classes - 1:  # a head's background is first or last, so silence this
            shown = (np.arange(classes) != background).astype(scores.dtype)
            name = old.add("Mul", scores.name, shown[:, None] if scores.axes == "BCN" else shown)
            scores = scores._replace(name=name)
        return {"classes": scores}

    def _table(self, name: str, anchors: int) -> PerAnchor:
        """The first tensor with these values, which spares the detector copies and transposes."""
        value, batch, dtypes = self._values[name], self._batch, self._watcher.dtypes
        axes, rows = self._rows(value, anchors)
        # onnxruntime rounds a float16 tensor or not, by who reads it, so keep to the old reader's.
        earlier = self._rearranged(name)
        for other in [name] if np.dtype("f2") in map(dtypes.get, earlier) else reversed(earlier):
            for order, same in (("BNC", rows), ("BCN", rows.T)):
                each = self._values[other]
                if each.ndim == 3 and np.array_equal(each[0], same, equal_nan=True):
                    return PerAnchor(other, order, rows, dtypes[other])
        # A length of 0 keeps a dynamic batch.
        lengths = {"B": 0 if value.ndim > 1 and len(value) == batch else batch, "N": -1}
        shape = np.array([lengths.get(axis, rows.shape[1]) for axis in axes])
        return PerAnchor(self._old.add("Reshape", name, shape), axes, rows, dtypes[name])

    def _rows(self, value: Array, anchors: int) -> tuple[str, Array]:
        """The order of a tensor's axes, and the first image's rows [N, columns]."""
        if value.size % (self._batch * anchors):
            raise Unreadable("its boxes and scores do not have the same number of rows")
        sides = [length for length in value.shape[self._batch > 1 :] if length > 1]
        if len(sides) == 2 and sides[0] != anchors == sides[1]:
            return "BCN", value.reshape(self._batch, -1, anchors)[0].T
        return "BNC", value.reshape(self._batch, anchors, -1)[0]

    def _columns(self, table: PerAnchor, order: list[int]) -> PerAnchor:
        if order == list(range(table.rows.shape[1])):
            return table
        name = self._old.add("Gather", table.name, np.array(order), axis=table.axes.index("C"))
        return table._replace(name=name, rows=table.rows[:, order])

    def _rearranged(self, name: str) -> list[str]:
        """A tensor, and those whose values it only rearranges, from the last to the first."""
        found = [name]
        for each in found:
            if (node := self._old.source(each)).op_type in MOVING:
                found += [part for part in self._old.data_inputs(node) if part not in found]
        return found

    def _unreduced(self, name: str) -> str:
        """The tensor from which `name` took one image, or each anchor's best score; else `name`."""
        node = self._old.source(name, RESHAPING)
        index = self._old.scalar(node.input, 1) if node.op_type == "Gather" else None
        one_image = index is not None and not attributes_of(node).get("axis")
        return self._unreduced(node.input[0]) if one_image or node.op_type == "ReduceMax" else name


def _is_geometry(table: PerAnchor, scores: PerAnchor) -> Array:
    """For each column, whether it holds anything but scores or whole numbers, such as labels."""
    rows = np.nan_to_num(table.rows)
    is_score = np.isin(rows[:_SAMPLE], scores.rows[:_SAMPLE]).all(0) & (rows < 1).all(0)
    return ~is_score & ((rows != rows.round()).any(0) | (rows.shape[1] == 4))


def _x_first(points: Array) -> list[int]:
    """The order of the columns [N, 2] that puts x first. Anchors go through a map row by row."""
    if len(points) < _SAMPLE * 4:
        return [0, 1]
    blocks = np.array_split(np.nan_to_num(points), min(_SAMPLE, len(points) // _SAMPLE))
    # From one block of rows to the next, y changes about as much as it does at all, and x hardly.
    between = np.std([np.median(block, 0) for block in blocks], 0)
    first, second = between / (np.concatenate(blocks).std(0) + 1e-9)
    return [1, 0] if first > max(0.6, 2 * second) else [0, 1]


def _keypoint_shape(model: onnx.ModelProto, rows: Array, boxes: Array) -> tuple[int, int] | None:
    """How many keypoints further columns hold, and with how many values each; None if none."""
    if (stated := metadata_pair(model, "kpt_shape")) and np.prod(stated) == rows.shape[1]:
        return stated
    for each in (3, 2):
        if rows.shape[1] % each == 0:
            points = rows.reshape(len(rows), -1, each)
            # From anchor to anchor, a keypoint moves with its box.
            moves = values.follow(points[:, -1, :2], boxes[:, :2])
            if moves and values.are_probabilities(points[..., 2:]):
                return points.shape[1], each
    return None
