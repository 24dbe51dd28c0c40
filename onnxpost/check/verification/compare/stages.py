"""Comparing one run of a chained model with the reference, stage by stage.

One rounding difference among the proposals would change everything after it. So the reference is
given the model's own input of each stage, and only that stage's output is compared.
"""

import numpy as np

from onnxpost.check.verification import tolerances
from onnxpost.check.verification.compare.detections import compare
from onnxpost.check.verification.driver import Run
from onnxpost.check.verification.report import Fault, Verification
from onnxpost.check.verification.tolerances import IOU_SLACK, PROPOSAL_SLACK, SIDE_SLACK
from onnxpost.inference.layouts import to_padded
from onnxpost.model.runtime import Tensors
from onnxpost.reference.arrays import Array
from onnxpost.reference.frames.preprocess import Placement
from onnxpost.reference.geometry.iou import iou
from onnxpost.reference.masks.paste import class_masks, paste_probabilities
from onnxpost.reference.two_stage.box_head import pairs
from onnxpost.reference.two_stage.proposals import Ranked, has_sides, rank, whole_input
from onnxpost.reference.two_stage.roi import roi_align, roi_levels, roi_pool
from onnxpost.rewrite.two_stage.build import Stage
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.style import PROPOSALS_INPUT, ProposalStyle

# The reference is slow, so it pools and pastes only so many of each level and image.
_REGIONS_POOLED = 6
_MASKS_PASTED = 12


