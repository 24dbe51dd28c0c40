"""Which head a model has, from evidence alone."""

import numpy as np
import onnx
import pytest
from onnx import helper, parser

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.graphs import Graph, ops
from onnxpost.heads import HEADS
from onnxpost.reference.decode import prior_levels
from onnxpost.rewrite.splicing.append import append
from onnxpost.rewrite.splicing.bare_detector import examine
from tests.support.helpers import SHAPES, constant_detector, passthrough, session
from tests.support.networks import fitted, form, network

P2, P3, P6 = (4, 8, 16, 32), (8, 16, 32), (8, 16, 32, 64)


def found(detector, head="auto", outputs=None, complete=True):
    return examine(detector, head, outputs, complete=complete).recognition


@pytest.mark.parametrize(
    ("name", "index", "axes", "classes", "strides", "joined"),
    [
        *(("yolov8", 0, None, classes, P3, True) for classes in (1, 2, 365)),
        *(("yolov8", 0, None, 7, strides, True) for strides in (P2, P6)),
        ("yolov8-seg", 0, None, 3, P3, True),
        ("yolov8-pose", 0, None, 2, P6, True),
        *(("yolov8-cut", 0, None, classes, P3, False) for classes in (1, 4, 64, 80)),
        *(("yolov8-cut", index, None, 80, P3, False) for index in (1, 2, 3)),
        ("yolov8-cut", 1, "BHWC", 80, P3, False),
        *(("yolov8-cut", index, "BCN", 5, P2, True) for index in (0, 1)),
        ("yolov8-cut", 1, None, 191, P3, False),  # 255 channels, as raw YOLOv5 has
        *(("yolov8-cut-sigmoid", 0, None, classes, P3, False) for classes in (4, 64)),
        *(("yolov5", 0, None, classes, P6, True) for classes in (1, 80)),
        ("yolov5", 0, "BCN", 5, P3, True),
        ("yolov5-seg", 0, None, 3, P3, True),
        ("yolov5-face", 0, None, 2, P3, True),
        *(
            ("yolov5-raw", 0, axes, 80, P3, False)
            for axes in ("BCHW", "BAHWC", "BHWC", "BHWAC", "BANC")
        ),
        ("yolov5-raw", 2, None, 80, P3, False),  # only the scores have had their sigmoid
        ("yolov5", 0, "BANC", 80, (16, 32), False),
        ("yolov5-raw", 0, None, 43, P6, False),  # 144 channels, as a cut YOLOv8 has
        ("yolov6", 0, None, 20, P3, True),
        *(("yolox", 0, None, classes, P3, True) for classes in (1, 20)),
        ("yolox", 0, "BCHW", 6, P6, False),
        *(("picodet", 0, None, classes, P6, False) for classes in (4, 64)),
        *(("nanodet", 0, axes, 5, P3, False) for axes in ("BNC", "NC")),
        ("picodet", 1, None, 6, P6, False),
        ("nanodet", 2, "BCHW", 1, P3, False),
        ("nanodet", 2, None, 1, P3, True),
        *(("nanodet-plus", index, None, 5, P6, True) for index in (0, 1)),
        *((name, 0, None, 2, None, True) for name in ("ultraface", "ultraface-raw", "faceboxes")),
        ("ultraface-raw", 0, None, 4, None, True),
        *(("retinaface", index, None, 2, None, True) for index in (0, 1)),
        *(("scrfd", 0, axes, 1, P3, False) for axes in ("BNC", "NC")),
        ("scrfd", 3, None, 1, (8, 16, 32, 64, 128), False),
        *(("rtmdet", 0, None, classes, P3, False) for classes in (1, 80)),
        ("yunet", 0, None, 1, P3, False),
        *((name, 0, None, 21, None, True) for name in ("ssd", "ssdlite", "retinanet")),
        *(("fcos", 0, None, classes, None, True) for classes in (4, 21)),
    ],
    ids=str,
)
def test_any_classes_strides_names_and_order(name, index, axes, classes, strides, joined):
    head = fitted(form(name, index, axes), classes, strides)
    detector = network(head, (128, 192), joined=joined)
    for told in ("auto", name.partition("-")[0]):
        recognition = found(detector, told, complete=False)
        unknown = {"priors": {"sizes"}} if name == "yolov5-raw" else None
        assert recognition.head.model_dump(exclude=unknown) == head.model_dump(exclude=unknown)
        assert bool(recognition.question) == bool(unknown)
        assert recognition.outputs == tuple(f"t{at}" for at in range(len(detector.graph.output)))


