"""Untrained detectors whose heads are built as exporters build them, from interchangeable parts."""

import numpy as np
import pytest

from onnxpost.graphs import Graph, ops
from onnxpost.graphs.core.value import quotient
from onnxpost.model.structure import all_names, rename
from onnxpost.rewrite.fusing import costs

CLASSES, BINS, CHANNELS = 3, 4, 6
STRIDES = (8, 16, 32)
DYNAMIC = ("batch", 3, "height", "width")


class Net:
    def __init__(self, shape=(1, 3, 64, 96), opset=17):
        self.graph, self.rng = Graph(opset), np.random.default_rng(0)
        self.image = self.graph.input("images", shape)
        self.batch = self.image.size(0)
        self.maps = []
        for stride in STRIDES:
            window = {"kernel_shape": [2, 2], "strides": [stride, stride]}
            pooled = self.graph.op("MaxPool", self.image - 0.5, **window)
            self.maps.append(silu(self.conv(pooled, CHANNELS)))

    def random(self, *shape, scale=1.0):
        return self.graph.constant(self.rng.normal(0, scale, shape))

    def conv(self, x, outputs, kernel=(3, 3), group=1, bias=True, **attributes):
        inputs = x.shape[1] // group
        weights = self.random(outputs, inputs, *kernel, scale=2 / np.sqrt(inputs * np.prod(kernel)))
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [side // 2 for side in kernel] * 2)
        biases = [self.random(outputs, scale=0.3)] if bias else []
        return self.graph.op("Conv", x, weights, *biases, group=group, **attributes)

    def finish(self, **outputs):
        for name, value in outputs.items():
            self.graph.output(name, value)
        model = self.graph.to_model()
        model.metadata_props.add(key="imgsz", value="[64, 96]")
        rename(model.graph, {n: n.replace("onnxpost", "net") for n in all_names(model.graph)})
        for node in model.graph.node:
            node.name = node.name.replace("onnxpost", "net")
        return model


def silu(x):
    return x * ops.sigmoid(x)


def tower(net, x):
    return silu(net.conv(silu(net.conv(x, CHANNELS)), CHANNELS))


def _batch_norm(net, x):
    scale, shift, mean = (net.random(CHANNELS) for _ in range(3))
    variance = net.graph.constant(np.linspace(0.5, 2, CHANNELS))
    return net.graph.op("BatchNormalization", net.conv(x, CHANNELS), scale, shift, mean, variance)


def _hard_swish(x):
    return x * ops.clip(x + 3, 0, 6) / 6


def _split_and_join(net, x):
    kept, changed = ops.split(net.conv(x, CHANNELS), [2, 4], 1)
    return net.conv(ops.concat([net.conv(changed, 3), x[:, ::2], kept], 1), CHANNELS)


# Box branches that fusing passes wholly.
BRANCHES = {
    "two 3x3": tower,
    "depthwise 5x5": lambda net, x: _hard_swish(net.conv(tower(net, x), 6, (5, 5), group=6)),
    "grouped": lambda net, x: net.conv(net.conv(x, 8, (1, 1), group=2), 12, group=4, bias=False),
    "dilated": lambda net, x: net.conv(net.conv(x, 5), 5, dilations=[2, 3], pads=[2, 3, 2, 3]),
    "1x3 then 3x1": lambda net, x: net.conv(ops.relu(net.conv(x, 5, (1, 3))), 5, (3, 1)),
    "lopsided pads": lambda net, x: net.conv(net.conv(x, 5), 5, (2, 3), pads=[1, 0, 0, 2]),
    "same upper": lambda net, x: net.conv(net.conv(x, 5), 5, (2, 4), auto_pad="SAME_UPPER"),
    "same lower": lambda net, x: net.conv(net.conv(x, 5), 5, (4, 2), auto_pad="SAME_LOWER"),
    "residual": lambda net, x: net.conv((y := net.conv(x, CHANNELS)) + tower(net, y) + x, 5),
    "batch norm": lambda net, x: net.conv(_batch_norm(net, x), 5),
    "prelu": lambda net, x: net.conv(net.graph.op("PRelu", net.conv(x, 5), net.random(5, 1, 1)), 5),
    "split and join": _split_and_join,
}


def centres(net, x):
    """[2, H * W], from the size of the map `x`."""
    height, width = x.size(2), x.size(3)
    across, down = ops.arange(net.graph, width)[None], ops.arange(net.graph, height)[:, None]
    planes = [ops.broadcast_to(each, 1, height, width) for each in (across, down)]
    return ops.concat(planes).astype(np.float32).reshape(2, -1) + 0.5


def distribution_head(net, *parts, **named):
    """YOLOv8's."""
    return net.finish(output0=_decoded(net, *parts, **named))


def end_to_end_head(net, k=50):
    """YOLOv10's: the best k anchors, then the best k of their pairs with a class."""
    boxes, scores = ops.split(_decoded(net).transpose(0, 2, 1), [4, CLASSES])
    k = ops.least(k, sum(x.size(2) * x.size(3) for x in net.maps))
    _, anchors = ops.top_k(ops.reduce_max(scores, 2), k)

    def take(rows, positions):
        repeats = net.graph.pack([1, 1, rows.shape[2]])
        return ops.take_along(rows, net.graph.op("Tile", positions[..., None], repeats), 1)

    best, pairs = ops.top_k(net.graph.op("Flatten", take(scores, anchors)), k)
    labels = net.graph.op("Mod", pairs, pairs.like(CLASSES)).astype(np.float32)
    rows = take(take(boxes, anchors), quotient(pairs, CLASSES))
    return net.finish(output0=ops.concat([rows, best[..., None], labels[..., None]], 2))


def _decoded(net, branch=tower, joined=False, expectation="conv", after=lambda x: x):
    """Older exporters have boxes and classes `joined` in one map."""
    boxes = [net.conv(branch(net, x), 4 * BINS, (1, 1)) for x in net.maps]
    logits = [net.conv(tower(net, x), CLASSES, (1, 1)) - 2 for x in net.maps]

    def flatten(maps):
        return ops.concat([x.reshape(x.size(0), x.shape[1], -1) for x in maps], 2)

    sized = (
        [ops.concat(pair, 1) for pair in zip(boxes, logits, strict=True)] if joined else net.maps
    )
    if joined:
        box, logit = ops.split(flatten(sized), [4 * BINS, CLASSES], 1)
    else:
        box, logit = flatten(boxes), flatten(logits)
    bins = ops.softmax(box.reshape(box.size(0), 4, BINS, -1).transpose(0, 1, 3, 2))
    steps = net.graph.constant(np.arange(BINS))
    if expectation == "conv":
        sides = net.graph.op("Conv", bins.transpose(0, 3, 1, 2), steps.reshape(1, BINS, 1, 1))
        sides = sides.squeeze(1)
    else:
        sides = bins @ steps if expectation == "matmul" else ops.reduce_sum(bins * steps, 3)
    points = ops.concat([centres(net, x) for x in sized], 1)
    strides = ops.concat(
        [
            ops.full(net.graph, [x.size(2) * x.size(3)], s)
            for x, s in zip(sized, STRIDES, strict=True)
        ]
    )
    sides = after(sides)
    start, end = points - sides[:, :2], points + sides[:, 2:]
    box = ops.concat([(start + end) / 2, end - start], 1) * strides
    output = ops.concat([box, ops.sigmoid(logit)], 1)
    return output.shaped(net.image.shape[0], 4 + CLASSES, None)


def anchor_head(net):
    """YOLOv5's: one convolution for all columns of three anchors."""
    levels = []
    for x, stride in zip(net.maps, STRIDES, strict=True):
        raw = net.conv(tower(net, x), 3 * (5 + CLASSES), (1, 1))
        sizes = raw.size(2), raw.size(3)
        y = ops.sigmoid(raw.reshape(net.batch, 3, 5 + CLASSES, *sizes).transpose(0, 1, 3, 4, 2))
        centre = (y[..., :2] * 2 - 1 + centres(net, raw).transpose().reshape(*sizes, 2)) * stride
        size = net.graph.op("Pow", y[..., 2:4] * 2, y.like(2)) * abs(net.random(3, 1, 1, 2) * 30)
        levels.append(ops.concat([centre, size, y[..., 4:]], 4).reshape(net.batch, -1, 5 + CLASSES))
    return net.finish(output0=ops.concat(levels, 1))


def prior_head(net):
    """SSD's: the priors of a cell lie side by side, and the classes share a softmax."""

    def rows(width):
        maps = [net.conv(x, 2 * width).transpose(0, 2, 3, 1) for x in net.maps]
        return ops.concat([x.reshape(net.batch, -1, width) for x in maps], 1)

    start, growth = ops.split(rows(4), [2, 2])
    start = start * 20 + 40
    corners = ops.concat([start, start + ops.exp(growth * 0.2) * 20], 2)
    return net.finish(boxes=corners, scores=ops.softmax(rows(CLASSES)))


@pytest.fixture(scope="module", autouse=True)
def however_small():
    """These detectors are too small for fusing to pay, unless a node is said to cost nothing.

    They are untrained too, so their heads are not tested on pictures.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "NODE", 0)
        patch.setattr("onnxpost.heads.facts.FEWEST_LAYERS", 1000)
        yield
