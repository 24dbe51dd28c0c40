"""Comparing a one-stage model's outputs with what the reference makes of the same tensors."""

from collections.abc import Mapping

import numpy as np

from onnxpost.check.verification import tolerances
from onnxpost.check.verification.compare.detections import compare
from onnxpost.check.verification.driver import Run
from onnxpost.check.verification.report import Fault, Verification
from onnxpost.inference.layouts import to_padded
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode.coders import decode, decode_extras, levels_of
from onnxpost.reference.frames.preprocess import Placement
from onnxpost.reference.masks.prototypes import mask_logits
from onnxpost.reference.suppression.candidates import Pairs
from onnxpost.spec.options import COMPLETE_OUTPUT, MOST_CANDIDATES, Options
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.tiles import RAW_SCORES


def compare_outputs(
    outputs: dict[str, Array], run: Run, recipe: Recipe, report: Verification, exact: bool = False
) -> None:
    """Compare a model's outputs in `run` with the reference's. Adds to the report or raises Fault.

    `exact` says that the model read the very tensors of the run, and did not compute them again.
    """
    head, options, size, frame = recipe.head, recipe.options, run.size, run.frame
    tensors = [run.tensors[name] for name in recipe.outputs]
    placement = run.placement or Placement.of(size, size, "stretch")
    boxes, scores = decode(head, tensors, size)
    extras = decode_extras(head, tensors, size)
    if "angles" in extras:
        boxes = np.concatenate([boxes, extras.pop("angles")[..., None]], -1)
    if frame and "keypoints" in extras:
        extras["keypoints"] = placement.points_to_frame(extras["keypoints"])
    try:
        found = to_padded(outputs, recipe, len(boxes), size)
    except (KeyError, IndexError, ValueError) as error:
        raise Fault(f"the outputs are not in the {options.layout} layout ({error!r})") from None
    if options.portable:  # a complete image has the detections of a graph without a cap
        whole = _complete_images(outputs, scores, options)
        found, extras = ({name: x[whole] for name, x in each.items()} for each in (found, extras))
        boxes, scores, options = boxes[whole], scores[whole], options.replace(top_k=None)
        tensors[-1] = tensors[-1][whole] if "coefficients" in extras else tensors[-1]
        if not whole.any():
            return
    if recipe.drops_empty:
        scores = scores * placement.shows(boxes)[..., None]
    shown = placement.boxes_to_frame(boxes) if frame else boxes
    matched = compare(
        found,
        boxes,
        scores,
        options,
        report,
        exact and head.exact_scores,
        levels=levels_of(head, tensors, size)
        if options.top_k and options.top_k_per == "level"
        else None,
        shown=shown,
    )
    if frame and "keypoints" in extras:
        points = _output(
            found, "keypoints", (len(boxes), options.max_det, *extras["keypoints"].shape[2:])
        )
        images = zip(matched, points, shown, scores, extras["keypoints"], strict=True)
        matched = [_told_apart_by_keypoints(*each) for each in images]
    masked = "coefficients" in extras and "prototypes" not in found
    if masked:
        coefficients = extras.pop("coefficients")
        rows = options.max_det if options.fixed_shapes else int(found["count"].max())
        masks = _output(found, "masks", (len(boxes), rows, *placement.frame), bool)
        for image, kept in enumerate(matched):
            own = coefficients[image, kept.anchors], tensors[-1][image], found["boxes"][image]
            _check_masks(masks[image], *own, placement)
    elif "coefficients" in extras:
        _check_close("prototypes", _output(found, "prototypes", tensors[-1].shape), tensors[-1])
    compare_extras(found, extras, matched, options.max_det)
    if options.tile:
        raw = _output(found, RAW_SCORES, found["scores"].shape)
        for image, kept in enumerate(matched):
            expected = np.zeros(options.max_det, np.float32)
            expected[: len(kept.anchors)] = scores[image, kept.anchors, kept.labels]
            _check_close("the scores before NMS", raw[image], expected)


def _complete_images(outputs: Mapping[str, Array], scores: Array, options: Options) -> Array:
    """Which images a portable model calls complete. One with few candidates must be among them."""
    complete = _output(outputs, COMPLETE_OUTPUT, scores.shape[:1], np.int32)
    lowest = min([options.score, *dict(options.class_score).values()])
    candidates = (~(scores <= lowest - tolerances.score_slack(scores))).sum((1, 2))
    # Each round settles a box at least, and the last one shows that nothing is left to do.
    room = min(options.top_k or 0, (options.nms_kind.rounds or MOST_CANDIDATES) - 1)
    if not np.isin(complete, (0, 1)).all() or (complete < (candidates <= room)).any():
        raise Fault(f"complete is {complete}, where there are {candidates} candidates")
    return complete == 1


def _told_apart_by_keypoints(
    kept: Pairs, found: Array, boxes: Array, scores: Array, keypoints: Array
) -> Pairs:
    """Clipping to a frame can make boxes equal. With equal scores, either anchor may be meant."""
    anchors = kept.anchors.copy()
    for row, (anchor, label) in enumerate(zip(kept.anchors, kept.labels, strict=True)):
        if not tolerances.coordinates_agree(found[row], keypoints[anchor]):
            alike = tolerances.boxes_agree(boxes, boxes[anchor])
            twins = np.flatnonzero(
                alike & tolerances.scores_agree(scores[:, label], scores[anchor, label])
            )
            anchors[row] = twins[abs(keypoints[twins] - found[row]).sum((1, 2)).argmin()]
    return kept._replace(anchors=anchors)


def compare_extras(
    found: Mapping[str, Array], extras: Mapping[str, Array], matched: list[Pairs], rows: int
) -> None:
    """Each padded output of `rows` rows holds the `extras` [B, N, ...] of the matched anchors."""
    for name, values in extras.items():
        expected = np.zeros((len(matched), rows, *values.shape[2:]), np.float32)
        for image, kept in enumerate(matched):
            expected[image, : len(kept.anchors)] = values[image, kept.anchors]
        _check_close(name, _output(found, name, expected.shape), expected)


def _output(
    found: Mapping[str, Array], name: str, shape: tuple[int, ...], dtype: type = np.float32
) -> Array:
    if name not in found or found[name].shape != shape or found[name].dtype != dtype:
        raise Fault(f"the output {name} should be {np.dtype(dtype)} {list(shape)}")
    return found[name]


def _check_close(name: str, actual: Array, expected: Array) -> None:
    if not tolerances.coordinates_agree(actual, expected):
        raise Fault(f"{name} differ by up to {np.nanmax(abs(actual - expected)):.3g}")


def _check_masks(
    masks: Array, coefficients: Array, prototypes: Array, boxes: Array, placement: Placement
) -> None:
    """The model's own boxes crop the reference's masks: they are proved already."""
    if masks[len(coefficients) :].any():
        raise Fault("the masks past count should be empty")
    prototypes = prototypes.astype(np.float32)
    for row, own in enumerate(coefficients):
        logits, window = mask_logits(own, prototypes, boxes[row], placement)
        sure = abs(logits) > tolerances.MASK_LOGIT_SLACK * abs(logits).max(initial=1)
        wrong = np.count_nonzero((masks[row][window] != (logits > 0)) & sure)
        wrong += np.count_nonzero(masks[row]) - np.count_nonzero(masks[row][window])
        if wrong:
            raise Fault(f"the mask of row {row} has {wrong} wrong pixels")