@pytest.mark.parametrize(
    ("actual", "claimed"),
    [
        ("yolox", "yolov5"),
        ("yolov5", "yolox"),
        ("yolov5", "yolov8"),
        ("yolov8", "yolov5"),
        ("ultraface", "ultraface-raw"),
        ("ultraface-raw", "boxes"),
        ("ultraface-raw", "detr"),
        ("retinaface", "scrfd"),
    ],
)
def test_a_contradicted_head_is_refused_and_the_right_one_named(actual, claimed):
    detector = network(fitted(actual, classes=2), joined=True)
    with pytest.raises(OnnxpostError, match=rf"is no {claimed} head: .*Use --head {actual}$"):
        onnxpost.attach(detector, head=claimed)


@pytest.mark.parametrize("claimed", ["yolov5", "yolov8", "yolox"])
def test_end_to_end_rows_are_no_raw_head(claimed):
    rows = np.zeros((1, 300, 6), np.float32)
    rows[0, :2] = [10, 10, 50, 50, 0.9, 17], [12, 10, 50, 50, 0.8, 17]
    for detector in (passthrough([rows.shape]), constant_detector([rows])):
        with pytest.raises(OnnxpostError, match="Use --head yolov10"):
            onnxpost.attach(detector, head=claimed)
    detections = session(onnxpost.attach(passthrough([rows.shape])))(in0=rows)
    assert detections["labels"][0, :3].tolist() == [17, 17, -1]


@pytest.mark.parametrize(
    ("name", "shapes", "meant", "classes"),
    [
        ("yolov8", [[1, 84, 8400]], "yolov8", 80),
        ("yolov8", [[1, 84, 20]], "yolov8", 80),
        ("yolov8", [[1, 7, 100]], "yolov8", 3),
        ("yolov8", [["B", 6, "N"]], "yolov8", 2),
        ("yolov8", [[1, 116, 8400], [1, 32, 160, 160]], "yolov8-seg", 80),
        ("yolov8-pose", [[1, 56, 8400]], "yolov8-pose", 1),
        ("yolov8-obb", [[1, 20, 21504]], "yolov8-obb", 15),
        ("yolov5", [[1, 8400, 85]], "yolov5", 80),
        ("yolov5", [[1, 100, 6]], "yolov5", 1),
        ("yolov5", [[1, 300, 85]], "yolov5", 80),
        ("yolox", [[1, 3549, 85]], "yolox", 80),
        ("ultraface", [[1, 4420, 2], [1, 4420, 4]], "ultraface", 2),
        ("boxes", [[1, 4420, 2], [1, 4420, 4]], "boxes", 2),
        ("picodet", [[1, n * n, c] for c in (80, 32) for n in (40, 20, 10, 5)], "picodet", 80),
        ("boxes", [[1, 9, 4], [1, 9, 4]], "boxes", 4),
        ("boxes", [[1, 4, 4], [1, 4, 4]], "boxes", 4),
        ("boxes", [[1, 50, 4], [1, 3, 50]], "boxes", 3),
    ],
    ids=str,
)
def test_a_named_head_is_believed_where_nothing_contradicts_it(name, shapes, meant, classes):
    head = found(passthrough(shapes), name).head
    assert (head.name, head.num_classes) == (meant, classes)


@pytest.mark.parametrize("name", ["yolov5", "yolov8"])
def test_constant_and_random_outputs_under_a_named_head(name):
    rng = np.random.default_rng(0)
    sparse = np.zeros((1, 8400, 9), np.float32)
    sparse[0, :2] = [30, 30, 40, 50, 0.9, 0.8, 0, 0, 0], [90, 90, 100, 120, 0.9, 0, 0.7, 0, 0]
    for table in (sparse, sparse * 0, rng.random((1, 8400, 9)), rng.random((1, 50, 9))):
        detector = constant_detector([table if name == "yolov5" else table.transpose(0, 2, 1)])
        assert found(detector, name).head.name == name


