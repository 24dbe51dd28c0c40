"""Each head decodes as its makers define it, in the graph and in the reference."""

import math

import numpy as np
import pytest
from onnx import helper

import onnxpost
from onnxpost import reference
from onnxpost.check.verification.synthetic.cases import synthetic_cases
from onnxpost.check.verification.synthetic.encode import encode_objects
from onnxpost.graphs.decode.rows import HeadOutputs
from onnxpost.graphs.detections import dense_tables
from onnxpost.heads import HEADS, Head
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.model.structure import metadata_of
from onnxpost.reference.decode import decode, decode_extras, levels_of, prior_levels
from onnxpost.spec.options import Options
from tests.support.helpers import assert_same_detections, evaluate, floats, passthrough, session
from tests.support.networks import fitted, network

SIZE = (72, 100)  # no multiple of the coarser strides
YOLOV3 = HEADS["yolov5-stock"].replace(name="yolov3", box="yolov3")
PRESETS = [HEADS["yolov5-stock"], HEADS["yolov7-stock"], YOLOV3]


def blank(head, size=SIZE, batch=1):
    """Zeros in the shapes of a head's tensors: maps level by level, anything else joined."""
    if not head.tensors[0].is_map:
        rows = sum(map(len, prior_levels(head, size))) if head.priors else 400
        levels = [{"N": rows}]
    else:
        levels = [
            {"A": len(shapes), "H": math.ceil(size[0] / s), "W": math.ceil(size[1] / s)}
            for s, shapes in head.priors.levels
        ]
    tensors = []
    for level in levels:
        for tensor in head.tensors:
            stacked = 1 if "A" in tensor.axes else level.get("A", 1)
            width = head.row_width(tensor) * stacked
            lengths = level | {
                "B": batch,
                "C": max(head.unshared(tensor)) + 1 if head.shared_classes else width,
            }
            tensors.append(np.zeros([lengths[letter] for letter in tensor.axes], np.float32))
    return tensors + [np.zeros((batch, 32, 4, 4), np.float32)] * head.has("coefficients")


def in_graph(head, tensors, size=SIZE, opset=17, told_at_run_time=False):
    def build(given, *values):
        own = (given[:1], given[1:]) if told_at_run_time else size
        outputs = HeadOutputs(given.graph, head, dense_tables(head, values), own)
        boxes, scores = (rows := outputs.gather_all()).decode()
        on_levels = outputs.levels_of(rows)
        levels = sum(on.astype(np.int64) * index for index, on in enumerate(on_levels))
        found = {"boxes": boxes[:, :4], "scores": scores, "levels": levels}
        return found | rows.extras()

    return evaluate(build, np.array(size), *tensors, opset=opset)


def label(head):
    return f"{head.name} {head.tensors[0].axes} {len(head.tensors)}"


@pytest.mark.parametrize("head", RECOGNISABLE + PRESETS, ids=label)
def test_the_graph_decodes_as_the_reference(head):
    head, rng = fitted(head), np.random.default_rng(0)
    batch = 2 if "B" in head.tensors[0].axes else 1
    tensors = [floats(rng.uniform(0.01, 2, each.shape)) for each in blank(head, batch=batch)]
    boxes, scores = decode(head, tensors, SIZE)
    levels = np.tile(levels_of(head, tensors, SIZE), (batch, 1))
    expected = {"boxes": boxes, "scores": scores, "levels": levels}
    for opset, dynamic in ((11, True), (18, False)):
        found = in_graph(head, tensors, opset=opset, told_at_run_time=dynamic)
        for name, values in (expected | decode_extras(head, tensors, SIZE)).items():
            np.testing.assert_allclose(found[name], np.concatenate(values), 2e-5, 2e-4)


