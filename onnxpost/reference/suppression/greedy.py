"""Hard NMS and Soft-NMS in one image, one box at a time."""

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.suppression.candidates import Pairs, thresholds
from onnxpost.reference.suppression.pairwise import overlaps_with
from onnxpost.reference.suppression.weightings import weights
from onnxpost.spec.options import Options


def greedy_nms(boxes: Array, found: Pairs, options: Options) -> Pairs:
    """Take the best, decay the rest, and repeat while any is above its threshold."""
    scores, picks, picked_scores = found.scores.copy(), list[int](), []
    limits = thresholds(options, found.labels)
    while len(picks) < options.max_det and scores.any():
        pick = int(scores.argmax())
        picks.append(pick)
        picked_scores.append(scores[pick])
        scores *= weights(overlaps_with(pick, boxes, found, options), options)
        scores[pick] = 0
        scores[scores <= limits] = 0
    return found.at(np.array(picks, int))._replace(scores=np.array(picked_scores, np.float32))
