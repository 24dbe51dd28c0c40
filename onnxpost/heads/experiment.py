"""Running a detector on test pictures, and reading its outputs in many ways at little cost."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onnxpost.heads import checks
from onnxpost.heads.checks import Columns, Objection
from onnxpost.heads.families import HEADS
from onnxpost.heads.measurement import TopRows
from onnxpost.heads.pictures import ImageSize, Picture
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.readings import Reading
from onnxpost.heads.tuning import (
    CONFIDENT,
    MANY_ROWS,
    MOST_PHOTOS,
    ROWS_FOR_AN_OBJECT,
    SAMPLED_ROWS,
)
from onnxpost.model.interface import USUAL_SIZE
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Tensors
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode.coders import decode_boxes, decode_keypoints
from onnxpost.reference.decode.priors import prior_levels
from onnxpost.reference.decode.tables import head_table
from onnxpost.reference.frames.preprocess import Placement, prepare
from onnxpost.spec.head import Column, Head
from onnxpost.spec.options import Options
from onnxpost.spec.priors import Priors


class DetectorRun:
    """A detector's outputs on one input. Readings that agree on the scores share the work."""

    def __init__(self, tensors: Tensors, placement: Placement) -> None:
        self._tensors, self.placement = tensors, placement
        self._tables: dict[Hashable, Array] = {}
        self._samples: dict[Hashable, tuple[Array, Columns, list[Objection]]] = {}

    @np.errstate(all="ignore")
    def against_scores(self, reading: Reading) -> list[Objection]:
        """What the values say against the way in which a reading takes the scores."""
        return self._sampled(reading)[2]

    @np.errstate(all="ignore")
    def against_boxes(self, reading: Reading) -> list[Objection]:
        """What they say against its boxes and keypoints."""
        head, (anchors, columns, _) = reading.head, self._sampled(reading)
        size, priors = head.input_size or self.placement.canvas, []
        if head.priors:
            orders = (False, True)[: head.priors.in_first_cell]
            priors = [priors_of(head, size, anchors, other)[:3] for other in orders]
        return [*checks.against_boxes(reading, columns, priors, size)]

    def _sampled(self, reading: Reading) -> tuple[Array, Columns, list[Objection]]:
        """Some anchors that are finite, their columns, and the objections to their scores."""
        if reading.score_key not in self._samples:
            anchors = _sample(0 if reading.is_blind else len(self._table(reading, 0)))
            columns = self._columns(reading, anchors)
            sound = np.isfinite(np.hstack([*columns.values()])).all(1)
            columns = {name: values[sound] for name, values in columns.items()}
            found = [*checks.against_scores(reading, columns)] if sound.any() else []
            self._samples[reading.score_key] = anchors[sound], columns, found
        return self._samples[reading.score_key]

    @np.errstate(all="ignore")
    def best_rows(self, reading: Reading, count: int) -> tuple[Array, Columns]:
        """The anchors that score best, and their columns."""
        head, column = reading.head, reading.head.deciding_column
        index = next(at for at, tensor in enumerate(head.tensors) if column in tensor.columns)
        values = self._table(reading, index)[:, head.spans(head.tensors[index])[column]]
        bound = (values[:, head.foreground] if column == "classes" else values).max(1)
        if column == "classes" and head.activation == "softmax" and head.background != "none":
            bound = bound - values[:, 0 if head.background == "first" else -1]
        anchors = _largest(bound, 4 * count)
        scores = checks.best_scores(head, self._columns(reading, anchors))
        anchors = anchors[_largest(scores, count)]
        return anchors, self._columns(reading, anchors)

    def _table(self, reading: Reading, index: int) -> Array:
        """[N, width]: one of the head's tensors over all levels, for the first image."""
        head, tensor = reading.head, reading.head.tensors[index]
        outputs = tuple(level[index][1] for level in head.by_level(reading.outputs))
        key = outputs, tensor.axes, head.row_width(tensor), head.shared_classes and tensor.columns
        if key not in self._tables:
            levels = [head_table(head, tensor, self._tensors[each.name])[0] for each in outputs]
            self._tables[key] = levels[0] if len(levels) == 1 else np.concatenate(levels)
        return self._tables[key]

    def _columns(self, reading: Reading, anchors: Array) -> Columns:
        columns: dict[Column, Array] = {}
        for index, tensor in enumerate(reading.head.tensors):
            rows = self._table(reading, index)[anchors]
            columns |= {name: rows[:, span] for name, span in reading.head.spans(tensor).items()}
        return columns


class _Scored(NamedTuple):
    """The best rows of some pictures, before their boxes are decoded."""

    rows: TopRows
    anchors: Array
    columns: Columns
    placements: list[Placement]  # of each picture


