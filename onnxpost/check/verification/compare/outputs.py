"""Comparing a model's outputs with what the reference makes of the same tensors."""

from collections.abc import Mapping

import numpy as np

from onnxpost.check.verification import tolerances
from onnxpost.check.verification.compare.rounding import Decoded, replay
from onnxpost.check.verification.driver import Run
from onnxpost.check.verification.report import Fault, Verification
from onnxpost.inference.layouts import to_padded
from onnxpost.model.interface import USUAL_SIZE
from onnxpost.model.runtime import Tensors
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode import decode, decode_extras, levels_of
from onnxpost.reference.masks import mask_logits
from onnxpost.reference.suppression import Pairs, overlaps_with, select, suppress
from onnxpost.spec.options import COMPLETE_OUTPUT, MOST_CANDIDATES, Options
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.tiles import RAW_SCORES

_TYPES = {"labels": "int32", "count": "int32", COMPLETE_OUTPUT: "int32", "masks": "bool"}


def compare_outputs(
    outputs: Tensors, run: Run, recipe: Recipe, report: Verification, exact: bool = False
) -> None:
    """Compare a one-stage model's outputs with the reference's. Adds to the report or raises Fault.

    `exact` says that the model read the very tensors of the run, and did not compute them again.
    """
    head, options, placement = recipe.head, recipe.options, run.placement
    tensors = [run.tensors[name] for name in recipe.outputs]
    boxes, scores = decode(head, tensors, run.size)
    extras = decode_extras(head, tensors, run.size)
    boxes = np.dstack([boxes, extras["angles"]]) if "angles" in extras else boxes
    shown = placement.boxes_to_frame(boxes) if options.preprocess else boxes
    if options.preprocess and "keypoints" in extras:
        extras["keypoints"] = placement.points_to_frame(extras["keypoints"])
    levels = levels_of(head, tensors, run.size) if options.top_k_per == "level" else None

    found = padded(outputs, recipe, len(boxes), run.size)
    shapes = {name: values.shape[2:] for name, values in extras.items()}
    if options.tile:
        shapes[RAW_SCORES] = ()
    if "prototypes" in found:
        check_close("prototypes", _output(found, "prototypes", tensors[-1].shape), tensors[-1])
    elif shapes.pop("coefficients", None):
        shapes["masks"] = placement.frame
    answers = unpadded(found, len(boxes), options, shapes)
    if options.layout == "original":
        _check_old_outputs(outputs, recipe, found, boxes[..., :4])
    if options.portable:  # a complete image has the detections of a graph without a cap
        claims = _output(outputs, COMPLETE_OUTPUT, (len(boxes),))
    rules = options.replace(top_k=None) if options.portable else options

    for image, answer in enumerate(answers):
        own = Decoded(boxes[image], scores[image], shown[image], levels)
        if options.portable and not _is_complete(claims[image], own, options):
            continue
        if recipe.drops_empty:
            own = own._replace(scores=own.scores * placement.shows(own.boxes)[:, None])
        kept = compare(answer, own, rules, report, exact and head.exact_scores)
        if options.preprocess and "keypoints" in extras:
            points = extras["keypoints"][image]
            kept = _told_apart_by_keypoints(kept, answer["keypoints"], own, points)
        expected = {name: values[image, kept.anchors] for name, values in extras.items()}
        expected[RAW_SCORES] = own.scores[kept.anchors, kept.labels]
        for name in sorted(expected.keys() & shapes.keys()):
            check_close(name, answer[name], expected[name])
        for row, mask in enumerate(answer.get("masks", ())):
            # The model's own boxes crop the reference's masks: they are proved already.
            weights = expected["coefficients"][row], np.asarray(tensors[-1][image], np.float32)
            logits, window = mask_logits(*weights, answer["boxes"][row], placement)
            slack = tolerances.MASK_LOGIT_SLACK * abs(logits).max(initial=1)
            check_mask(row, mask, logits, slack, window)


def padded(
    outputs: Tensors, recipe: Recipe, batch: int = 1, size: tuple[int, int] = USUAL_SIZE
) -> Tensors:
    try:
        return to_padded(outputs, recipe, batch, size)
    except (KeyError, IndexError, ValueError) as error:
        layout = recipe.options.layout
        raise Fault(f"the outputs are not in the {layout} layout ({error!r})") from None


def unpadded(
    found: Tensors, batch: int, options: Options, extras: Mapping[str, tuple[int, ...]]
) -> list[Tensors]:
    """Each image's detections, once the types, the shapes and the padding are found right.

    `extras` are the further outputs, each with its shape for one detection.
    """
    counts = _output(found, "count", (batch,))
    shapes = {"boxes": (4,), "scores": (), "labels": (), **extras}
    if counts.min() < 0 or counts.max() > options.max_det:
        raise Fault(f"count is {counts}, outside 0 to {options.max_det}")
    for name, shape in shapes.items():
        is_trimmed = name == "masks" and not options.fixed_shapes
        rows = int(counts.max()) if is_trimmed else options.max_det
        fill = -1 if name == "labels" else 0
        for values, count in zip(_output(found, name, (batch, rows, *shape)), counts, strict=True):
            if (values[count:] - fill if fill else values[count:]).any():
                raise Fault(f"the rows of {name} past count should be {fill}")
    return [{name: found[name][at, :count] for name in shapes} for at, count in enumerate(counts)]


