"""What expected detections give exactly: a mean and a std that no list has, and the thresholds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxpost.heads.expected import Expected, KnownBoxes
from onnxpost.heads.experiment import priors_of
from onnxpost.heads.pool import Hypothesis, Pool
from onnxpost.heads.reproduction import Reproduction, compare
from onnxpost.heads.tuning import EXACT, MOST_QUERIES, NEAR, ROUNDS
from onnxpost.model.interface import class_names
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode.coders import decode_boxes, decode_scores
from onnxpost.reference.detections import detect
from onnxpost.spec.options import Options

_TWENTIETHS = [step / 20 for step in range(1, 20)]  # the thresholds that people choose
SUPPRESSION = ("nms", "iou", "agnostic", "multi_label", "score", "classes", "top_k", "top_k_per")


def with_solved_scaling(pool: Pool, best: Hypothesis) -> Hypothesis:
    """A pattern search over brightness and contrast, of all channels alike and of each.

    A network's answer to them is too rough for gradients, and flat in some directions. So this
    finds values that give the owner's detections, which need not be the owner's own.
    """

    def moved(change: Array) -> Hypothesis:
        own, growth, grey = best.preparation, np.exp(change[3:]), 255 / 2
        mean = (grey + np.subtract(own.mean, grey) * growth + grey * change[:3]).round(1).tolist()
        std = (growth * own.std).round(2).tolist()
        return pool.put(best, own._replace(mean=tuple(mean), std=tuple(std)))

    for step in 3 * NEAR / 2 ** np.arange(ROUNDS):
        before = best.measurement.agreement
        for change in step * np.r_[np.eye(2).repeat(3, 1), np.eye(6)]:
            for sign in (1, -1):
                while (
                    tried := moved(sign * change)
                ).measurement.agreement > best.measurement.agreement + EXACT / 10:
                    best = tried
        if best.measurement.agreement < before + EXACT / 2:
            break
    return best


def reproduce(
    pool: Pool, hypothesis: Hypothesis, expected: Expected, usual: Mapping[str, Any]
) -> tuple[Reproduction, dict[str, Any]]:
    """How well a hypothesis gives the expected detections, and the options that it needs for that.

    An option keeps its `usual` value unless the detections show another.
    """
    head, names = hypothesis.reading.head, class_names(pool.experiment.probe.model)
    photos = [each.known for each in pool.pictures if each.known]
    lowest = min(float(np.min(each.scores)) for each in photos)  # type: ignore[arg-type]
    start = Options.parse({key: usual[key] for key in SUPPRESSION if key in usual})
    decoded = []
    for picture in pool.pictures:
        run = pool.experiment.run(picture, hypothesis.preparation)
        anchors, columns = run.best_rows(hypothesis.reading, MOST_QUERIES)
        priors = priors_of(head, run.placement.canvas, anchors)[:3] if head.coded else None
        with np.errstate(all="ignore"):
            boxes = decode_boxes(head, columns, priors, run.placement.canvas)
            scores = decode_scores(head, columns)
        passing = scores.max(1) > min(lowest / 2, start.score)
        decoded.append((boxes[None, passing], scores[None, passing], run.placement))

    def tried(changes: Mapping[str, Any]) -> tuple[int, Reproduction]:
        """With the number of detections on either side that have no twin."""
        options, ours = start.replace(**changes, max_det=MOST_QUERIES), []
        for photo, (boxes, scores, placement) in zip(photos, decoded, strict=True):
            found = detect(boxes, scores, options)
            boxes, scores, labels = (
                found[k][0, : found["count"][0]] for k in ("boxes", "scores", "labels")
            )
            ours.append(KnownBoxes(photo.image, placement.boxes_to_frame(boxes), scores, [*labels]))
        result = compare(expected._replace(photos=photos), ours, head, names, options.score)
        return sum(
            len(each.boxes) for each in ours
        ) + result.expected - 2 * result.reproduced, result

    def improved(changes: dict[str, Any], *others: dict[str, Any]) -> dict[str, Any]:
        """The middle one of the others that do best, if that is better."""
        if not (unmatched := tried(changes)[0]):
            return changes
        counts = [tried(changes | each)[0] for each in others]
        best = [each for each, count in zip(others, counts, strict=True) if count == min(counts)]
        return changes | best[len(best) // 2] if min(counts) < unmatched else changes

    # The suppression is judged at the lowest score, and the score threshold under that suppression.
    changes: dict[str, Any] = {"score": max(lowest - EXACT**2, 0)}
    ious = [{"nms": "hard", "iou": iou} for iou in _TWENTIETHS[3:-1]]
    changes = improved(changes, *ious)
    for switch in ("agnostic", "multi_label"):
        other = changes | {switch: not getattr(start, switch)}
        if tried(changes)[0] and tried(other)[0] < tried(changes)[0]:
            changes = improved(other, *ious)
    del changes["score"]
    cuts = [each for each in _TWENTIETHS if lowest / 2 < each <= lowest + EXACT] or [lowest / 2]
    changes = improved(changes, *({"score": round(each, 4)} for each in cuts))
    return tried(changes)[1], changes
