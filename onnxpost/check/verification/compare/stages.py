"""Comparing one run of a chained model with the reference, stage by stage.

One rounding difference among the proposals would change everything after it. So the reference is
given the model's own input of each stage, and only that stage's output is compared.
"""

from functools import partial

import numpy as np

from onnxpost.check.verification import tolerances
from onnxpost.check.verification.compare.outputs import check_mask, compare, padded, unpadded
from onnxpost.check.verification.compare.rounding import Decoded
from onnxpost.check.verification.driver import Run
from onnxpost.check.verification.report import Fault, Verification
from onnxpost.check.verification.tolerances import PROPOSAL_SLACK, SIDE_SLACK, coordinates_agree
from onnxpost.model.runtime import Tensors
from onnxpost.reference.arrays import Array
from onnxpost.reference.frames.preprocess import Placement
from onnxpost.reference.geometry import iou
from onnxpost.reference.masks import class_masks, paste_probabilities
from onnxpost.reference.two_stage.box_head import pairs
from onnxpost.reference.two_stage.proposals import has_sides, rank, whole_input
from onnxpost.reference.two_stage.roi import Bins, roi_align, roi_levels, roi_pool
from onnxpost.rewrite.two_stage.build import Stage
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.style import PROPOSALS_INPUT, Chain, MaskStyle, ProposalStyle

# The reference is slow, so it pools and pastes only so many of each level and image.
_REGIONS_POOLED = 6
_MASKS_PASTED = 12


def compare_stages(seen: Tensors, run: Run, recipe: Recipe, report: Verification) -> None:
    """`seen` has the backbone's maps, the stages and the outputs. Adds to the report or raises."""
    chain, options, placement = recipe.chain, recipe.options, run.placement
    assert chain is not None
    style, (rows, columns), proposed = chain.style, placement.region, seen[Stage.PROPOSALS]
    bounds = np.array([columns.start, rows.start, columns.stop, rows.stop], np.float32)
    bounds = bounds if chain.clips_to_image else whole_input(run.size)
    features = [seen[recipe.spliced_name(name)] for name in chain.features]
    objectness = [seen[recipe.spliced_name(name)] for name in chain.objectness]
    deltas = [seen[recipe.spliced_name(name)] for name in chain.deltas]
    if deltas and proposed.shape[1] != style.proposals.count:
        raise Fault(f"there should be room for {style.proposals.count} proposals")
    given = None if deltas else run.feeds[PROPOSALS_INPUT]
    if given is not None and not coordinates_agree(_to_frame(proposed, placement), given):
        raise Fault("the proposals are not those given")
    is_region = has_sides(proposed)
    for image, boxes in enumerate(proposed if deltas else ()):
        ranked = rank(objectness, deltas, image, chain.rpn_strides, run.size, style, bounds)
        _replay_proposals(boxes[is_region[image]], *ranked, style.proposals, run.size)
    _check_pooling(seen[Stage.BOX_FEATURES], features, proposed, is_region, chain, chain.box_size)

    found = padded(seen, recipe, len(proposed))
    masks = {"masks": placement.frame} if chain.mask_size else {}
    for image, answer in enumerate(unpadded(found, len(proposed), options, masks)):
        own = np.flatnonzero(np.nonzero(is_region)[0] == image)
        regions = proposed[is_region][own], seen[Stage.LOGITS][own], seen[Stage.DELTAS][own]
        # Scores only fall, so pairs below a full answer's last have no part in it.
        last = float(found["scores"][image, -1])
        near = options.replace(score=last) if options.score < last < 1 else options
        boxes, scores, _ = pairs(*regions, bounds, style.boxes, near)
        shown = placement.boxes_to_frame(boxes) if options.preprocess else boxes
        compare(answer, Decoded(boxes, scores, shown), options, report)
    if chain.mask_size:
        detected = seen[Stage.BOXES], found["scores"] > 0
        _check_pooling(seen[Stage.MASK_FEATURES], features, *detected, chain, chain.mask_size)
        _check_masks(found, seen, placement, style.masks)


