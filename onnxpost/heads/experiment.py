"""Running a detector on test pictures, and reading its outputs in many ways at little cost."""

from collections.abc import Hashable
from functools import cache, lru_cache, partial

import numpy as np

from onnxpost.heads.facts import ImageSize
from onnxpost.heads.families import HEADS
from onnxpost.heads.measurement import NOTHING, Measurement, TopRows, measure
from onnxpost.heads.pictures import Picture, Pictures
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.readings import Reading
from onnxpost.heads.reproduction import Candidates
from onnxpost.heads.tuning import CONFIDENT, FEW, FINALISTS, MOST_PHOTOS, MOST_QUERIES, NEIGHBOURS
from onnxpost.model.interface import USUAL_SIZE
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import RunFailure, Tensors
from onnxpost.reference import decode
from onnxpost.reference.arrays import Array
from onnxpost.reference.frames.preprocess import Placement, prepare
from onnxpost.spec.head import Column, Head
from onnxpost.spec.options import Options
from onnxpost.spec.priors import Priors

Columns = dict[Column, Array]
# The best rows without boxes, their anchors and columns, and each picture's placement.
_Scored = tuple[TopRows, Array, Columns, tuple[Placement, ...]]


class DetectorRun:
    """A detector's outputs on one input."""

    def __init__(self, tensors: Tensors, placement: Placement) -> None:
        self._tensors, self.placement = tensors, placement
        self._tables: dict[Hashable, Array] = {}

    @np.errstate(all="ignore")
    def best_rows(self, reading: Reading, count: int) -> tuple[Array, Columns]:
        """The anchors that score best, and their columns. One column rules out most anchors."""
        head, column = reading.head, reading.head.deciding_column
        values = self.columns(reading, slice(None))[column]
        bound = (values[:, head.foreground] if column == "classes" else values).max(1)
        if column == "classes" and head.activation == "softmax" and head.background != "none":
            bound = bound - values[:, 0 if head.background == "first" else -1]
        anchors = _largest(bound, 2 * count)
        scores = class_scores(head, self.columns(reading, anchors)).max(1)
        anchors = anchors[_largest(scores, count)]
        return anchors, self.columns(reading, anchors)

    def columns(self, reading: Reading, anchors: Array | slice) -> Columns:
        """Of some anchors of the first image, which are counted through all levels."""
        head, columns = reading.head, Columns()
        for index, tensor in enumerate(head.tensors):
            outputs = tuple(level[index][1] for level in head.by_level(reading.outputs))
            key = outputs, tensor.axes, head.row_width(tensor), head.shared_classes and tensor
            if key not in self._tables:
                arrays = (self._tensors[output.name] for output in outputs)
                levels = [decode.head_table(head, tensor, array)[0] for array in arrays]
                self._tables[key] = levels[0] if len(levels) == 1 else np.concatenate(levels)
            rows = self._tables[key][anchors]
            columns |= {name: rows[:, span] for name, span in head.spans(tensor).items()}
        return columns


