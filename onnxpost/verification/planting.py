"""Writing objects into a head's tensors: decoding, backwards."""

from collections.abc import Sequence

import numpy as np

from onnxpost.heads.spec import Column, Head
from onnxpost.reference.arrays import Array
from onnxpost.reference.boxes import convert_boxes
from onnxpost.reference.head import as_table, read_columns
from onnxpost.verification.trials import Objects


def plant(
    head: Head, like: Sequence[Array], images: Sequence[Objects], size: tuple[int, int]
) -> list[Array]:
    """Tensors shaped `like` these, in which each image of the batch holds only its objects."""
    columns = {name: np.zeros_like(table) for name, table in read_columns(head, like).items()}
    rng = np.random.default_rng(0)
    total = columns["box"].shape[1]
    for image, objects in enumerate(images):
        count = min(len(objects.boxes), total)
        # The first and the last anchor come first: they are where an offset goes wrong.
        anchors = np.r_[0, total - 1, 1 + rng.permutation(max(total - 2, 0))][:count]
        encoded = _encode(head, Objects(objects.boxes[:count], objects.scores[:count]), rng)
        for name, table in columns.items():
            extra = rng.normal(size=(count, table.shape[2]))
            table[image, anchors] = encoded.get(name, extra)
    prototypes = (
        [rng.standard_normal(like[-1].shape, np.float32)] if "coefficients" in columns else []
    )
    return _write_columns(head, columns, like) + prototypes


def _encode(head: Head, objects: Objects, rng: np.random.Generator) -> dict[Column, Array]:
    best = objects.scores.max(1, keepdims=True)
    objectness = rng.uniform(np.maximum(best, 0.1), 1) if head.has("objectness") else np.ones(1)
    return {
        "box": convert_boxes(objects.boxes, "xyxy", head.box),
        "objectness": objectness,
        "classes": objects.scores / objectness,
    }


def _write_columns(head: Head, columns: dict[Column, Array], like: Sequence[Array]) -> list[Array]:
    tensors, first = [], 0
    for level in head.by_level(like):
        for tensor, example in level:
            # Reading a tensor of positions shows where each entry of the table is stored.
            positions = np.arange(example.size).reshape(example.shape)
            places = as_table(positions, tensor.axes, head.row_width(tensor))
            anchors = slice(first, first + places.shape[1])
            flat = np.empty(example.size, np.float32)
            flat[places] = np.concatenate([columns[name][:, anchors] for name in tensor.columns], 2)
            tensors.append(flat.reshape(example.shape))
        first = anchors.stop
    return tensors
