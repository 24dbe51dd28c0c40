"""Matrix NMS in one image."""

import heapq

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.suppression.candidates import Pairs, thresholds
from onnxpost.reference.suppression.pairwise import overlaps_with
from onnxpost.spec.options import Options


def matrix_nms(boxes: Array, found: Pairs, options: Options) -> Pairs:
    """Decay each box by its least weight over the better boxes, less their own overlaps."""
    order = np.argsort(-found.scores, kind="stable")
    ranked, decayed = found.at(order), np.zeros_like(found.scores)
    compensation, best = np.zeros_like(found.scores), [np.float32(0)] * options.max_det
    limits = thresholds(options, ranked.labels)
    for rank, score in enumerate(ranked.scores):
        if best[0] > score:  # no box from here on can be among the best
            break
        squared = overlaps_with(rank, boxes, ranked.at(np.arange(rank + 1)), options)[:rank] ** 2
        compensation[rank] = squared.max(initial=0)
        penalty = (squared - compensation[:rank]).max(initial=0)
        if (final := score * np.exp(-penalty / np.float32(options.sigma))) > limits[rank]:
            decayed[order[rank]] = final
            heapq.heappushpop(best, final)
    kept = np.argsort(-decayed, kind="stable")[: options.max_det]
    return found._replace(scores=decayed).at(kept[decayed[kept] > 0])
