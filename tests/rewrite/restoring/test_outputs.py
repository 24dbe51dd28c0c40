"""Every output of a model whose NMS is replaced is carried over, or named in a refusal."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.check.verification.checks.swap import check_swap
from onnxpost.check.verification.report import Verification
from onnxpost.model.interface import image_input
from onnxpost.rewrite.restoring import restore
from onnxpost.spec.recipe import read_recipe
from onnxpost.workflows.attach import attach_and_report
from tests.rewrite.restoring.forms import (
    BEST,
    BEST_ANCHORS,
    FILTERED,
    FORMS,
    KNOWN,
    PICKS,
    RESCALED,
    bare,
    scene,
    with_nms,
)
from tests.support.helpers import SHAPES, session

# As TensorFlow has it: y first, from 0 to 1, a background column, and a Loop over the images.
IN_LOOP = """
    swapped = Gather<axis=2>(corners, yx)
    b = Div(swapped, side)
    first = Slice(classes, i0, i1, i2)
    ground = Sub(unit, first)
    whole = Concat<axis=2>(ground, classes)
    go = Less(zero, one)
    kb, ks, kc = Loop(one, go)<body = trip (int64 i, bool more) => (bool again, ob, os, oc) {
        again = Identity(more)
        own = Slice(whole, i1, i4, i2)
        s = Transpose<perm=[0,2,1]>(own)
        picks = NonMaxSuppression(b, s, i20, iou, score)
        anchor = Gather<axis=1>(picks, two)
        table = Gather(b, i)
        ob = Gather(table, anchor)
        os = GatherND(s, picks)
        c = Gather<axis=1>(picks, one)
        oc = Add(c, one)
    }>
