"""The bundled detector with NMS appended, in the forms that exporters give it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from onnxpost.scenes import generate_scene
from tests.support.helpers import SHAPES

SIDE = 160
KNOWN = {"channels": "rgb", "mean": (0, 0, 0), "std": (255, 255, 255)}  # spares testing them
# Each form may read `centred` and `corners` [1, N, 4], and `classes` [1, N, 3].
_START = """
    rows = Transpose<perm=[0,2,1]>(raw)
    centred = Slice(rows, i0, i4, i2)
    classes = Slice(rows, i4, i7, i2)
    centres = Slice(rows, i0, i2, i2)
    sizes = Slice(rows, i2, i4, i2)
    halves = Mul(sizes, half)
    low = Sub(centres, halves)
    high = Add(centres, halves)
    corners = Concat<axis=2>(low, high)
    by_class = Transpose<perm=[0,2,1]>(classes)
"""
_CONSTANTS = {
    **{f"i{number}": [number] for number in (0, 1, 2, 3, 4, 5, 6, 7, 20, 50, 200)},
    "zero": 0,
    "one": 1,
    "two": 2,
    "last": [-1],
    "all": [2**63 - 1],
    "i01": [0, 1],
    "i02": [0, 2],
    "yx": [1, 0, 3, 2],
    "i222": [2, 2, 2],
    "as_rows": [-1, 4],
    "per_class": [1, 1, 3, 1],
    "nothing": 0.0,
    "half": 0.5,
    "unit": 1.0,
    "side": 160.0,
    "apart": 4096.0,
    "score": 0.3,
    "iou": 0.45,
    "pad": [10.0, 0.0],
}
# Parts that several forms share. The first gives each anchor's best class, as columns [1, N, 1].
BEST = """
    best = ReduceMax<axes=[2]>(classes)
    label = ArgMax<axis=2>(classes)
    cf = Cast<to=1>(label)
    best_by_class = Transpose<perm=[0,2,1]>(best)
"""
# From boxes `b` [n, 4], scores `s` [n] and labels `cf` [n, 1] to the inputs of one NMS.
_APART = """
    offset = Mul(cf, {})
    moved = Add(b, offset)
    nb = Unsqueeze(moved, i0)
    ns = Unsqueeze(s, i01)
"""
PICKS = """
    picks = NonMaxSuppression(corners, by_class, i20, iou, score)
    at = Gather<axis=1>(picks, i02)
    kb = GatherND(corners, at)
    ks = GatherND(by_class, picks)
    kc = Gather<axis=1>(picks, one)
"""
# The boxes `b` and scores `s` of the anchors `first`, which have the best scores.
BEST_ANCHORS = """
    best = ReduceMax<axes=[0,2], keepdims=0>(classes)
    top, first = TopK(best, {})
    b = Gather<axis=1>(corners, first)
    s = Gather<axis=2>(by_class, first)