LN2, LN3 = math.log(2), math.log(3)
ONE_HOT = [[30 * (bin_ == side) for bin_ in range(16)] for side in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("name", "anchor", "codes", "box"),
    [
        # On 64×96 the levels have 12 × 8, 6 × 4 and 3 × 2 cells. Anchor 103 is (1, 1) at stride 16.
        ("yolox", 103, [0.5, 0.25, LN2, 0], [8, 12, 40, 28]),
        ("yunet", 103, [0.5, 0.25, LN2, 0], [8, 12, 40, 28]),
        ("yolov8-cut", 103, np.ravel(ONE_HOT), [8, -8, 72, 88]),
        ("picodet", 103, np.ravel(ONE_HOT), [8, -8, 72, 88]),
        ("rtmdet", 103, [0.5, 2, 1, 9], [15.5, 14, 17, 25]),
        ("fcos", 103, [0.5, 2, 1, 9], [8, 0, 32, 64]),
        ("scrfd", 2 * 103 + 1, [0.5, 2, 1, 9], [8, -16, 32, 160]),
        # The second prior, 16 × 30, of cell (2, 1) at stride 8; sigmoid(ln 3) is 3/4.
        ("yolov5-stock", 96 + 14, [LN3, 0, LN3, 0], [6, -3, 42, 27]),
        ("retinaface", 2 * 103, [10, -5, 5 * LN2, 0], [24, -40, 152, 24]),
        # The last prior, 256 wide and high, is cut to the image; two cells share the width.
        ("ultraface-raw", -1, [0, 0, 0, 0], [24, 0, 120, 64]),
        ("ultraface", 5, [0.25, 0.5, 0.5, 1], [24, 32, 48, 64]),
        ("detr", 5, [0.5, 0.5, 0.25, 0.5], [36, 16, 60, 48]),
    ],
)
def test_boxes_worked_out_by_hand(name, anchor, codes, box):
    head = fitted(name).replace(bins=len(codes) // 4)
    tensor = {"axes": "BNC", "columns": ["box", "classes"]}
    head, size = head.replace(tensors=[tensor], keypoints=None), (64, 96)
    (table,) = blank(head, size)
    table[0, anchor, : len(codes)] = codes
    np.testing.assert_allclose(decode(head, [table], size)[0][0, anchor], box, atol=1e-4)
    np.testing.assert_allclose(in_graph(head, [table], size)["boxes"][anchor], box, atol=1e-4)


def test_a_predicted_iou_is_clipped_and_not_activated():
    head = fitted("yunet-2021", classes=2).replace(activation="softmax")
    codes, logits, iou = blank(head)
    logits[:, 1], iou[:4, 0] = LN3, [2.3, 0.75, -0.1, np.inf]
    tensors, expected = [codes, logits, iou], [0.75**0.5, 0.75, 0, np.nan]
    np.testing.assert_allclose(decode(head, tensors, SIZE)[1][0, :4, 1], expected, 1e-5)
    np.testing.assert_allclose(in_graph(head, tensors)["scores"][:4, 1], expected, 1e-5)


@pytest.mark.parametrize(
    "head", [*(h for h in HEADS.values() if h.name != "yolov5-raw"), YOLOV3], ids=label
)
def test_synthetic_objects_come_back(head):
    head, size = fitted(head, classes=4), (320, 448)
    crowd = synthetic_cases(Options(classes=(1, 2)), 4, size)["a crowd"]
    if head.name in ("fastestdet", "yolov2"):  # whose one coarse level has no room for a crowd
        crowd = crowd._replace(boxes=crowd.boxes[:8], scores=crowd.scores[:8])
    scores = np.zeros_like(crowd.scores)
    scores[:, 1] = np.linspace(0.9, 0.3, len(scores))
    synthetic = encode_objects(head, blank(head, size), [crowd._replace(scores=scores)], size)
    found = reference.nms(*decode(head, synthetic, size), nms="none")
    assert found["count"] == len(scores)
    np.testing.assert_allclose(found["scores"][0, : len(scores)], scores[:, 1], 1e-5)
    np.testing.assert_allclose(found["boxes"][0, : len(scores)], crowd.boxes, atol=0.01)


@pytest.mark.parametrize("name", ["yolox", "yolov8-cut", "yolov5-stock", "retinaface", "fcos"])
@pytest.mark.parametrize("fault", ["offset", "score", "iou"])
def test_verify_catches_a_wrong_prior_or_threshold(name, fault):
    head = fitted(name)
    detector = network(head, (160, 192))
    right = onnxpost.attach(detector, head=head, score=0.3, iou=0.5, verify=False)
    if fault == "offset":
        head = head.replace(priors=head.priors.replace(offset=head.priors.offset + 0.01))
    options = {"score": 0.3 + 0.002 * (fault == "score"), "iou": 0.5 + 0.005 * (fault == "iou")}
    wrong = onnxpost.attach(detector, head=head, verify=False, **options)
    helper.set_model_props(wrong, metadata_of(right))
    assert onnxpost.verify(detector, wrong).faults


@pytest.mark.parametrize("name", ["yolov8-cut", "yolov5-stock", "scrfd", "ultraface-raw", "fcos"])
def test_grids_follow_the_batch_and_the_size(name):
    head = fitted(name)
    detector = network(head, ("height", "width"), batch="batch", shuffled=False)
    options = {"score": 0.00001, "max_det": 20, "top_k": 10**6, "nms": "none", "multi_label": False}
    bare, spliced = (
        session(detector),
        session(onnxpost.attach(detector, head=head, verify=False, **options)),
    )
    for batch, *size in [(1, 96, 96), (3, 320, 192), (2, 75, 131)]:
        image = floats(np.random.default_rng(0).normal(size=(batch, 3, *size)))
        expected = reference.nms(*decode(head, list(bare(image=image).values()), size), **options)
        assert_same_detections(spliced(image=image), expected, atol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["yolov8-cut", "yolov5-stock", "yunet", "ssd", "fcos", "yolov10"])
def test_a_bad_value_in_any_column_disturbs_no_other_anchor(name, bad):
    head = fitted(name, classes=4).replace(input_size=SIZE)
    crowd = synthetic_cases(Options(score=0.4), 4, SIZE)["a crowd"]
    clean = encode_objects(head, blank(head), [crowd], SIZE)
    options = {"nms": "none", "score": 0.3, "multi_label": True, "top_k": 1000, "max_det": 999}
    detector = passthrough([each.shape for each in clean])
    names = [value.name for value in detector.graph.output]
    run = session(onnxpost.attach(detector, head=head, outputs=names, verify=False, **options))
    rng = np.random.default_rng(0)
    tensors = [floats(np.where(rng.random(each.shape) < 0.03, bad, each)) for each in clean]
    found = run(**{f"in{index}": each for index, each in enumerate(tensors)})
    expected = reference.nms(*decode(head, tensors, SIZE), **options)
    assert found["count"] == expected["count"] > 0
    np.testing.assert_allclose(found["scores"], expected["scores"], atol=1e-5)


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize("anchors", [12_096, 12_007])  # in blocks of 64, and a prime
def test_no_survivor_is_lost_among_many_anchors(anchors, batch):
    run = session(onnxpost.attach(passthrough([[batch, anchors, 6]]), head="yolov5", nms="none"))
    table, synthetic = np.zeros((1, anchors, 6), np.float32), [0, 63, 64, 65, 7000, anchors - 1]
    assert run(in0=table)["count"] == 0
    table[0, synthetic, 0], table[0, synthetic, 4:] = synthetic, 1
    assert run(in0=table)["boxes"][0, :7, 0].tolist() == [*synthetic, 0]


@pytest.mark.parametrize("shift", [-200, 0, 200])
@pytest.mark.parametrize("axes", ["BNC", "BCN"])
@pytest.mark.parametrize("background", ["none", "first", "last"])
def test_a_softmax_ignores_the_level_of_its_logits(axes, background, shift):
    tensors = [{"axes": axes, "columns": ["box", "classes"]}]
    head = Head(name="own", tensors=tensors, activation="softmax", background=background)
    table = floats([[[0, 0, 9, 9, shift, shift + math.log(8), shift]]])
    table = table if axes == "BNC" else table.transpose(0, 2, 1)
    found = session(onnxpost.attach(passthrough([table.shape]), head=head, score=0.79))(in0=table)
    assert (found["count"][0], found["labels"][0, 0]) == (1, 1)
    assert found["scores"][0, 0] == pytest.approx(0.8, 1e-4)


@pytest.mark.parametrize("name", ["yolov8-cut", "yunet", "fcos", "ssdlite", "retinanet"])
@pytest.mark.parametrize("options", [{"score": 0}, {"score": 0.001, "static": True}], ids=str)
def test_low_thresholds_and_static_graphs(name, options):
    head = fitted(name, classes=2)
    detector = network(head, (64, 64), opset=11)
    assert onnxpost.verify(
        detector, onnxpost.attach(detector, head=head, max_det=20, verify=False, **options)
    )
