"""Writing objects into a head's tensors: decoding, backwards."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from onnxpost.check.verification.synthetic.cases import Objects
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode import head_table, prior_boxes, read_columns
from onnxpost.reference.geometry import convert_boxes
from onnxpost.spec.conventions import BoxFormat
from onnxpost.spec.head import FACTORS, Column, Head

_NEARLY_0 = 1e-12  # stands for 0 where a logarithm is taken
_REACH = 2  # cells from an object's centre, within which its anchor is sought


def encode_objects(
    head: Head, like: Sequence[Array], images: Sequence[Objects], size: tuple[int, int]
) -> list[Array]:
    """Tensors shaped `like` these, in which each image of the batch holds only its objects.

    A box that no free anchor can express is written as nearly as one can.
    """
    columns = {name: np.zeros_like(table) for name, table in read_columns(head, like).items()}
    rng = np.random.default_rng(0)
    for name, row in _encode_scores(head, np.zeros((1, head.width("classes"))), rng).items():
        columns[name][:] = row
    total = columns[head.deciding_column].shape[1]
    priors = prior_boxes(head, size) if head.coded else np.zeros((3, total, 2))
    for image, objects in enumerate(images):
        boxes, scores = objects.boxes[:total], objects.scores[:total]
        if head.normalised:
            boxes = boxes / np.tile(head.fraction_size(size)[::-1], 2)
        anchors = _choose_anchors(head, boxes, priors, rng)
        encoded = _encode_scores(head, scores, rng)
        if head.box == "keypoints":
            encoded["keypoints"] = _encode_corners_as_keypoints(head, boxes, priors[:, anchors])
        else:
            encoded["box"] = _encode_boxes(head, boxes, priors[:, anchors])
            encoded["position"], encoded["size"] = encoded["box"][:, :2], encoded["box"][:, 2:]
        for name, table in columns.items():
            extra = rng.normal(size=(len(boxes), table.shape[2]))
            table[image, anchors] = encoded.get(name, extra)
    tensors = _write_columns(head, columns, like)
    if head.has("coefficients"):
        tensors.append(rng.standard_normal(like[-1].shape, np.float32))  # the prototypes
    return tensors


def _has_limited_reach(head: Head) -> bool:
    if not head.coded or head.box in ("distances", "keypoints"):
        return head.bins != 1
    return head.box_coding.centre != "linear" or "sigmoid" in head.box_coding.size


def _choose_anchors(head: Head, boxes: Array, priors: Array, rng: np.random.Generator) -> Array:
    total = priors.shape[1]
    if not _has_limited_reach(head):
        # Any anchor will do. The first and the last are where an offset goes wrong.
        return np.r_[0, total - 1, 1 + rng.permutation(max(total - 2, 0))][: len(boxes)]
    (xs, ys), (x_reach, y_reach) = priors[0].T.copy(), _REACH * priors[2].T.copy()
    free, anchors = np.ones(total, bool), []
    for box in boxes:
        x, y = convert_boxes(box, "xyxy", "cxcywh")[:2]
        near = np.flatnonzero(free & (abs(xs - x) < x_reach) & (abs(ys - y) < y_reach))
        near = rng.permutation(near if len(near) else np.flatnonzero(free))
        shares = _shares(head, box[None], priors[:, near])
        anchors.append(near[abs(shares - shares.clip(0.01, 0.99)).sum(1).argmin()])
        free[anchors[-1]] = False
    return np.array(anchors, int)


def _shares(head: Head, boxes: Array, priors: Array) -> Array:
    """What those codes must express that are limited to the range from 0 to 1; else 0.5."""
    centres, sizes, _ = priors
    if head.box == "distances":
        return _distances(boxes, centres, sizes) / (head.width("box") // 4 - 1)
    coding, (shift, growth) = head.box_coding, _shift_and_growth(head, boxes, priors)
    centre = {"linear": shift * 0 + 0.5, "sigmoid": shift + 0.5}.get(coding.centre, (shift + 1) / 2)
    sizes = {"sigmoid": growth, "squared-sigmoid": np.sqrt(growth) / 2}
    return np.hstack([centre, sizes.get(coding.size, growth * 0 + 0.5)])


def _shift_and_growth(head: Head, boxes: Array, priors: Array) -> tuple[Array, Array]:
    centres, sizes, steps = priors
    centre, size = np.hsplit(convert_boxes(boxes, "xyxy", "cxcywh"), 2)
    return (centre - centres) / (sizes if head.box_coding.unit == "prior" else steps), size / sizes


def _distances(boxes: Array, centres: Array, sizes: Array) -> Array:
    return np.hstack([(centres - boxes[:, :2]) / sizes, (boxes[:, 2:] - centres) / sizes])


def _encode_boxes(head: Head, boxes: Array, priors: Array) -> Array:
    if not head.coded:
        codes = convert_boxes(boxes, "xyxy", cast(BoxFormat, head.box))
    elif head.box == "distances":
        codes = _distances(boxes, *priors[:2])
    else:
        codes = _encode_centre_and_size(head, boxes, priors) * head.weights
    if head.y_first:
        codes = codes[:, [1, 0, 3, 2]]
    if (bins := head.width("box") // 4) == 1:
        return codes
    # The two bins around a distance share it.
    shares = 1 - abs(codes.clip(0, bins - 1)[..., None] - np.arange(bins))
    return np.log(shares.clip(_NEARLY_0)).reshape(-1, 4 * bins)


def _encode_corners_as_keypoints(head: Head, boxes: Array, priors: Array) -> Array:
    """The keypoints lie on the box's diagonal, from one corner to the other."""
    assert head.keypoints is not None
    places = np.linspace(boxes[:, :2], boxes[:, 2:], head.keypoints[0], axis=1)
    if head.priors:
        centres, sizes, steps = priors[:, :, None]
        origin = centres - (head.keypoint_origin == "cell") * head.priors.offset * steps
        offsets = (places - origin) / (steps if head.keypoint_unit == "step" else sizes)
        places = (offsets - head.keypoint_shift) / head.keypoint_gain
    points = np.zeros((len(boxes), *head.keypoints))
    points[..., :2] = places[..., ::-1] if head.y_first else places
    return points.reshape(len(boxes), head.width("keypoints"))