class Experiment:
    """Shows pictures to a detector, and keeps what all readings can share."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self._image = probe, probe.image
        self.size = self._image.size if self._image else USUAL_SIZE
        whole = Placement.of(self.size, self.size, "stretch")
        self.noise = DetectorRun(probe.samples[0].tensors, whole)
        self._runs = lru_cache(2 * MOST_PHOTOS)(self._run)
        self._rows: dict[Hashable, tuple[Array, Columns, Placement]] = {}
        self._scored: dict[Hashable, _Scored] = {}

    def run(self, picture: Picture, preparation: Preparation) -> DetectorRun:
        return self._runs(picture, self._effective(picture, preparation))

    def _effective(self, picture: Picture, preparation: Preparation) -> Preparation:
        """Without what changes nothing for this picture, so that it is run only once."""
        size = preparation.size if picture.known else self.size
        if picture.pixels.shape[:2] == size or preparation.fit == "stretch":
            return preparation._replace(fit="stretch", fill=0, stride=None, size=size)
        if preparation.fit == "tight" and not preparation.stride:
            return preparation._replace(stride=self.probe.stride)
        return preparation

    def _run(self, picture: Picture, preparation: Preparation) -> DetectorRun:
        options, size = Options.parse(preparation._asdict()), preparation.size or self.size
        placed = Placement.of(picture.pixels.shape[:2], size, options.fit, options.stride)
        feeds = self.probe.feeds(prepare(picture.pixels, size, options), placed.region)
        if self._image and self._image.ignores_padding:
            placed = Placement.of(placed.frame, placed.canvas, "stretch")
        return DetectorRun(self.probe(feeds), placed)

    @np.errstate(all="ignore")
    def top_rows(
        self, reading: Reading, preparation: Preparation, pictures: tuple[Picture, ...]
    ) -> TopRows:
        """The best anchors of all pictures, decoded to their pixels and not suppressed."""
        if (key := (reading.score_key, preparation, pictures)) not in self._scored:
            self._scored[key] = self._score(reading, preparation, pictures)
        head, (found, anchors, columns, placements) = reading.head, self._scored[key]
        boxes, numbers = np.zeros((len(anchors), 4), np.float32), np.zeros(len(anchors), int)
        points = None
        for size in {each.canvas for each in placements}:
            own = np.array([each.canvas == size for each in placements])[found.pictures]
            rows = columns if own.all() else {name: each[own] for name, each in columns.items()}
            priors = priors_of(head, size, anchors[own]) if head.coded else np.zeros((4, 1, 2))
            boxes[own], numbers[own] = decode_boxes(head, rows, priors[:3], size), priors[3, :, 0]
            if head.keypoints and head.coded and not pictures[0].known:
                points = decode_keypoints(head, rows, priors[:3], size)
        if pictures[0].known:
            corners = np.array([each.corner[::-1] * 2 for each in placements])
            gains = np.array([np.tile(np.divide(p.frame, p.size)[::-1], 2) for p in placements])
            boxes = (boxes - corners[found.pictures]) * gains[found.pictures]
        return found._replace(
            boxes=np.nan_to_num(boxes).clip(-1e6, 1e6), keypoints=points, priors=numbers
        )

    def _score(
        self, reading: Reading, preparation: Preparation, pictures: tuple[Picture, ...]
    ) -> _Scored:
        own = [self._best_rows(reading, preparation, each) for each in pictures]
        anchors, tables, placements = zip(*own, strict=True)
        places = np.repeat(np.arange(len(pictures)), [*map(len, anchors)])
        columns = {name: np.concatenate([each[name] for each in tables]) for name in tables[0]}
        scores = np.nan_to_num(checks.class_scores(reading.head, columns)).clip(0, 1)
        best_few = -np.sort(-scores, 1)[:, :3]  # an owner may report several classes of one anchor
        least = 0 if pictures[0].known else CONFIDENT * scores.max(initial=0)
        kept = _largest(best_few[:, 0], (best_few[:, 0] > least).sum())
        rows = TopRows(places[kept], best_few[kept, 0], best_few[kept], np.zeros((0, 4)))
        columns = {name: values[kept] for name, values in columns.items()}
        return _Scored(rows, np.concatenate(anchors)[kept], columns, [*placements])

    def _best_rows(
        self, reading: Reading, preparation: Preparation, picture: Picture
    ) -> tuple[Array, Columns, Placement]:
        key = reading.score_key, picture, self._effective(picture, preparation)
        if key not in self._rows:
            objects = (
                min(2 * len(picture.objects), MANY_ROWS) if picture.known else len(picture.views)
            )
            run, count = self.run(picture, preparation), ROWS_FOR_AN_OBJECT * (objects + 2)
            self._rows[key] = *run.best_rows(reading, count), run.placement
        return self._rows[key]


def _largest(values: Array, count: int) -> Array:
    return np.argsort(-np.nan_to_num(values, nan=-np.inf), kind="stable")[:count]


@lru_cache(64)
def _sample(anchors: int) -> Array:
    """Rows from all over a table. Its first ones are where a list of detections has its best."""
    chosen = np.random.default_rng(0).permutation(anchors)[:SAMPLED_ROWS]
    return np.union1d(chosen, np.arange(min(anchors, ROWS_FOR_AN_OBJECT)))


def priors_of(head: Head, size: ImageSize, anchors: Array, other_order: bool = False) -> Array:
    """[4, n, 2]: the centres, sizes and steps of some anchors, and the numbers of their sizes."""
    if not len(anchors):
        return np.zeros((4, 0, 2))
    order = "prior" if head.prior_by_prior != other_order else "cell"
    table = _all_priors(head.priors, order, head.input_size or size, head.export_size)
    return table.take(anchors, 1, mode="clip")  # at a size that does not suit it, a grid may differ


@lru_cache(64)
def _all_priors(
    priors: Priors, order: str, size: ImageSize, export_size: ImageSize | None
) -> Array:
    keys = {"priors": priors.model_copy(update={"order": order}), "export_size": export_size}
    levels, numbers, first = prior_levels(HEADS["boxes"].model_copy(update=keys), size), [], 0
    for (_, shapes), level in zip(priors.levels, levels, strict=True):
        own, cells = first + np.arange(len(shapes)), len(level) // len(shapes)
        numbers.append(own.repeat(cells) if order == "prior" else np.tile(own, cells))
        first += len(shapes)
    numbered = np.concatenate(numbers, dtype=np.float32)[None, :, None].repeat(2, 2)
    return np.concatenate([np.concatenate(levels).swapaxes(0, 1), numbered])
