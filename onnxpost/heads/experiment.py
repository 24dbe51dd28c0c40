"""Running a detector on test pictures, and reading its outputs in many ways at little cost."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onnxpost.heads import checks
from onnxpost.heads.checks import Columns, Objection
from onnxpost.heads.families import HEADS
from onnxpost.heads.measurement import Detections, Measurement, measure, promise
from onnxpost.heads.pictures import ImageSize, Picture, drawn_picture
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.readings import Reading
from onnxpost.model.interface import USUAL_SIZE
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Tensors
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode.coders import decode_boxes, decode_keypoints, decode_scores
from onnxpost.reference.decode.priors import prior_boxes
from onnxpost.reference.decode.tables import head_table
from onnxpost.spec.head import Column, Head
from onnxpost.spec.priors import Priors

FIRST_PICTURES, MORE_PICTURES = 4, 8
_SAMPLED_ROWS = 256
_ROWS_FOR_A_VIEW = 12
_FEWEST_ROWS = 32  # of a picture
_KEPT_RUNS = 24


class Run:
    """A detector's outputs on one input. Readings that agree on the scores share the work."""

    def __init__(self, tensors: Tensors, size: ImageSize) -> None:
        self._tensors, self.size = tensors, size
        self._tables: dict[Hashable, Array] = {}
        self._samples: dict[Hashable, tuple[Array, list[Objection]]] = {}

    @np.errstate(all="ignore")
    def against_scores(self, reading: Reading) -> list[Objection]:
        """What the values say against the way in which a reading takes the scores."""
        return self._sampled(reading)[1]

    @np.errstate(all="ignore")
    def against_boxes(self, reading: Reading) -> list[Objection]:
        """What they say against its boxes and keypoints."""
        head, (anchors, _) = reading.head, self._sampled(reading)
        columns, size = self._columns(reading, anchors), head.input_size or self.size
        return [*checks.against_boxes(head, columns, _priors(head, size, anchors), size)]

    def _sampled(self, reading: Reading) -> tuple[Array, list[Objection]]:
        """Some anchors that are finite, and the objections to their scores."""
        if reading.score_key not in self._samples:
            anchors = _sample(0 if reading.is_blind else len(self._table(reading, 0)))
            columns = self._columns(reading, anchors)
            sound = np.isfinite(np.hstack([*columns.values()])).all(1)
            columns = {name: values[sound] for name, values in columns.items()}
            found = [*checks.against_scores(reading, columns)] if sound.any() else []
            self._samples[reading.score_key] = anchors[sound], found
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
        anchors = anchors[
            _largest(checks.best_scores(head, self._columns(reading, anchors)), count)
        ]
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


class Experiment:
    """Shows pictures to a detector, and keeps what all readings can share."""

    def __init__(self, probe: Probe) -> None:
        self.size = probe.image.size if probe.image else USUAL_SIZE
        self.noise = Run(probe.samples[0].tensors, self.size)
        self._probe = probe
        self.run = lru_cache(_KEPT_RUNS)(self._run)
        self._rows: dict[Hashable, tuple[Array, Columns]] = {}
        self._joined: dict[Hashable, tuple[Detections, Columns]] = {}

    def drawn(self, count: int = FIRST_PICTURES) -> tuple[Picture, ...]:
        return tuple(drawn_picture(index, self.size) for index in range(count))

    def _run(self, picture: Picture, preparation: Preparation) -> Run:
        return Run(self._probe(self._probe.feeds(preparation(picture.pixels))), self.size)

    def scored(self, reading: Reading, trial: "Trial") -> tuple[Detections, Columns]:
        """The best anchors of a trial's pictures, still without boxes, and their columns."""
        if (key := (reading.score_key, trial.preparation, trial.pictures)) not in self._joined:
            rows = [self._best_rows(reading, each, trial.preparation) for each in trial.pictures]
            self._joined[key] = _best_of(reading.head, rows)
        return self._joined[key]

    def _best_rows(
        self, reading: Reading, picture: Picture, preparation: Preparation
    ) -> tuple[Array, Columns]:
        if (key := (reading.score_key, preparation, picture)) not in self._rows:
            count = max(_ROWS_FOR_A_VIEW * len(picture.views), _FEWEST_ROWS)
            self._rows[key] = self.run(picture, preparation).best_rows(reading, count)
        return self._rows[key]


class Trial(NamedTuple):
    """Some pictures under one preparation."""

    experiment: Experiment
    pictures: tuple[Picture, ...]
    preparation: Preparation

    @property
    def first_run(self) -> Run:
        return self.experiment.run(self.pictures[0], self.preparation)

    @property
    def on_photos(self) -> bool:
        return not len(self.pictures[0].objects)

    @np.errstate(all="ignore")
    def detections(self, reading: Reading, keypoints: bool = False) -> Detections:
        """The best anchors of all pictures, decoded and not suppressed."""
        head, size = reading.head, self.experiment.size
        found, columns = self.experiment.scored(reading, self)
        priors = _priors(head, size, found.anchors)
        if keypoints and head.keypoints and head.coded:
            found = found._replace(keypoints=decode_keypoints(head, columns, priors, size))
        boxes = decode_boxes(head, columns, priors, size)
        return found._replace(boxes=np.nan_to_num(boxes).clip(-1e6, 1e6))

    def promise(self, reading: Reading) -> float:
        """A quick and rough stand-in for the merit of `measure`."""
        return promise(self.detections(reading), self.pictures)

    def measure(self, reading: Reading) -> Measurement:
        return measure(self.detections(reading, keypoints=True), self.pictures)


@np.errstate(all="ignore")
def _best_of(head: Head, rows: Sequence[tuple[Array, Columns]]) -> tuple[Detections, Columns]:
    """Joins the rows of several pictures, without those that score far below the best."""
    anchors = np.concatenate([own for own, _ in rows])
    places = np.repeat(np.arange(len(rows)), [len(own) for own, _ in rows])
    columns = {name: np.concatenate([each[name] for _, each in rows]) for name in rows[0][1]}
    scores = np.nan_to_num(checks.best_scores(head, columns)).clip(0, 1)
    norms = scores if head.has("label") else np.linalg.norm(decode_scores(head, columns), axis=1)
    kept = _largest(scores, (scores > 0.25 * scores.max(initial=0)).sum())
    shares = np.nan_to_num(scores / norms)[kept] ** 2
    found = Detections(places[kept], anchors[kept], scores[kept], shares, np.zeros(0), None)
    return found, {name: values[kept] for name, values in columns.items()}


def _largest(values: Array, count: int) -> Array:
    return np.argsort(-np.nan_to_num(values, nan=-np.inf), kind="stable")[:count]


@lru_cache(64)
def _sample(anchors: int) -> Array:
    """Rows from all over a table. Its first ones are where a list of detections has its best."""
    chosen = np.random.default_rng(0).permutation(anchors)[:_SAMPLED_ROWS]
    return np.union1d(chosen, np.arange(min(anchors, 8)))


def _priors(head: Head, size: ImageSize, anchors: Array) -> Array | None:
    if not (head.coded and len(anchors)):
        return np.zeros((3, 0, 2)) if head.coded else None
    order = "prior" if head.prior_by_prior else "cell"
    return _all_priors(head.priors, order, head.input_size or size, head.export_size)[:, anchors]


@lru_cache(64)
def _all_priors(
    priors: Priors, order: str, size: ImageSize, export_size: ImageSize | None
) -> Array:
    keys = {"priors": priors.model_copy(update={"order": order}), "export_size": export_size}
    return prior_boxes(HEADS["boxes"].model_copy(update=keys), size)