@pytest.mark.parametrize(
    ("rows", "columns", "side"), [(10, 85, 64), (100, 6, 32), (100, 7, 32), (10, 8, 32)]
)
def test_columns_that_happen_to_fill_a_grid_are_not_taken_for_anchors(rows, columns, side):
    table = np.zeros((1, rows, columns))
    table[0, :2, :6] = [10, 10, 10, 10, 1, 0.9], [25, 25, 8, 8, 1, 0.7]
    detector = constant_detector([table], (1, 3, side, side))
    assert found(detector, "yolov5").head.num_classes == columns - 5
    with pytest.raises(OnnxpostError, match="beyond doubt"):
        found(detector)


@pytest.mark.parametrize(
    "shapes", [[["B", "N", 4], ["B", "N", "C"]], [[None, None, 4], [None, None, None]]], ids=str
)
def test_a_dynamic_class_axis_is_named_as_the_cause(shapes):
    with pytest.raises(OnnxpostError, match=r"columns of out1 vary .* with that axis fixed"):
        found(passthrough(shapes), "boxes")


def test_inputs_that_share_an_axis_are_probed_at_one_length():
    detector = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        base (float[B, N, 4] in0, float[B, N, C] in1) => (float[B, N, 4] in0, float[B, N, 1] best) {
            best = ReduceMax<axes=[2]>(in1) }""")
    assert found(detector, "boxes").head.num_classes == 1


def test_a_detector_without_an_image_has_its_size_assumed_only_under_a_name():
    detector = passthrough([[1, 3549, 85]])
    assert "416×416 is assumed" in " ".join(found(detector, "yolox").reasons)
    with pytest.raises(OnnxpostError, match="beyond doubt"):
        found(detector)
    with pytest.raises(OnnxpostError, match="set input_size"):
        found(passthrough([[1, "N", 85]]), "yolox")
    table = np.zeros((1, 3549, 85), np.float32)
    table[0, -1, 4:6] = 1
    boxes = session(onnxpost.attach(detector, head="yolox"))(in0=table)["boxes"]
    assert boxes[0, 0].tolist() == [368, 368, 400, 400]


def rows_of(*columns):
    """300 rows whose columns are spread evenly between these pairs of limits."""
    low, high = np.transpose(columns)
    return np.random.default_rng(0).uniform(low, high, (1, 300, len(columns)))


CORNERS, LOW = [(0, 30), (0, 30), (30, 60), (30, 60)], (0, 0.1)


@pytest.mark.parametrize(
    ("columns", "keys", "rows", "objection"),
    [
        ("box score label", {}, rows_of(*CORNERS, LOW, (0, 9)), "labels are not whole"),
        ("box classes", {"activation": "sigmoid"}, rows_of(*CORNERS, LOW), "probabilities already"),
        ("box classes", {"background": "first"}, rows_of(*CORNERS, LOW, LOW), "do not sum to 1"),
        ("box classes", {}, rows_of(*CORNERS, LOW) / [64, 64, 64, 64, 1], "not in pixels"),
        ("box classes", {}, rows_of(*CORNERS, (0.1, 0.1), (0.9, 0.9)), "may be a background"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_that_do_not_suit_a_head_file_are_named(columns, keys, rows, objection):
    head = {"tensors": [{"axes": "BNC", "columns": columns.split()}]} | keys
    try:
        said = " ".join(found(constant_detector([rows]), head).confirmation.doubts)
    except OnnxpostError as refusal:
        said = str(refusal)
    assert objection in said


def test_logits_are_not_read_as_another_variant_to_suit_a_name():
    table = np.random.default_rng(0).normal(size=(1, 84, 8400))
    with pytest.raises(OnnxpostError, match="not probabilities"):
        found(constant_detector([table]), "yolov8")


def test_metadata_of_plain_detection_contradicts_rotated_boxes():
    detector = network(fitted("yolov8"), joined=True)
    helper.set_model_props(detector, {"task": "segment"})
    with pytest.raises(OnnxpostError, match="task segment"):
        found(detector)
    helper.set_model_props(detector, {"task": "detect"})
    with pytest.raises(OnnxpostError, match=r"task detect\. Use --head yolov8$"):
        found(detector, "yolov8-obb")


def test_names_settle_what_shapes_and_values_leave_open():
    detector = passthrough([[1, 3, 4], [1, 3, 4]], names=["scores", "boxes"])
    assert found(detector, "boxes").outputs == ("boxes", "scores")
    assert found(detector, "boxes", ["scores", "boxes"]).outputs == ("scores", "boxes")


def test_the_background_is_no_class_to_report():
    with pytest.raises(
        OnnxpostError, match="class 0 is the background: choose classes from 1 to 1"
    ):
        onnxpost.attach(network(fitted("ultraface", 2), joined=True), classes=[0])


def test_a_transposed_table_is_told_from_one_with_objectness():
    detector = onnx.load(SHAPES)
    detector.graph.node.append(helper.make_node("Transpose", ["output0"], ["rows"], perm=[0, 2, 1]))
    detector.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info("rows"))
    head = found(detector).head
    assert (head.name, head.tensors[0].axes, head.num_classes) == ("yolov8", "BNC", 3)
    del detector.metadata_props[:]
    assert found(detector).head == head


def test_a_decoded_yolox_shows_by_its_objectness(zoo):
    detector, graph = onnx.load(zoo / "models" / "yolox_nano.onnx"), Graph(11)
    priors = np.concatenate(prior_levels(fitted("yolox"), (416, 416)))
    shift, growth, scores = ops.split(graph.existing("output", [1, 3549, 85]), [2, 2, 81])
    boxes = [shift * priors[:, 1] + priors[:, 0], ops.exp(growth) * priors[:, 1]]
    graph.output("decoded", ops.concat([*boxes, scores], 2))
    head = found(append(detector, graph, {})).head
    assert (head.name, head.num_classes) == ("yolox-decoded", 80)


@pytest.mark.parametrize("order", [1, -1])
def test_four_high_scores_are_not_taken_for_a_box(order):
    boxes = [[[30, 19, 40, 24], [14, 18, 30, 27]]]
    scores = [[[0.44, 0.44, 0.94, 0.75], [0.06, 0.56, 0.12, 0.62]]]
    detector = constant_detector([boxes, scores][::order])
    assert found(detector, "boxes").outputs == ("out0", "out1")[::order]


@pytest.mark.parametrize("told", ["boxes", "auto"])
def test_square_scores_are_not_transposed(told):
    boxes = [[[0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50]]]
    detector = constant_detector([boxes, [[[0.9, 0, 0], [0.8, 0, 0], [0.7, 0, 0]]]])
    assert found(detector, told).head.tensors[1].axes == "BNC"


@pytest.mark.parametrize(("name", "task"), [("seg", "segment"), ("pose", "pose"), ("obb", "obb")])
def test_transposed_tables_with_extras(name, task):
    head = fitted(form(f"yolov8-{name}", axes="BNC"))
    detector = network(head, (128, 192), joined=True)
    helper.set_model_props(detector, {"task": task, "names": "['a', 'b', 'c']"})
    assert head.tensors[0].axes == "BNC" and found(detector).head == head


def test_no_level_is_left_out():
    with pytest.raises(OnnxpostError, match="looks like another level"):
        found(network(fitted("scrfd", 1)), {"extends": "scrfd", "priors": {"strides": [8, 16]}})


def test_too_many_outputs():
    with pytest.raises(OnnxpostError, match="limit of 100"):
        found(passthrough([[1, 9, 4]] * 101))


def test_two_heads_that_fit_are_both_named():
    detector = network(fitted("picodet", strides=(8, 16, 32, 64, 128)), (128, 256))
    with pytest.raises(OnnxpostError, match="--head picodet or --head nanodet"):
        found(detector)


def with_outputs(detector, *nodes):
    detector.graph.node.extend(nodes)
    detector.graph.output.extend(helper.make_empty_tensor_value_info(n.output[0]) for n in nodes)
    return detector


def test_extra_outputs_are_left_unread():
    features = helper.make_node("Relu", ["image"], ["features"])
    assert found(with_outputs(network(fitted("yolov8"), joined=True), features)).outputs == ("t0",)
    sums = [helper.make_node("ReduceSum", [f"t{at}"], [f"s{at}"], axes=[1]) for at in (1, 3, 5)]
    rknn = found(with_outputs(network(fitted("yolov8-cut-sigmoid", 80), opset=12), *sums))
    assert (rknn.head.name, rknn.head.num_classes, len(rknn.outputs)) == (
        "yolov8-cut-sigmoid",
        80,
        6,
    )


def test_an_unexplained_map_stops_a_guess():
    maps = [helper.make_node("ReduceMax", [f"t{at}"], [f"a{at}"], axes=[1]) for at in (0, 2, 4)]
    with pytest.raises(OnnxpostError, match="does not explain a0"):
        found(with_outputs(network(fitted("yolov8-cut", 15)), *maps))


def test_outputs_may_be_listed_kind_by_kind():
    detector = network(fitted("yolov8-cut", 80))
    listed = found(detector, outputs=["t0", "t2", "t4", "t1", "t3", "t5"])
    assert listed.outputs == ("t0", "t1", "t2", "t3", "t4", "t5")
    assert onnxpost.inspect(detector).reads == listed.outputs


@pytest.mark.parametrize(("background", "name"), [(9, "detr"), (-5, "rtdetr")])
def test_a_background_class_tells_detr_from_its_heirs(background, name):
    graph, rng = Graph(), np.random.default_rng(0)
    queries = ops.softmax(graph.input("image", [1, 3, 20, 32]).reshape(1, 60, 32))
    graph.output("b", ops.sigmoid(queries @ rng.normal(size=(32, 4))))
    graph.output("a", queries @ rng.normal(size=(32, 4)) + [-5, -5, -5, background])
    recognition = found(graph.to_model())
    assert (recognition.head.name, recognition.outputs) == (name, ("a", "b"))


@pytest.mark.parametrize("spelling", ["value = int64 {7}", "value_int = 7", "value_ints = [7]"])
def test_the_divisor_that_makes_labels_tells_the_number_of_classes(spelling):
    detector = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        base (float[1, 300, 5] in0, int64[1, 300, 1] places) => (float[1, 300, 6] out) {{
            classes = Constant<{spelling}>()
            whole = Mod(places, classes)
            labels = Cast<to=1>(whole)
            out = Concat<axis=2>(in0, labels) }}""")
    assert found(detector, "yolov10").head.num_classes == 7