class StageComparison:
    """`seen` has the backbone's maps and the stages, as the model computed them in `run`."""

    def __init__(self, recipe: Recipe, run: Run, seen: Tensors, report: Verification) -> None:
        assert recipe.chain is not None
        self.recipe, self.chain, self.style = recipe, recipe.chain, recipe.chain.style
        self.run, self.seen, self.report = run, seen, report
        self.placement = Placement.of(run.frame or run.size, run.size, recipe.options.fit)
        rows, columns = self.placement.region
        self.bounds = np.array([columns.start, rows.start, columns.stop, rows.stop], np.float32)
        if not self.chain.clips_to_image:
            self.bounds = whole_input(run.size)

    def check(self, outputs: Tensors) -> None:
        """Add to the report, or raise a Fault."""
        proposed = self.seen[Stage.PROPOSALS]
        self._check_proposals(proposed)
        self._check_pooling(Stage.BOX_FEATURES, proposed, has_sides(proposed), self.chain.box_size)
        try:
            found = to_padded(outputs, self.recipe, len(proposed))
        except (KeyError, IndexError, ValueError) as error:
            raise Fault(f"the outputs are not in the recipe's layout ({error!r})") from None
        self._check_detections(found, proposed)
        if self.chain.mask_size:
            boxes, real = self.seen[Stage.BOXES], found["scores"] > 0
            self._check_pooling(Stage.MASK_FEATURES, boxes, real, self.chain.mask_size)
            self._check_masks(found, real)

    def _maps(self, names: tuple[str, ...]) -> list[Array]:
        return [self.seen[self.recipe.spliced_name(name)] for name in names]

    def _check_proposals(self, proposed: Array) -> None:
        chain = self.chain
        if not chain.deltas:
            given = self.run.feeds[PROPOSALS_INPUT]
            if not tolerances.coordinates_agree(self._to_frame(proposed), given):
                raise Fault("the proposals are not those given")
            return
        if proposed.shape[1] != self.style.proposals.count:
            raise Fault(f"there should be room for {self.style.proposals.count} proposals")
        rpn = self._maps(chain.objectness), self._maps(chain.deltas)
        for image, boxes in enumerate(proposed):
            ranked = rank(*rpn, image, chain.rpn_strides, self.run.size, self.style, self.bounds)
            _replay_proposals(boxes[has_sides(boxes)], ranked, self.style.proposals, self.run.size)

    def _check_pooling(
        self, stage: Stage, padded: Array, real: Array, bins: tuple[int, int]
    ) -> None:
        style, strides = self.style.regions, self.chain.feature_strides
        boxes, images, maps = padded[real], np.nonzero(real)[0], self._maps(self.chain.features)
        if len(self.seen[stage]) != max(len(boxes), 1):
            raise Fault(f"{len(self.seen[stage])} regions are pooled, not {len(boxes)}")
        levels = roi_levels(boxes, strides, style.canonical_size, style.canonical_stride)
        for level in np.unique(levels):
            rows = _spaced(np.flatnonzero(levels == level), _REGIONS_POOLED)
            regions = maps, boxes[rows], strides, bins
            if style.pool == "max":
                expected = roi_pool(*regions, images[rows], levels[rows])
            else:
                expected = roi_align(
                    *regions, style.samples, style.aligned, images[rows], levels[rows]
                )
            slack = tolerances.FEATURE_SLACK * abs(expected).max()
            if not np.allclose(self.seen[stage][rows], expected, 0, slack, equal_nan=True):
                raise Fault(f"the regions at stride {strides[level]:g} are pooled wrongly")

    def _check_detections(self, found: Tensors, proposed: Array) -> None:
        options, real = self.recipe.options, has_sides(proposed)
        regions, images = proposed[real], np.nonzero(real)[0]
        for image in range(len(proposed)):
            own = np.flatnonzero(images == image)
            answers = self.seen[Stage.LOGITS][own], self.seen[Stage.DELTAS][own]
            # Scores only fall, so pairs below a full answer's last have no part in it.
            last = float(found["scores"][image, -1])
            near = options.replace(score=last) if options.score < last < 1 else options
            boxes, scores, _ = pairs(regions[own], *answers, self.bounds, self.style.boxes, near)
            shown = self.placement.boxes_to_frame(boxes[None]) if self.run.frame else None
            outputs = {name: values[image : image + 1] for name, values in found.items()}
            compare(outputs, boxes[None], scores[None], options, self.report, shown=shown)

    def _check_masks(self, found: Tensors, real: Array) -> None:
        style, frame, boxes = self.style.masks, self.placement.frame, self.seen[Stage.MASK_BOXES]
        shown = self.placement.boxes_to_frame(self.seen[Stage.BOXES])
        mapped = self._to_frame(self.seen[Stage.BOXES])
        expected, actual = [shown[real], mapped[real]], [found["boxes"][real], boxes[real]]
        if not tolerances.coordinates_agree(np.array(expected), np.array(actual)):
            raise Fault("the masks are not those of the boxes")
        shape, masks = (len(real), int(found["count"].max()), *frame), found.get("masks")
        if masks is None or masks.shape != shape or masks.dtype != bool:
            raise Fault(f"the output masks should be bool {list(shape)}")
        if masks[~real[:, : shape[1]]].any():
            raise Fault("the masks past count should be empty")
        images, rows = np.nonzero(real)
        small = class_masks(self.seen[Stage.MASK_LOGITS][: len(rows)], found["labels"][real])
        for index in _spaced(np.arange(len(rows)), _MASKS_PASTED * len(real)):
            at = images[index], rows[index]
            pasted = paste_probabilities(small[index], boxes[at], frame, style.paste)
            margin = pasted - style.threshold
            sure = abs(margin) > tolerances.MASK_PROBABILITY_SLACK
            if wrong := ((masks[at] != (margin > 0)) & sure).sum():
                raise Fault(f"the mask of row {rows[index]} has {wrong} wrong pixels")

    def _to_frame(self, boxes: Array) -> Array:
        """Without clipping."""
        return self.placement.points_to_frame(boxes.reshape(-1, 2)).reshape(boxes.shape)


def _replay_proposals(
    answer: Array, ranked: Ranked, rules: ProposalStyle, size: tuple[int, int]
) -> None:
    """Follow the model's proposals down the ranking: rounding must allow each choice."""
    boxes, levels = ranked
    shortest = (boxes[:, 2:] - boxes[:, :2]).min(1)
    # Rounding moves the IoU of a thin box further.
    slack = IOU_SLACK + SIDE_SLACK / np.maximum(shortest, SIDE_SLACK)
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