class Experiment:
    """Shows pictures to a detector. Readings that agree on the scores share most of the work."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self._image = probe, probe.image
        self.size = self._image.size if self._image else USUAL_SIZE
        whole = Placement.of(self.size, self.size, "stretch")
        self.noise = DetectorRun(probe.samples[0].tensors, whole)
        self._first_with: dict[Hashable, Reading] = {}
        self._runs = lru_cache(2 * MOST_PHOTOS)(self._run)  # each photo is shown twice
        self._rows = lru_cache(512)(self._best_rows)
        self._scored = lru_cache(MOST_PHOTOS)(self._score)
        self.measure = cache(self._measure)

    def run(self, picture: Picture, preparation: Preparation) -> DetectorRun:
        return self._runs(picture, self._effective(picture, preparation))

    @np.errstate(all="ignore")
    def candidates(self, reading: Reading, how: Preparation, picture: Picture) -> Candidates:
        head, run = reading.head, self.run(picture, how)
        (anchors, columns), size = run.best_rows(reading, MOST_QUERIES), run.placement.canvas
        priors = priors_of(head, size, anchors)[:3] if head.coded else None
        boxes = decode.decode_boxes(head, columns, priors, size)
        return boxes, decode.decode_scores(head, columns), run.placement

    def _effective(self, picture: Picture, how: Preparation) -> Preparation:
        """Without what changes nothing for this picture, so that it is run only once."""
        frame, size = picture.pixels.shape[:2], how.size if picture.known else self.size
        if how.fit in ("tight", "native") and not how.stride:
            stride = self.probe.stride if how.fit == "tight" else self.probe.least_stride
            how = how._replace(stride=stride)
        place = partial(Placement.of, frame, size or self.size, how.fit, how.stride)
        how = how._replace(rounding="nearest") if place(how.rounding) == place() else how
        how = how._replace(interpolation="bilinear") if place(how.rounding).size == frame else how
        how = how._replace(fit="stretch") if frame == size else how
        return how._replace(fill=0, stride=None, size=size) if how.fit == "stretch" else how

    def _run(self, picture: Picture, how: Preparation) -> DetectorRun:
        options, size = Options.parse(how._asdict()), how.size or self.size
        placed = Placement.of(picture.pixels.shape[:2], size, how.fit, how.stride, how.rounding)
        feeds = self.probe.feeds(prepare(picture.pixels, size, options), placed.region)
        if self._image and self._image.ignores_padding:
            placed = Placement.of(placed.frame, placed.canvas, "stretch")
        return DetectorRun(self.probe(feeds), placed)

    def _measure(self, reading: Reading, how: Preparation, pictures: Pictures) -> Measurement:
        try:
            return measure(self.top_rows(reading, how, pictures), pictures) if pictures else NOTHING
        except RunFailure:
            if how.size == self.size and how.fit not in ("tight", "native"):
                raise
            return NOTHING  # it does not run at that size

    @np.errstate(all="ignore")
    def top_rows(self, reading: Reading, how: Preparation, pictures: Pictures) -> TopRows:
        """The best anchors of all pictures, decoded to their pixels and not suppressed."""
        head, alike = reading.head, self._first_with.setdefault(reading.score_key, reading)
        found, anchors, columns, placements = self._scored(alike, how, pictures)
        boxes, numbers = np.zeros((len(anchors), 4), np.float32), np.zeros(len(anchors), int)
        points = None
        for size in {each.canvas for each in placements}:
            own = np.array([each.canvas == size for each in placements])[found.pictures]
            rows = columns if own.all() else {name: each[own] for name, each in columns.items()}
            priors = priors_of(head, size, anchors[own]) if head.coded else np.zeros((4, 1, 2))
            boxes[own] = decode.decode_boxes(head, rows, priors[:3], size)
            numbers[own] = priors[3, :, 0]
            if head.keypoints and head.coded and not pictures[0].known:
                points = decode.decode_keypoints(head, rows, priors[:3], size)
        if pictures[0].known:
            corners = np.array([each.corner[::-1] * 2 for each in placements])
            gains = np.array([np.tile(np.divide(p.frame, p.size)[::-1], 2) for p in placements])
            boxes = (boxes - corners[found.pictures]) * gains[found.pictures]
        boxes = np.nan_to_num(boxes).clip(-1e6, 1e6)
        return found._replace(boxes=boxes, keypoints=points, priors=numbers)

    def _score(self, reading: Reading, how: Preparation, pictures: Pictures) -> _Scored:
        own = [self._rows(reading, each, self._effective(each, how)) for each in pictures]
        anchors, tables, placements = zip(*own, strict=True)
        places = np.repeat(np.arange(len(pictures)), [*map(len, anchors)])
        columns = {name: np.concatenate([each[name] for each in tables]) for name in tables[0]}
        scores = np.nan_to_num(class_scores(reading.head, columns)).clip(0, 1)
        best_few = -np.sort(-scores, 1)[:, :FEW]  # owners may report several classes of an anchor
        least = 0 if pictures[0].known else CONFIDENT * scores.max(initial=0)
        kept = _largest(best_few[:, 0], (best_few[:, 0] > least).sum())
        rows = TopRows(places[kept], best_few[kept, 0], best_few[kept], np.zeros((0, 4)))
        columns = {name: values[kept] for name, values in columns.items()}
        return rows, np.concatenate(anchors)[kept], columns, placements

    def _best_rows(
        self, reading: Reading, picture: Picture, how: Preparation
    ) -> tuple[Array, Columns, Placement]:
        objects = min(2 * len(picture.objects), FINALISTS) if picture.known else len(picture.views)
        run = self._runs(picture, how)
        return *run.best_rows(reading, NEIGHBOURS * (objects + 2)), run.placement


def class_scores(head: Head, columns: Columns) -> Array:
    """[n, C], or [n, 1] for rows that hold a label."""
    if head.has("label"):
        head, columns = head.model_copy(update={"num_classes": 1}), columns | {"label": np.zeros(1)}
    return decode.decode_scores(head, columns)


def _largest(values: Array, count: int) -> Array:
    return np.argsort(-np.nan_to_num(values, nan=-np.inf), kind="stable")[:count]


def priors_of(head: Head, size: ImageSize, anchors: Array, other_order: bool = False) -> Array:
    """[4, n, 2]: the centres, sizes and steps of some anchors, and the numbers of their sizes."""
    order = "prior" if head.prior_by_prior != other_order else "cell"
    table = _all_priors(head.priors, order, head.input_size or size, head.export_size)
    return table.take(anchors, 1, mode="clip")  # at a size that does not suit it, a grid may differ


@lru_cache(FINALISTS)
def _all_priors(priors: Priors, order: str, size: ImageSize, exported: ImageSize | None) -> Array:
    keys = {"priors": priors.model_copy(update={"order": order}), "export_size": exported}
    levels = decode.prior_levels(HEADS["boxes"].model_copy(update=keys), size)
    numbers, first = [], 0
    for (_, shapes), level in zip(priors.levels, levels, strict=True):
        own, cells = first + np.arange(len(shapes)), len(level) // len(shapes)
        numbers.append(own.repeat(cells) if order == "prior" else np.tile(own, cells))
        first += len(shapes)
    numbered = np.concatenate(numbers, dtype=np.float32)[None, :, None].repeat(2, 2)
    return np.concatenate([np.concatenate(levels).swapaxes(0, 1), numbered])
