"""Tiny untrained networks for `chain`."""

import numpy as np

from onnxpost.graphs import Graph


def backbone(
    opset=17, shape=("B", 3, "H", "W"), channels=8, rpn=(3, 12), strides=(4, 8, 16, 32, 64), maps=4
):
    """Feature maps on the first `maps` levels, and maps of `rpn` channels on all."""
    graph, rng = Graph(opset), np.random.default_rng(0)
    image = graph.input("image", shape)
    for level, stride in enumerate(strides):
        kinds = dict(zip("od", rpn, strict=False))
        for kind, width in ({"f": channels} | kinds if level < maps else kinds).items():
            weights = graph.constant(rng.normal(0, 0.1, (width, 3, 3, 3)))
            cells = graph.op("Conv", image, weights, strides=[stride] * 2, pads=[1] * 4)
            graph.output(f"{kind}{level}", cells)
    return graph.to_model()


def box_head(opset=17, shape=("R", 8, 7, 7), widths=(5, 20), names=("scores", "boxes"), **form):
    """`frozen` fixes the number of regions inside too; `last` is an operator after the logits."""
    graph, rng = Graph(opset), np.random.default_rng(1)
    regions = graph.input("image", shape, form.get("dtype", np.float32))
    flat = regions.reshape(shape[0] if form.get("frozen") else -1, int(np.prod(shape[1:])))
    for name, width in zip(names, widths, strict=True):
        answer = flat @ rng.normal(0, 0.3, (flat.shape[1], width))
        last = name == "scores" and form.get("last")
        graph.output(name, graph.op(last, answer) if last else answer)
    return graph.to_model()


def mask_head(opset=17, shape=("R", 8, 14, 14), classes=5):
    graph, rng = Graph(opset), np.random.default_rng(2)
    weights = graph.constant(rng.normal(size=(shape[1], classes, 2, 2)))
    graph.output(
        "masks", graph.op("ConvTranspose", graph.input("x", shape), weights, strides=[2, 2])
    )
    return graph.to_model()