def _encode_centre_and_size(head: Head, boxes: Array, priors: Array) -> Array:
    coding, (shift, growth) = head.box_coding, _shift_and_growth(head, boxes, priors)
    limited = _shares(head, boxes, priors).clip(0, 1)
    centre, size = np.hsplit(limited if head.box_sigmoid_applied else _logit(limited), 2)
    centre = {"linear": shift, "tanh": centre / 2}.get(coding.centre, centre)
    return np.hstack([centre, {"exp": np.log(growth), "linear": growth}.get(coding.size, size)])


def _encode_scores(head: Head, scores: Array, rng: np.random.Generator) -> dict[Column, Array]:
    scores = scores ** (2 if head.square_root else 1)
    factor_power, class_power = head.powers
    background = {"first": 0, "last": -1}.get(head.background)
    if background is not None:
        # Objects of the background's class become its neighbour's, so that they still count.
        neighbour = 1 if background == 0 else -2
        scores[:, neighbour] = np.maximum(scores[:, neighbour], scores[:, background])
        scores[:, background] = 0
    encoded: dict[Column, Array] = {}
    for factor in filter(head.has, FACTORS):
        best = scores.max(1, keepdims=True)
        share = rng.uniform(best.clip(0.1, 1), 1)
        if head.shared_classes or (head.activation == "softmax" and background is None):
            share = np.where(best > 0, best, 1)  # the class's own score can only be 1
        values = (share * (best > 0)) ** (1 / factor_power)
        encoded[factor] = values if factor == "iou" else _unsquashed(head, values)
        scores = scores / share
    scores = scores ** (1 / class_power)
    if head.has("label"):
        best = _unsquashed(head, scores.max(1, keepdims=True))
        return encoded | {"score": best, "label": scores.argmax(1)[:, None]}
    if head.activation == "softmax":
        scores = scores / scores.sum(1, keepdims=True).clip(1)
    if background is not None:
        scores[:, background] = (1 - scores.sum(1)).clip(0)
    if head.activation == "softmax":
        return encoded | {"classes": np.log(scores.clip(_NEARLY_0)) + 3}
    return encoded | {"classes": _unsquashed(head, scores)}


def _unsquashed(head: Head, shares: Array) -> Array:
    return shares if head.activation == "none" else _logit(shares)


def _logit(shares: Array) -> Array:
    return np.log(shares.clip(_NEARLY_0)) - np.log((1 - shares).clip(_NEARLY_0))


def _write_columns(head: Head, columns: dict[Column, Array], like: Sequence[Array]) -> list[Array]:
    tensors, first = [], 0
    for level in head.by_level(like):
        for tensor, example in level:
            # Reading a tensor of positions shows where each entry of the table is stored.
            positions = np.arange(example.size).reshape(example.shape)
            places = head_table(head, tensor, positions)
            anchors = slice(first, first + places.shape[1])
            flat = np.ones(example.size, np.float32)
            for name, span in head.spans(tensor).items():
                if name == "classes" and head.shared_classes:
                    flat[places[..., span]] = -np.inf
                    np.maximum.at(flat, places[..., span], columns[name][:, anchors])
                elif name in columns:
                    flat[places[..., span]] = columns[name][:, anchors]
            tensors.append(flat.reshape(example.shape))
        first = anchors.stop
    return tensors