"""
BATCHED = """<scoreThreshold=0.3, iouThreshold=0.45, topK=200, keepTopK=50, isNormalized=1,
    clipBoxes=0, backgroundLabelId={}>"""
MMDEPLOY = "<score_threshold=0.3, iou_threshold=0.45, keep_topk=50, clip_boxes=0>"


def run(model, seeds=(3,)):
    image = image_input(model)
    feeds = [image.feed(scene(seed) / 255) for seed in seeds]
    return session(model)(**{n: np.concatenate([f[n][:1] for f in feeds]) for n in feeds[0]})


def rows(model, **options):
    """Boxes, scores and labels, as the model gives them."""
    found = run(onnxpost.attach(model, verify=False, **KNOWN, **options))
    check_swap(restore(model), report := Verification())
    assert not report.faults
    table = np.dstack([found["boxes"], found["scores"], found["labels"]])
    return table[0, : found["count"][0]]


@pytest.fixture(scope="module")
def expected():
    found = rows(bare(), score=0.3, iou=0.45, multi_label=True)
    assert set(found[:, 5]) == {0, 1, 2}
    return found


@pytest.mark.parametrize(
    "form",
    [
        FILTERED,
        FORMS["agnostic, as YOLOv7's end2end without offsets"][:2],
        FORMS["PaddleDetection"][:2],
        ("out", RESCALED),
        ("kb, ks, kc, picks", PICKS),
        ("kb, ks, kc, float[1,N,4] whole", IN_LOOP),
        ("kb, ks, kc, float[1,1,160,160] lanes", PICKS + "lanes = ReduceMean<axes=[1]>(images)"),
    ],
    ids=["rows", "YOLOv7", "Paddle", "rescaled", "indices", "TensorFlow", "another output"],
)
def test_the_original_layout_gives_what_the_old_model_gave(form):
    model = with_nms(*form)
    old, new = run(model), run(onnxpost.attach(model, layout="original", **KNOWN))
    assert list(new) == list(old)
    assert max(each.size for each in old.values()) > 12
    for name in old:
        assert (new[name].dtype, new[name].shape) == (old[name].dtype, old[name].shape)
        # Ours come best first, and some old ones class by class.
        a, b = (np.atleast_1d(each[name].squeeze()).tolist() for each in (old, new))
        np.testing.assert_allclose(sorted(b), sorted(a), atol=1e-4)


def test_the_original_layout_takes_a_batch_and_new_settings_and_is_attached_to_again():
    model = with_nms(*FORMS["agnostic, as YOLOv7's end2end without offsets"][:2])
    new = {"nms": "soft-linear", "score": 0.1, "batch": 2, **KNOWN}
    original, flat = (onnxpost.attach(model, layout=each, **new) for each in ("original", "flat"))
    np.testing.assert_array_equal(run(original, (1, 2))["out"], run(flat, (1, 2))["output"])
    again = onnxpost.attach(flat, layout="original", verify=False, **new)
    np.testing.assert_array_equal(run(again, (1, 2))["out"], run(flat, (1, 2))["output"])


def test_fractions_of_any_input_size_are_read_back_as_pixels():
    nodes = """
        shape = Shape(images)
        sides = Slice(shape, i2, i4)
        both = Concat<axis=0>(sides, sides)
        extent = Cast<to=1>(both)
        swapped = Gather<axis=2>(corners, yx)
        b = Div(swapped, extent)
    """
    model = with_nms("kb, ks, picks", nodes + PICKS.replace("corners", "b"), onnx.load(SHAPES))
    options = {"size": (128, 192), **KNOWN}
    found, expected = (
        onnxpost.Detector(onnxpost.attach(model, layout=layout, **options))(scene())
        for layout in ("original", "padded")
    )
    assert len(found) > 2
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)


def test_outputs_in_float16_stay_so():
    model = with_nms("float[n,6] out", FILTERED[1])
    half = convert_float_to_float16(model)
    spliced = onnxpost.attach(half, layout="original", nms="soft-gaussian", **KNOWN)
    assert run(spliced)["out"].dtype == np.float16


@pytest.mark.parametrize(
    ("form", "options", "words"),
    [
        (("kb, ks, lanes", PICKS + "lanes = Sigmoid(images)"), {}, "'lanes'.*--layout original"),
        (("kb, ks, ids", PICKS + "ids = Mul(kc, i7)"), {}, "output 'ids' holds"),
        (("kb, ks, total", PICKS + "total = Size(kb)"), {}, "'total' does not count"),
        (("picks", PICKS), {"layout": "original"}, "a box, a score, a label"),
        (FILTERED, {"layout": "original", "static": True}, "fixed shapes"),
        (FILTERED, {"layout": "original", "batch": 2}, "--batch 1"),
        (FILTERED, {"layout": "original", "preprocess": True}, "--preprocess"),
        (("classes", ""), {"layout": "original", "outputs": ["corners", "classes"]}, "own NMS"),
        (("kb", "kb = TRT.PolygonNMS(corners, classes)"), {}, "PolygonNMS is none of the plugins"),
    ],
)
def test_what_would_be_lost_is_refused(form, options, words):
    with pytest.raises(OnnxpostError, match=words):
        onnxpost.attach(with_nms(*form), verify=False, **KNOWN, **options)


ONE_CLASS = "own = Slice(by_class, i0, i1, i1)" + PICKS.replace("by_class", "own")


@pytest.mark.parametrize(
    ("nodes", "note"),
    [
        (ONE_CLASS + "ids = Identity(i1)", "keeps its outputs ids"),
        (ONE_CLASS + "ids = Add(kc, i7)", "always gave 7 in ids"),
        (ONE_CLASS + "none = Mul(ks, nothing) ids = Cast<to=7>(none)", ""),
        (PICKS + "n = Shape(ks) ids = Expand(i1, n)", "always gave 1 in ids"),
    ],
    ids=["a constant", "the only class", "zeros", "ones"],
)
def test_an_output_that_tells_nothing_is_named_and_kept_by_the_original_layout(nodes, note):
    model = with_nms("kb, ks, picks, int64[n] ids", nodes)
    assert note in attach_and_report(model, verify=False, **KNOWN).prepared.restored.notes[-1]
    old, new = run(model), run(onnxpost.attach(model, layout="original", **KNOWN))
    assert len(new["ks"]) == len(old["ks"]) > 0
    np.testing.assert_array_equal(new["ids"], old["ids"], strict=True)


def test_a_constant_output_does_not_stop_another_batch():
    model = with_nms("kb, ks, int64[1] ids", PICKS + "ids = Identity(i1)")
    assert len(run(onnxpost.attach(model, batch=2, verify=False, **KNOWN), (1, 2))["count"]) == 2


def test_naming_the_boxes_and_scores_drops_the_other_outputs():
    model = with_nms("kb, ks, lanes", PICKS + "lanes = Sigmoid(images)")
    assert onnxpost.attach(model, outputs=restore(model).outputs, verify=False, **KNOWN)


def test_nms_in_a_loop_keeps_the_labels_that_count_the_background(expected):
    found = rows(with_nms("kb, ks, kc", IN_LOOP))
    np.testing.assert_allclose(found, expected + np.eye(6)[5], atol=1e-3)


def test_outputs_that_the_nms_chose_from_are_no_loss(expected):
    found = rows(with_nms("float[1,N,4] corners, float[1,3,N] by_class, picks", PICKS))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_loop_over_the_classes_is_not_taken_for_one_over_the_images():
    nodes = """
        go = Less(zero, one)
        kb, ks = Loop(two, go)<body = trip (int64 i, bool more) => (bool again, ob, os) {
            again = Identity(more)
            own = Gather<axis=1>(by_class, i)
            s = Unsqueeze(own, i0)
            picks = NonMaxSuppression(corners, s, i1, iou)
            at = Gather<axis=1>(picks, i02)
            ob = GatherND(corners, at)
            os = GatherND(s, picks)
        }>
    """
    with pytest.raises(OnnxpostError, match="cannot be replaced safely"):
        restore(with_nms("kb, ks", nodes))


@pytest.mark.parametrize("background", [-1, 0, 1, 2])
def test_a_plugin_with_each_box_repeated_for_every_class_and_any_background(expected, background):
    nodes = "u = Unsqueeze(corners, i2) b = Tile(u, per_class)"
    nodes += f"n, kb, ks, kc = TRT.BatchedNMSDynamic_TRT{BATCHED.format(background)}(b, classes)"
    found = rows(with_nms("n, kb, ks, kc", nodes))
    np.testing.assert_allclose(found, expected[expected[:, 5] != background], atol=1e-3)


def test_a_plugin_with_another_box_for_each_class(expected):
    nodes = f"""
        u = Unsqueeze(corners, i2)
        moved = Add(u, side)
        b = Concat<axis=2>(u, moved, u)
        n, kb, ks, kc = TRT.BatchedNMS_TRT{BATCHED.format(-1)}(b, classes)
    """
    moved = expected + (expected[:, 5:] == 1) * [160, 160, 160, 160, 0, 0]
    np.testing.assert_allclose(rows(with_nms("n, kb, ks, kc", nodes)), moved, atol=1e-3)


def test_a_plugins_outputs_keep_their_types_and_padding(expected):
    nodes = "u = Unsqueeze(corners, i2) "
    nodes += f"n, kb, ks, kc = TRT.BatchedNMS_TRT{BATCHED.format(-1)}(u, classes)"
    found = run(onnxpost.attach(with_nms("n, kb, ks, kc", nodes), layout="original", **KNOWN))
    assert (found["n"].dtype, found["n"].tolist()) == (np.int32, [[len(expected)]])
    labels = np.pad(expected[:, 5], (0, 50 - len(expected)), constant_values=-1)
    np.testing.assert_array_equal(found["kc"], labels[None].astype("f"), strict=True)


def test_paddles_own_operator(expected):
    nodes = """out, at, n = TRT.MultiClassNMS<score_threshold=0.3, nms_threshold=0.45,
        keep_top_k=50, nms_top_k=200, background_label=1, normalized=1>(corners, by_class)"""
    found = run(onnxpost.attach(with_nms("out, at, n", nodes), layout="original", **KNOWN))
    kept = expected[expected[:, 5] != 1]
    np.testing.assert_allclose(found["out"], kept[:, [5, 4, 0, 1, 2, 3]], atol=1e-3)
    assert (found["at"].shape, found["n"].tolist()) == ((len(kept), 1), [len(kept)])


def test_keypoints_and_a_rescaling_after_a_plugin(expected):
    nodes = f"""
        u = Unsqueeze(corners, i2)
        dets, labels, index = TRT.TRTBatchedNMS{MMDEPLOY}(u, classes)
        b = Slice(dets, i0, i4, i2)
        ks = Slice(dets, i4, i5, i2)
        kb = Mul(b, half)
        table = Squeeze(centres, i0)
        points = Gather(table, index)
        kp = Mul(points, half)
    """
    found = run(onnxpost.attach(with_nms("kb, ks, labels, kp", nodes), **KNOWN))
    boxes = expected[:, :4] / 2
    np.testing.assert_allclose(found["boxes"][0, : len(boxes)], boxes, atol=1e-3)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    np.testing.assert_allclose(found["keypoints"][0, : len(boxes), 0], centres, atol=1e-3)


def test_keypoints_that_are_gathered_through_an_earlier_top_k():
    nodes = f"""
        {BEST_ANCHORS.format("i200")}
        picks = NonMaxSuppression(b, s, i20, iou, score)
        keep = Gather<axis=1>(picks, two)
        kb = Gather<axis=1>(b, keep)
        ks = GatherND(s, picks)
        index = Gather(first, keep)
        kp = Gather<axis=1>(centres, index)
    """
    found = run(onnxpost.attach(with_nms("kb, ks, index, kp", nodes), **KNOWN))
    assert found["count"] > 2
    centres = (found["boxes"][..., :2] + found["boxes"][..., 2:]) / 2
    np.testing.assert_allclose(found["keypoints"][:, :, 0], centres, atol=1e-3)


def test_efficientnms_with_anchors_and_logits():
    nodes = """
        deltas = Div(centred, side)
        n, kb, ks, kc = TRT.EfficientNMS_TRT<score_threshold=0.6, iou_threshold=0.45,
            max_output_boxes=5, box_coding=1, score_activation=1, background_class=0
        >(deltas, classes, centred)
    """
    (raw,) = run(bare()).values()
    centres, sizes, logits = np.split(raw[0].T, [2, 4], 1)
    centres, halves = centres + centres / 160 * sizes, np.exp(sizes / 160) * sizes / 2
    anchor, label = np.unravel_index(logits[:, 1:].argmax(), logits[:, 1:].shape)
    box = [*(centres - halves)[anchor], *(centres + halves)[anchor]]
    best = [*box, 1 / (1 + np.exp(-logits[anchor, label + 1])), label + 1]
    np.testing.assert_allclose(rows(with_nms("n, kb, ks, kc", nodes))[0], best, 1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        f"u = Unsqueeze(b, i2) kb, kc = TRT.TRTBatchedRotatedNMS{MMDEPLOY}(u, classes)",
        "picks = TRT.NMSRotated<iou_threshold=0.45, score_threshold=0.3>(b, by_class)"
        + PICKS[PICKS.index("at =") - 1 :].replace("corners", "b"),
    ],
    ids=["TensorRT", "onnxruntime"],
)
def test_a_rotated_plugin_keeps_its_angles(nodes):
    start = "w = Slice(sizes, i0, i1, i2) a = Div(w, side) b = Concat<axis=2>(centred, a) "
    outputs = "kb, ks, kc" if "picks" in nodes else "kb, kc"
    model = onnxpost.attach(with_nms(outputs, start + nodes), **KNOWN)
    found = run(model)
    assert found["count"] > 2
    widths = found["boxes"][..., 2] - found["boxes"][..., 0]
    np.testing.assert_allclose(found["angles"], widths / 160, atol=1e-5)
    # Two boxes of one size in a row overlap by 0.45 when they are 0.379 of a side apart.
    pair = np.array([[0, 0, 100, 30, 0]]), np.array([[37.93, 0, 137.93, 30, 0]])
    overlap = onnxpost.reference.rotated_iou(*pair).item()
    assert read_recipe(model).options.iou == pytest.approx(overlap, abs=1e-3)


@pytest.mark.parametrize(
    ("fit", "nodes"),
    [
        ("stretch", "gains = Div(side, shape) b = Div(swapped, gains)"),
        ("corner", "b = Div(swapped, gain)"),
        (
            "letterbox",
            "filled = Mul(shape, gain) gap = Sub(side, filled) margin = Mul(gap, half) "
            "moved = Sub(swapped, margin) b = Div(moved, gain)",
        ),
    ],
)
def test_the_fit_is_the_one_that_the_old_graph_undoes(fit, nodes):
    start = """
        swapped = Gather<axis=2>(corners, yx)
        shape = Concat<axis=1>(image_shape, image_shape)
        longer = ReduceMax(shape)
        gain = Div(side, longer)
    """
    model = with_nms("kb, ks, kc", start + nodes + PICKS.replace("corners", "b"))
    assert restore(model).head.defaults["fit"] == fit


def test_weighted_nms_is_compared_by_its_picks():
    nodes = f"""
        {BEST}
        picks = NonMaxSuppression(corners, best_by_class, i20, iou, score)
        keep = Gather<axis=1>(picks, two)
        table = Squeeze(corners, i0)
        kb = Gather(table, keep)
        own = Unsqueeze(kb, i1)
        apart4 = Sub(own, corners)
        squares = Mul(apart4, apart4)
        distances = ReduceSum<keepdims=0>(squares, i2)
        near = Less(distances, side)
        weights = Cast<to=1>(near)
        sums = MatMul(weights, table)
        counts = ReduceSum(weights, i1)
        out = Div(sums, counts)
    """
    restored, report = restore(with_nms("out", nodes)), Verification()
    assert "averaged" in restored.notes[-1]
    check_swap(restored, report)
    assert report.compared_with_old > 10 and not report.faults


def test_a_loop_over_any_number_of_images_becomes_the_batch_that_is_asked_for():
    model = with_nms("kb, ks, kc", IN_LOOP)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "images"
    one, two = (onnxpost.attach(model, verify=False, batch=n, **KNOWN) for n in (None, 2))
    assert image_input(one).batch == 1
    np.testing.assert_allclose(run(two, (1, 3))["boxes"][1:], run(one)["boxes"], atol=1e-3)
