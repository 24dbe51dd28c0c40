"""Writing objects into a head's tensors: decoding, backwards."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.decode.coders import read_columns
from onnxpost.reference.decode.priors import prior_boxes
from onnxpost.reference.decode.tables import as_table
from onnxpost.reference.geometry.boxes import convert_boxes
from onnxpost.spec.conventions import BoxFormat
from onnxpost.spec.head import FACTORS, Column, Head
from onnxpost.verification.synthetic.cases import Objects

_NEARLY_0 = 1e-12  # stands for 0 where a logarithm is taken
_REACH = 2  # cells from an object's centre, within which its anchor is sought


def encode_objects(
    head: Head, like: Sequence[Array], images: Sequence[Objects], size: tuple[int, int]
) -> list[Array]:
    """Tensors shaped `like` these, in which each image of the batch holds only its objects.

    A box that no free anchor can express is planted as nearly as one can.
    """
    columns = {name: np.zeros_like(table) for name, table in read_columns(head, like).items()}
    rng = np.random.default_rng(0)
    for name, row in _encode_scores(head, np.zeros((1, head.width("classes"))), rng).items():
        columns[name][:] = row
    total = columns["box"].shape[1]
    priors = prior_boxes(head, size) if head.coded else np.zeros((3, total, 2))
    for image, objects in enumerate(images):
        boxes, scores = objects.boxes[:total], objects.scores[:total]
        if head.normalised:
            boxes = boxes / np.tile((head.input_size or size)[::-1], 2)
        anchors = _choose_anchors(head, boxes, priors, rng)
        encoded = _encode_scores(head, scores, rng)
        encoded["box"] = _encode_boxes(head, boxes, priors[:, anchors])
        for name, table in columns.items():
            extra = rng.normal(size=(len(boxes), table.shape[2]))
            table[image, anchors] = encoded.get(name, extra)
    prototypes = (
        [rng.standard_normal(like[-1].shape, np.float32)] if "coefficients" in columns else []
    )
    return _write_columns(head, columns, like) + prototypes


def _choose_anchors(head: Head, boxes: Array, priors: Array, rng: np.random.Generator) -> Array:
    total = priors.shape[1]
    if head.box not in ("yolov3", "yolov5") and head.bins == 1:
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
    """For codes of limited range: what they must express, where 0 to 1 is possible."""
    centres, sizes, steps = priors
    if head.box == "distances":
        return _distances(boxes, centres, sizes) / (head.width("box") // 4 - 1)
    centre, size = np.hsplit(convert_boxes(boxes, "xyxy", "cxcywh"), 2)
    if head.box == "yolov3":
        return (centre - centres) / steps + 0.5
    return np.hstack([(centre - centres) / steps + 1, np.sqrt(size / sizes)]) / 2


def _distances(boxes: Array, centres: Array, sizes: Array) -> Array:
    return np.hstack([(centres - boxes[:, :2]) / sizes, (boxes[:, 2:] - centres) / sizes])


def _encode_boxes(head: Head, boxes: Array, priors: Array) -> Array:
    if not head.coded:
        return convert_boxes(boxes, "xyxy", cast(BoxFormat, head.box))
    centres, sizes, _ = priors
    if head.box == "distances":
        distances, bins = _distances(boxes, centres, sizes), head.width("box") // 4
        if bins == 1:
            return distances
        # The two bins around a distance share it.
        shares = 1 - abs(distances.clip(0, bins - 1)[..., None] - np.arange(bins))
        return np.log(shares.clip(_NEARLY_0)).reshape(-1, 4 * bins)
    centre, size = np.hsplit(convert_boxes(boxes, "xyxy", "cxcywh"), 2)
    if head.box == "deltas":
        return np.hstack([(centre - centres) / sizes, np.log(size / sizes)]) * head.weights
    squashed = _unsquashed(head, _shares(head, boxes, priors).clip(0, 1))
    return squashed if head.box == "yolov5" else np.hstack([squashed, np.log(size / sizes)])


def _encode_scores(head: Head, scores: Array, rng: np.random.Generator) -> dict[Column, Array]:
    scores = scores ** (1 + head.square_root)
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
        encoded[factor], scores = _unsquashed(head, share * (best > 0)), scores / share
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
    if head.activation == "none":
        return shares
    return np.log(shares.clip(_NEARLY_0)) - np.log((1 - shares).clip(_NEARLY_0))


def _write_columns(head: Head, columns: dict[Column, Array], like: Sequence[Array]) -> list[Array]:
    tensors, first = [], 0
    for level in head.by_level(like):
        for tensor, example in level:
            # Reading a tensor of positions shows where each entry of the table is stored.
            positions = np.arange(example.size).reshape(example.shape)
            places = as_table(positions, tensor.axes, head.row_width(tensor))
            anchors = slice(first, first + places.shape[1])
            flat = np.ones(example.size, np.float32)
            for name, span in head.spans(tensor).items():
                if name in columns:
                    flat[places[..., span]] = columns[name][:, anchors]
            tensors.append(flat.reshape(example.shape))
        first = anchors.stop
    return tensors