"""
# The outputs, the nodes, and the options that the form stands for besides score 0.3 and IoU 0.45.
FORMS = {
    "filtered, with class offsets": (
        "out",
        f"""
        best = ReduceMax<axes=[2], keepdims=0>(classes)
        label = ArgMax<axis=2, keepdims=0>(classes)
        passes = Greater(best, score)
        where = NonZero(passes)
        at = Transpose(where)
        b = GatherND(corners, at)
        s = GatherND(best, at)
        c = GatherND(label, at)
        c1 = Unsqueeze(c, i1)
        cf = Cast<to=1>(c1)
        {_APART.format("apart")}
        picks = NonMaxSuppression(nb, ns, all, iou)
        every = Gather<axis=1>(picks, two)
        keep = Slice(every, i0, i20, i0)
        kb = Gather(b, keep)
        ks = Gather(s, keep)
        ks1 = Unsqueeze(ks, i1)
        kc = Gather(cf, keep)
        out = Concat<axis=1>(kb, ks1, kc)
        """,
        {"max_det": 20},
    ),
    "agnostic, as YOLOv7's end2end without offsets": (
        "out",
        f"""
        {BEST}
        picks = NonMaxSuppression(corners, best_by_class, i50, iou, score)
        at = Gather<axis=1>(picks, i02)
        kb = GatherND(corners, at)
        ks = GatherND(best, at)
        kl = GatherND(label, at)
        kc = Cast<to=1>(kl)
        image = Gather<axis=1>(picks, i0)
        ki = Cast<to=1>(image)
        out = Concat<axis=1>(ki, kb, kc, ks)
        """,
        {"max_det": 50, "agnostic": True},
    ),
    "one table of boxes, scores and labels": (
        "out",
        f"""
        {BEST}
        joined = Concat<axis=2>(corners, best, cf)
        flat = Squeeze(joined, i0)
        own = Slice(flat, i4, i5, i1)
        each = Squeeze(own, i1)
        passes = Greater(each, score)
        table = Compress<axis=0>(flat, passes)
        b = Slice(table, i0, i4, i1)
        s = Slice(table, i4, i5, i1)
        c = Slice(table, i5, i6, i1)
        offset = Mul(c, apart)
        moved = Add(b, offset)
        nb = Unsqueeze(moved, i0)
        st = Transpose(s)
        ns = Unsqueeze(st, i0)
        picks = NonMaxSuppression(nb, ns, i50, iou)
        keep = Gather<axis=1>(picks, two)
        out = Gather(table, keep)
        """,
        {"max_det": 50},
    ),
    "y first, from 0 to 1": (
        "kb, ks",
        "swapped = Gather<axis=2>(corners, yx) b = Div(swapped, side)"
        + PICKS.replace("corners", "b"),
        {"max_det": 60, "multi_label": True},
    ),
    "indices only": (
        "picks",
        "picks = NonMaxSuppression<center_point_box=1>(centred, by_class, i20, iou, score)",
        {"max_det": 60, "multi_label": True},
    ),
    "decoded after the top k": (
        "kb, ks, kc",
        f"""
        flat = Reshape(classes, last)
        s, at = TopK(flat, i200)
        anchor = Div(at, i3)
        c = Mod(at, i3)
        table = Reshape(centred, as_rows)
        some = Gather(table, anchor)
        xy = Slice(some, i0, i2, i1)
        wh = Slice(some, i2, i4, i1)
        h = Mul(wh, half)
        x1y1 = Sub(xy, h)
        x2y2 = Add(xy, h)
        b = Concat<axis=1>(x1y1, x2y2)
        c1 = Unsqueeze(c, i1)
        cf = Cast<to=1>(c1)
        {_APART.format("side")}
        picks = NonMaxSuppression(nb, ns, i50, iou, score)
        keep = Gather<axis=1>(picks, two)
        kb = Gather(b, keep)
        ks = Gather(s, keep)
        kc = Gather(c, keep)
        """,
        {"max_det": 50, "multi_label": True, "top_k": 200},
    ),
    "PaddleDetection": (
        "out, count",
        """
        twice = Concat<axis=1>(scale_factor, scale_factor)
        factors = Gather<axis=1>(twice, yx)
        b = Div(corners, factors)
        x1, y1, x2, y2 = Split<axis=2>(b)
        x3 = Add(x2, unit)
        y3 = Add(y2, unit)
        nb = Concat<axis=2>(x1, y1, x3, y3)
        picks = NonMaxSuppression(nb, by_class, i200, iou, score)
        c = Gather<axis=1>(picks, one)
        anchor = Gather<axis=1>(picks, two)
        s = GatherND(by_class, picks)
        n = Shape(s)
        both = Concat<axis=0>(n, i50)
        count = ReduceMin(both)
        top, order = TopK(s, count)
        keep = Gather(anchor, order)
        kl = Gather(c, order)
        kf = Cast<to=1>(kl)
        kc = Unsqueeze(kf, i02)
        ks = Unsqueeze(top, i02)
        kb = Gather<axis=1>(b, keep)
        all_ = Concat<axis=2>(kc, ks, kb)
        out = Squeeze(all_, i0)
        """,
        {"max_det": 50, "multi_label": True, "plus_one": True},
    ),
    "EfficientNMS_TRT": (
        "n, kb, ks, kc",
        """
        n, kb, ks, kc = TRT.EfficientNMS_TRT<score_threshold=0.3, iou_threshold=0.45,
            max_output_boxes=50, box_coding=1, background_class=[-1], plugin_version="1"
        >(centred, classes)
        """,
        {"max_det": 50, "multi_label": True},
    ),
    "BatchedNMS_TRT": (
        "n, kb, ks, kc",
        """
        fractions = Div(corners, side)
        b = Unsqueeze(fractions, i2)
        n, kb, ks, kc = BatchedNMS_TRT<scoreThreshold=0.3, iouThreshold=0.45, topK=200,
            keepTopK=50, backgroundLabelId=-1, isNormalized=1, clipBoxes=0>(b, classes)
        """,
        {"max_det": 50, "multi_label": True, "top_k": 200, "top_k_per": "class"},
    ),
}
FILTERED = FORMS["filtered, with class offsets"][:2]
# As onnxruntime-extensions does it: boxes are moved and scaled after they have joined their scores.
RESCALED = """
    picks = NonMaxSuppression<center_point_box=1>(centred, by_class, i20, iou, score)
    at = Gather<axis=1>(picks, i02)
    kb = GatherND(centred, at)
    s = GatherND(by_class, picks)
    ks = Unsqueeze(s, i1)
    c = Gather<axis=1>(picks, i1)
    kc = Cast<to=1>(c)
    joined = Concat<axis=1>(kb, ks, kc)
    xy, wh, rest = Split<axis=1>(joined, i222)
    moved = Sub(xy, pad)
    b = Concat<axis=1>(moved, wh)
    scaled = Div(b, half)
    out = Concat<axis=1>(scaled, rest)
"""


def bare():
    """The bundled detector for one image of a fixed size."""
    model = onnx.load(SHAPES)
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info(model.graph.input[0].name, 1, [1, 3, SIDE, SIDE])
    )
    return model


def with_nms(outputs, nodes, model=None):
    model = model or bare()
    graph = model.graph
    nms = parser.parse_graph(f"nms (float raw) => (float raw) {{ {_START} {nodes} }}").node
    nms[0].input[0] = graph.output[0].name
    graph.node.extend(nms)
    for name, value in _CONSTANTS.items():
        array = np.array(value, np.float32 if np.array(value).dtype.kind == "f" else np.int64)
        graph.initializer.append(numpy_helper.from_array(array, name))
    if "scale_factor" in nodes:
        graph.input.append(helper.make_tensor_value_info("scale_factor", 1, [1, 2]))
    if "image_shape" in nodes:
        graph.input.append(helper.make_tensor_value_info("image_shape", 1, [1, 2]))
    if "TRT." in nodes:
        model.opset_import.append(helper.make_opsetid("TRT", 1))
    declared = parser.parse_graph(f"nms () => ({outputs}) {{}}").output
    del graph.output[:]
    graph.output.extend(declared)
    return model


def scene(seed=3):
    return generate_scene(seed, SIDE).image