def compare(
    answer: Tensors, decoded: Decoded, options: Options, report: Verification, exact: bool = False
) -> Pairs:
    """The anchors and classes that one image's detections stand for. Raises a Fault if none do."""
    boxes, scores, shown, levels = decoded
    if "angles" in answer:
        answer = answer | {"boxes": np.c_[answer["boxes"], answer["angles"]]}
    kept = suppress(boxes, select(boxes, scores, options, levels, shown), options)
    if not (
        np.array_equal(answer["labels"], kept.labels)
        and tolerances.scores_agree(answer["scores"], kept.scores).all()
        and tolerances.boxes_agree(answer["boxes"], shown[kept.anchors]).all()
    ):
        try:
            kept = replay(answer, decoded, options, exact)
        except Fault as fault:
            counts = f"the model has {len(answer['scores'])}, the reference {len(kept.scores)}"
            raise Fault(f"{fault} ({counts})") from None
        report.rounding_differences += 1
    report.add(answer["boxes"] - shown[kept.anchors], answer["scores"] - kept.scores)
    return kept


def check_close(name: str, actual: Array, expected: Array) -> None:
    if not tolerances.coordinates_agree(actual, expected):
        raise Fault(f"{name} differ by up to {np.nanmax(abs(actual - expected)):.3g}")


def check_mask(
    row: int, mask: Array, margins: Array, slack: float, window: tuple[slice, ...] = ()
) -> None:
    """A mask is set only in its window, where `margins` are above 0. Near 0, either will do."""
    wrong = np.count_nonzero((mask[window] != (margins > 0)) & (abs(margins) > slack))
    if wrong := wrong + np.count_nonzero(mask) - np.count_nonzero(mask[window]):
        raise Fault(f"the mask of row {row} has {wrong} wrong pixels")


def _output(found: Tensors, name: str, shape: tuple[int, ...]) -> Array:
    dtype = _TYPES.get(name, "float32")
    if name not in found or found[name].shape != shape or found[name].dtype != dtype:
        raise Fault(f"the output {name} should be {dtype} {list(shape)}")
    return found[name]


def _is_complete(claim: int, decoded: Decoded, options: Options) -> bool:
    """What a portable model says of an image. It must say 1 if the cap and the rounds suffice."""
    scores, lowest = decoded.scores, min([options.score, *dict(options.class_score).values()])
    may_pass = ~(scores <= lowest - tolerances.score_slack(scores))
    anchors, labels = np.nonzero(may_pass)
    found = Pairs(anchors, labels, scores[may_pass])
    if claim == 0 and (count := len(anchors)) <= (options.top_k or 0):
        # Each round settles one of the boxes that overlap others, and the last shows that all are.
        overlaps = (overlaps_with(each, decoded.boxes, found, options) for each in range(count))
        entangled = sum(np.count_nonzero(each) > 1 for each in overlaps)
        if entangled < (options.nms_kind.rounds or MOST_CANDIDATES):
            raise Fault(f"complete is 0, where {entangled} of {count} candidates overlap others")
    if claim not in (0, 1):
        raise Fault(f"complete is {claim}, and should be 0 or 1")
    return bool(claim)


def _check_old_outputs(outputs: Tensors, recipe: Recipe, found: Tensors, boxes: Array) -> None:
    """What reading the original layout skips: types, counts, padding, images and anchors."""
    counts, is_real = found["count"], found["scores"] > 0
    images = np.nonzero(is_real)[0]
    for each in (each for each in recipe.interface if each.columns):
        values, axis = outputs[each.name], each.row_axis
        agree = [values.dtype == each.dtype.replace("float16", "float32")]
        if axis is None:
            agree.append(np.array_equal(values.ravel(), counts))
        else:
            rows = np.moveaxis(values, axis, min(axis, 1)).reshape(-1, len(each.columns))
            if axis or each.padding is not None:
                is_listed = is_real[:, : len(rows) // len(counts)].ravel()
                agree.append(np.allclose(rows[~is_listed], each.padding or 0))
                rows = rows[is_listed]
            columns = {name: rows[:, at] for at, (name, _) in enumerate(each.columns)}
            agree.append(len(rows) == len(images))
            agree.append(np.array_equal(columns.get("image", images), images))
            if all(agree) and "anchor" in columns:
                named = boxes[images, columns["anchor"].astype(int).clip(0, boxes.shape[1] - 1)]
                agree.append(tolerances.coordinates_agree(named, found["boxes"][is_real]))
        if not all(agree):
            raise Fault(f"the output {each.name} is not as the old model gave it")


def _told_apart_by_keypoints(kept: Pairs, found: Array, decoded: Decoded, points: Array) -> Pairs:
    """Clipping to a frame can make boxes equal. With equal scores, either anchor may be meant."""
    anchors, (_, scores, boxes, _) = kept.anchors.copy(), decoded
    for row, (anchor, label) in enumerate(zip(kept.anchors, kept.labels, strict=True)):
        if not tolerances.coordinates_agree(found[row], points[anchor]):
            ties = tolerances.scores_agree(scores[:, label], scores[anchor, label])
            twins = np.flatnonzero(ties & tolerances.boxes_agree(boxes, boxes[anchor]))
            anchors[row] = twins[abs(points[twins] - found[row]).sum((1, 2)).argmin()]
    return kept._replace(anchors=anchors)