def _check_pooling(
    pooled: Array, maps: list[Array], boxes: Array, real: Array, chain: Chain, bins: Bins
) -> None:
    """`pooled` has a row for each of the `boxes` [B, n, 4] that is `real`."""
    style, strides = chain.style.regions, chain.feature_strides
    boxes, images = boxes[real], np.nonzero(real)[0]
    if len(pooled) != max(len(boxes), 1):
        raise Fault(f"{len(pooled)} regions are pooled, not {len(boxes)}")
    levels = roi_levels(boxes, strides, style.canonical_size, style.canonical_stride)
    pool = partial(roi_align, samples=style.samples, aligned=style.aligned)
    pool = partial(roi_pool) if style.pool == "max" else pool
    for level in np.unique(levels):
        rows = _spaced(np.flatnonzero(levels == level), _REGIONS_POOLED)
        expected = pool(maps, boxes[rows], strides, bins, images=images[rows], levels=levels[rows])
        slack = tolerances.FEATURE_SLACK * abs(expected).max()
        if not np.allclose(pooled[rows], expected, 0, slack, equal_nan=True):
            raise Fault(f"the regions at stride {strides[level]:g} are pooled wrongly")


def _check_masks(found: Tensors, seen: Tensors, placement: Placement, style: MaskStyle) -> None:
    real = found["scores"] > 0
    boxes, pasted_in = seen[Stage.BOXES][real], seen[Stage.MASK_BOXES][real]
    expected = np.array([placement.boxes_to_frame(boxes), _to_frame(boxes, placement)])
    if not coordinates_agree(expected, np.array([found["boxes"][real], pasted_in])):
        raise Fault("the masks are not those of the boxes")
    small = class_masks(seen[Stage.MASK_LOGITS][: len(boxes)], found["labels"][real])
    for index in _spaced(np.arange(len(boxes)), _MASKS_PASTED * len(real)):
        image, row = np.argwhere(real)[index]
        pasted = paste_probabilities(small[index], pasted_in[index], placement.frame, style.paste)
        slack = tolerances.MASK_PROBABILITY_SLACK
        check_mask(row, found["masks"][image, row], pasted - style.threshold, slack)


def _to_frame(boxes: Array, placement: Placement) -> Array:
    """Without clipping."""
    return placement.points_to_frame(boxes.reshape(-1, 2)).reshape(boxes.shape)


def _replay_proposals(
    answer: Array, boxes: Array, levels: Array, rules: ProposalStyle, size: tuple[int, int]
) -> None:
    """Follow the model's proposals down the ranking: rounding must allow each choice."""
    shortest = (boxes[:, 2:] - boxes[:, :2]).min(1)
    # Rounding moves the IoU of a thin box further.
    slack = tolerances.iou_slack(boxes) + SIDE_SLACK / np.maximum(shortest, SIDE_SLACK)
    overlap, row = np.zeros(len(boxes)), 0
    for index, box in enumerate(boxes):
        if row == rules.count:
            return
        excess, spare = overlap[index] - rules.iou, shortest[index] - rules.min_side
        allowed = excess <= slack[index] and spare >= -SIDE_SLACK
        is_next = row < len(answer) and abs(answer[row] - box).max() <= PROPOSAL_SLACK * max(size)
        if allowed and is_next:
            same = levels == levels[index]
            overlap[same] = np.maximum(overlap[same], iou(box[None], boxes[same])[0])
            row += 1
        elif excess < -slack[index] and spare > SIDE_SLACK:
            raise Fault(f"proposal {row} should be {box.astype(float).round(2).tolist()}")
    if row < len(answer):
        raise Fault(f"proposal {row} should not be there")


def _spaced(rows: Array, most: int) -> Array:
    """The first, the last, and some between."""
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]