def test_one_tensor_may_be_named_without_a_list():
    assert found(passthrough([[1, 84, 8400]]), outputs="out0").outputs == ("out0",)


def test_a_feature_pyramid_is_no_detector():
    graph = Graph()
    image = graph.input("image", [1, 3, 64, 64])
    weights = graph.constant(np.random.default_rng(0).normal(size=(256, 3, 1, 1)))
    for stride in P3:
        graph.output(f"p{stride}", graph.op("Conv", image, weights, strides=[stride] * 2))
    with pytest.raises(OnnxpostError, match="no known head"):
        found(graph.to_model())


@pytest.mark.parametrize("name", ["yolox", "yolov8-cut", "ultraface-raw"])
def test_float16_outputs(name):
    detector = network(fitted(name), joined=name != "yolov8-cut")
    casts = [
        helper.make_node("Cast", [v.name], [f"h{v.name}"], f"half{v.name}", to=10)
        for v in detector.graph.output
    ]
    del detector.graph.output[:]
    detector = onnx.shape_inference.infer_shapes(with_outputs(detector, *casts))
    assert onnxpost.inspect(onnxpost.attach(detector)).head == name


def test_the_names_that_users_are_promised():
    names = "boxes yolov5 yolov8 yolox picodet nanodet ultraface yunet scrfd detr"
    assert set(names.split()) <= set(HEADS)
