"""Tiny networks that behave on noise as a trained detector with a given head does."""

import numpy as np

from onnxpost.graphs import Graph, ops
from onnxpost.heads import HEADS
from onnxpost.heads.families import family
from onnxpost.spec.head import ACTIVATED_COLUMNS


def form(name, index=0, axes=None):
    """One of the forms of a name, perhaps with other axes."""
    head = [each for each in family(name) if each.name == name][index]
    return head.replace(tensors=[each.replace(axes=axes or each.axes) for each in head.tensors])


def fitted(head, classes=3, strides=(8, 16, 32)):
    """A head, or the usual one of a name, with nothing left to read from a model."""
    head = HEADS[head] if isinstance(head, str) else head
    if priors := head.priors:
        own = strides[-len(priors.sizes) :] if priors.sizes and strides else strides
        priors = priors.replace(strides=priors.strides or own)
    bins = head.bins or (16 if head.name.startswith("yolo") else 8)
    keypoints = (
        (head.keypoints or (5, 3 if "yolov8" in head.name else 2))
        if head.has("keypoints")
        else None
    )
    return head.replace(num_classes=classes, priors=priors, bins=bins, keypoints=keypoints)


def _centres(head, column):
    """The mean of each of a group's columns, before any activation."""
    width = head.width(column)
    if column == "box" and not head.coded:
        box = np.array([40, 50, 70, 90] if head.box == "xyxy" else [60, 70, 20, 30])
        return box / 100 if head.normalised else box
    if column == "box" and head.name == "rtmdet":  # in pixels
        return np.full(width, 30)
    if column == "box":
        return np.full(width, 1.5 if head.box == "distances" else -0.1)
    if column == "classes" and head.background != "none":
        return np.where(np.arange(width) == (head.background == "last") * (width - 1), 6, -1)
    if column == "keypoints" and not head.coded:
        return np.resize([60, 70, 0.5][: head.keypoints[1]], width)
    if column == "classes" and head.has("objectness"):
        return np.full(width, -3)
    return np.full(width, -5 if column in ACTIVATED_COLUMNS else 0)


def _level(head, tensor, image, stride, per_cell, rng):
    """[B, priors, rows, columns, width]."""
    graph, width = image.graph, head.row_width(tensor)
    gain = 0.02 if head.normalised and "box" in tensor.columns else 0.1
    weights = graph.constant(rng.normal(0, gain, (per_cell * width, 3, 1, 1)))
    bias = np.tile(np.concatenate([_centres(head, c) for c in tensor.columns]), per_cell)
    if head.priors.sides == "pooled":  # a side of (length + 1) // stride
        image = graph.op("AveragePool", image, kernel_shape=[stride - 1] * 2)
    maps = graph.op("Conv", image, weights, graph.constant(bias), strides=[stride] * 2)
    maps = maps.reshape(maps.size(0), per_cell, width, maps.size(2), maps.size(3))
    groups = ops.split(maps.transpose(0, 1, 3, 4, 2), [*map(head.width, tensor.columns)])
    for at, column in enumerate(tensor.columns):
        if column in ACTIVATED_COLUMNS and head.activation == "none":
            groups[at] = (ops.sigmoid if head.background == "none" else ops.softmax)(groups[at])
        elif column == "unused":
            groups[at] = groups[at] * 0 + 1
    return ops.concat(groups, 4)


def _arranged(head, tensor, level):
    batch, priors, rows, columns, width = map(level.size, range(5))
    if tensor.axes == "BAHWC":
        return level
    if tensor.axes == "BANC":
        return level.reshape(batch, priors, -1, width)
    if tensor.axes == "BHWAC":
        return level.transpose(0, 2, 3, 1, 4)
    if tensor.axes == "BCHW":
        return level.transpose(0, 1, 4, 2, 3).reshape(batch, priors * width, rows, columns)
    level = level if head.prior_by_prior else level.transpose(0, 2, 3, 1, 4)
    if tensor.axes == "BHWC":
        return level.reshape(batch, rows, columns, priors * width)
    flat = level.reshape(-1, width) if tensor.axes == "NC" else level.reshape(batch, -1, width)
    return flat.transpose(0, 2, 1) if tensor.axes == "BCN" else flat


def network(head, size=(96, 160), *, joined=False, batch=1, opset=17, shuffled=True):
    """Its outputs, t0, t1, ... in the head's order, are declared in another order."""
    graph, rng, outputs = Graph(opset), np.random.default_rng(0), []
    image = graph.input("image", [batch, 3, *size])
    for stride, shapes in head.priors.levels:
        for tensor in head.tensors:
            level = _level(head, tensor, image, stride, len(shapes), rng)
            outputs.append(_arranged(head, tensor, level))
            if head.shared_classes:  # only the first prior's classes are kept
                kept = np.unique(head.unshared(tensor), return_index=True)[1]
                outputs[-1] = outputs[-1].take(kept, tensor.axes.index("C"))
    if joined:
        count = len(head.tensors)
        outputs = [
            ops.concat(outputs[at::count], tensor.axes.index("N"))
            for at, tensor in enumerate(head.tensors)
        ]
    if head.has("coefficients"):
        weights = graph.constant(rng.normal(size=(head.coefficients, 3, 1, 1)))
        outputs.append(graph.op("Conv", image, weights, strides=[4, 4]))
    for at in rng.permutation(len(outputs)) if shuffled else range(len(outputs)):
        graph.output(f"t{at}", outputs[at])
    model = graph.to_model()
    for node in model.graph.node:  # as an exporter would name them
        node.name = node.name.replace("onnxpost", "base")
    return model
