"""Every pair of choices: each model keeps its options' promises, or is refused with a reason."""

import random
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from onnxpost import OnnxpostError
from onnxpost.check.verification.driver import Driver
from onnxpost.graphs import Graph
from onnxpost.inference.layouts import to_padded
from onnxpost.model.structure import all_nodes, declared_shape, required_inputs
from onnxpost.model.tiled import per_tile_model
from onnxpost.rewrite.splicing.append import append
from onnxpost.scenes import generate_scene
from onnxpost.workflows.attach import attach_and_report
from tests.support.helpers import KINDS, SHAPES, session
from tests.support.networks import fitted, network

MAX_DET, TOP_K, MIN_SIZE, SCORE, CLASS_SCORE = 12, 9, 3, 1e-6, 1e-3
FRAME = (150, 200)
OUTPUTS = {
    "padded": {"boxes": (MAX_DET, 4), "scores": (MAX_DET,), "labels": (MAX_DET,), "count": ()},
    "efficientnms": {
        "num_dets": (1,),
        "det_boxes": (MAX_DET, 4),
        "det_scores": (MAX_DET,),
        "det_classes": (MAX_DET,),
    },
    "ultralytics": {"output0": (MAX_DET,)},
    "flat": {"output": (7,)},
}
SWITCHES = """tunable require_thresholds static portable fuse standalone dynamic multi_label
    agnostic plus_one classes class_score names"""
CHOICES = {
    "nms": KINDS,
    "layout": list(OUTPUTS),
    "pixels": [None, "rgb", "bgr", "rgba", "nv12", "nv21", "i420", "yuyv", "grey"],
    "frame": [None, FRAME],
    "pitch": [None, 1024],
    "rotate": [None, 90],
    "yuv": [None, "bt709"],
    "fit": [None, "tight", "native"],
    "rounding": [None, "down"],
    "interpolation": [None, "pillow-bicubic"],
    "tile": [None, 96],
    "size": [None, (128, 192)],
    "batch": [None, 2, "any"],
    "top_k": [None, TOP_K],
    "min_size": [None, MIN_SIZE],
    **dict.fromkeys(SWITCHES.split(), (None, True)),
}
# Every option meets these heads, and one head of each coding meets each kind of NMS,
# layout and switch below.
VARIED_HEADS = ["yolov8", "yolov8-seg", "yolov8-pose", "yolov8-obb", "yolov8-cut"]
# BlazeFace is left out: random weights give its boxes negative sizes, and a frame then shows none.
CODINGS = """fastestdet ultraface centerface retinanet ssd yolox yunet yolov2 detr rtdetr
    yolov5 yolov5-seg fcos nanodet scrfd yolofastestv2 yolov5-stock yolov10-pose yolov10-obb"""
FOR_EVERY_HEAD = {name: CHOICES[name] for name in ("nms", "layout", "tunable", "static", "fuse")}
FOR_EVERY_HEAD["portable"] = None, True
FOR_EVERY_HEAD |= {"standalone": (None, True), "dynamic": (None, True), "pixels": [None, "rgb"]}
# Choices that cannot go together, and what the refusal says. ANY is any value but None.
ANY = object()
CONFLICTS = [
    ({"static": True, "layout": "flat"}, "cannot be --static"),
    ({"static": True, "nms": "matrix", "top_k": None}, "choose that number"),
    ({"static": True, "fuse": True}, "--static forbids"),
    ({"static": True, "tile": ANY}, "unlike --static"),
    ({"portable": True, "layout": "flat"}, "cannot be .*--portable"),
    ({"portable": True, "top_k": None}, "which --top-k gives"),
    ({"portable": True, "static": True}, "drop --static"),
    ({"portable": True, "fuse": True}, "--portable forbids"),
    ({"portable": True, "tile": ANY}, "unlike --portable"),
    ({"portable": True, "batch": "any"}, "give --batch a number"),
    ({"portable": True, "pixels": ANY, "frame": None}, "give the frames' size"),
    ({"portable": True, "fit": "tight", "frame": None}, "give --size or --frame"),
    ({"fit": "native", "portable": True}, "each frame's own size"),
    ({"fit": "native", "size": ANY}, "each frame's own size"),
    ({"fit": "native", "dynamic": None}, "needs a detector of any size"),
    ({"pitch": ANY, "frame": None}, "add --frame"),
    ({"rotate": ANY, "pixels": None, "frame": None, "tile": None}, "--rotate turns"),
    *(({"yuv": ANY, "pixels": each}, "in YUV") for each in (None, "rgb", "bgr", "rgba", "grey")),
    ({"standalone": True, "frame": ANY}, "--standalone leaves out"),
    ({"layout": "ultralytics", "frame": ANY}, "cannot feed frames"),
    ({"standalone": True, "pixels": ANY}, "--standalone leaves out"),
    ({"standalone": True, "tile": ANY}, "--standalone leaves out"),
    ({"standalone": True, "fuse": True}, "--standalone leaves out"),
    ({"standalone": True, "size": ANY, "dynamic": None}, "must be changed first"),
    ({"standalone": True, "batch": ANY}, "must be changed first"),
    ({"standalone": True, "fit": "tight"}, "must be changed first|--standalone"),
    ({"layout": "ultralytics", "pixels": ANY}, "cannot feed frames"),
    ({"layout": "ultralytics", "tile": ANY}, "cannot feed frames"),
    ({"layout": "ultralytics", "require_thresholds": True}, "feeds no thresholds"),
    ({"layout": "ultralytics", "head": "yolox"}, "feeds only RGB / 255"),
    ({"tile": ANY, "nms": "none"}, "needs NMS to merge"),
    ({"tile": ANY, "head": "yolov8-seg"}, "cannot join the masks"),
    ({"tile": ANY, "batch": ANY}, "one frame at a time"),
]


def is_refused(case):
    def holds(name, wanted):
        return case.get(name) is not None if wanted is ANY else case.get(name) == wanted

    return any(all(holds(*each) for each in clash.items()) for clash, _ in CONFLICTS)


def pairwise(choices):
    """Few cases that hold every pair which can go together, found greedily among random ones."""
    rng = random.Random(0)

    def draw():
        """Leaving out a random share of the options makes more of the cases possible."""
        share = rng.random()
        return {
            name: v[0] if rng.random() < share and v[0] is None else rng.choice(v)
            for name, v in choices.items()
        }

    drawn = (draw() for _ in range(12_000))
    allowed = [(case, {*combinations(case.items(), 2)}) for case in drawn if not is_refused(case)]
    missing = set().union(*(pairs for _, pairs in allowed))
    for least_new in (100, 60, 40, 25, 16, 12, 9, 7, 5, 4, 3, 2, 1):
        for case, pairs in allowed:
            if len(missing & pairs) >= least_new:
                missing -= pairs
                yield case


def attach(head, dynamic=False, **options):
    own = fitted(head)
    # A head without grids still needs some network to give it rows.
    grids = own if own.priors else own.replace(priors={"strides": [8]})
    batch = "B" if dynamic and "B" in own.tensors[0].axes else 1
    joined = not any(tensor.is_map for tensor in own.tensors) and not own.has("label")
    size = ("H", "W") if dynamic else (96, 160)
    detector = network(grids, size, joined=joined, batch=batch, shuffled=False)
    detector.metadata_props.add(key="imgsz", value="[96, 160]")
    if own.has("label"):
        detector = with_whole_labels(detector)
    last = own.foreground.stop - 1
    names = [f"class {label}" for label in range(own.num_classes)]
    values = {"classes": [own.foreground.start], "class_score": {last: CLASS_SCORE}, "names": names}
    options |= {name: value for name, value in values.items() if options.get(name)}
    options |= {"preprocess": options.get("pixels") and True, "max_det": MAX_DET, "score": SCORE}
    if options.get("top_k"):
        options["top_k_per"] = "image"
    if options.get("layout") == "ultralytics" and head != "yolox":
        options |= {"channels": "rgb", "mean": [0] * 3, "std": [255] * 3}
    return attach_and_report(detector, head=own, **options)


def with_whole_labels(detector):
    graph, first = Graph(17), detector.graph.output[0]
    rows = graph.existing(first.name, declared_shape(first))
    graph.output(
        "rows", graph.op("Concat", rows[..., :5], rows[..., 5:6] * 0, rows[..., 6:], axis=2)
    )
    for other in detector.graph.output[1:]:
        graph.output(f"{other.name}_", graph.existing(other.name, declared_shape(other)))
    return append(detector, graph, {})


def label(case):
    return "-".join(k if v is True or k == "top_k" else str(v) for k, v in case.items() if v)


CASES = [
    *pairwise({"head": VARIED_HEADS} | CHOICES),
    *pairwise({"head": CODINGS.split(), "top_k": [TOP_K]} | FOR_EVERY_HEAD),
]


@pytest.mark.parametrize("case", CASES, ids=label)
def test_choices_keep_their_promises_together(case, monkeypatch):
    # These detectors are too small to gain from fusing.
    monkeypatch.setattr("onnxpost.rewrite.fusing.fusing_pays", lambda *_: True)
    monkeypatch.setattr("onnxpost.rewrite.fusing.costs.NODE", 0)
    result = attach(**case)
    model, recipe = result.model, result.recipe
    assert result.verification.compared > 0

    required = [value.name for value in required_inputs(model.graph)]
    probe = result.prepared.detector.probe
    driver = Driver(probe, per_tile_model(model), recipe.replace(options=recipe.options.of_a_tile))
    feeds = driver.noise[0].feeds
    if case.get("tile") and case["frame"]:
        feeds["image"] = driver.frames_of(generate_scene(0).image, recipe.options.camera)
    feeds |= {"score_threshold": SCORE, "iou_threshold": 0.7, "sigma": 0.5}
    outputs = session(model)(
        **{name: np.asarray(feeds[name], getattr(feeds[name], "dtype", "f")) for name in required}
    )
    shapes = OUTPUTS[case["layout"]]
    assert list(outputs)[: len(shapes)] == list(shapes)
    assert all(outputs[name].shape[1 : 1 + len(rest)] == rest for name, rest in shapes.items())
    check_inputs(case, model, required)
    check_detections(case, recipe, to_padded(outputs, recipe, len(feeds[required[0]])))
    operators = {node.op_type for node in all_nodes(model)}
    if case["static"] or case["portable"]:
        assert not {"NonZero", "NonMaxSuppression"} & operators
    if case["portable"]:
        assert not {"If", "Loop"} & operators


def check_inputs(case, model, required):
    inputs = {value.name: declared_shape(value) for value in model.graph.input}
    assert ("score_threshold" in required) == bool(case.get("require_thresholds"))
    assert ("score_threshold" in inputs) == bool(case["tunable"] or case.get("require_thresholds"))
    shape = inputs[required[0]]
    if case.get("pitch"):
        assert shape[2:] == (case["pitch"],)
    elif case["pixels"] or case.get("frame"):
        channels = {"rgb": (3,), "bgr": (3,), "rgba": (4,), "yuyv": (2,)}.get(
            case["pixels"] or "rgb", ()
        )
        assert (required[0], shape[3:]) == ("image", channels)
    elif case.get("size") and not (case["dynamic"] or case["fit"] or case["tile"]):
        assert shape[2:] == case["size"]
    if case.get("batch"):
        assert shape[0] == 2 if case["batch"] == 2 else isinstance(shape[0], str)


def check_detections(case, recipe, found):
    real = found["labels"] >= 0
    boxes, scores, labels = (found[name][real] for name in ("boxes", "scores", "labels"))
    assert found["count"].max() <= (TOP_K if case["top_k"] and not case.get("tile") else MAX_DET)
    assert found["count"].sum() == len(scores)
    assert (scores > SCORE).all()
    assert (np.diff(found["scores"]) <= 0).all()
    if case.get("classes"):
        assert {*labels.tolist()} <= {recipe.head.foreground.start}
    if case.get("class_score"):
        assert (scores[labels == recipe.head.foreground.stop - 1] > CLASS_SCORE).all()
    if case.get("min_size") and not recipe.options.preprocess:  # frames clip boxes afterwards
        assert (boxes[:, 2:] - boxes[:, :2] + recipe.options.plus_one >= MIN_SIZE - 1e-3).all()
    if case.get("names"):
        assert recipe.names[0] == "class 0"


def clashing(clash):
    case = {name: CHOICES[name][-1] if value is ANY else value for name, value in clash.items()}
    return {"top_k": TOP_K} | case if "portable" in case else case


@pytest.mark.parametrize(("clash", "reason"), CONFLICTS, ids=[reason for _, reason in CONFLICTS])
def test_choices_that_clash_are_refused(clash, reason):
    with pytest.raises(OnnxpostError, match=reason):
        attach(**{"head": "yolov8"} | clashing(clash))


NEED_THE_HEAD = (
    "choose that number",
    "must be changed",
    "needs a detector",
    "only RGB / 255",
    "join the masks",
)
EARLY = [each for each in CONFLICTS if not any(part in each[1] for part in NEED_THE_HEAD)]


@pytest.mark.parametrize(("clash", "reason"), EARLY, ids=[reason for _, reason in EARLY])
def test_choices_that_clash_on_any_detector_are_refused_before_it_is_read(clash, reason):
    case = clashing(clash)
    with pytest.raises(OnnxpostError, match=reason):
        attach_and_report("missing.onnx", preprocess=case.get("pixels") and True, **case)


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"head": "yolov88"}, "there is no head"),
        ({"names": "missing.txt"}, "cannot read missing.txt"),
        ({"classes": ["cirle"]}, "Did you mean 'circle'"),
        ({"names": ["a", "b", "c"], "class_score": {"circle": 0.5}}, "there is no class 'circle'"),
        ({"class_score": {"circle": 2}}, "scores from 0 to below 1"),
        ({"classes": [-1]}, "numbers from 0"),
        ({"classes": []}, "one or more names"),
        ({"std": [1e-40, 1, 1]}, "at least 0.05"),
        ({"mean": [1e39, 0, 0]}, "at most 65,535"),
        ({"size": (1, 1)}, "sides of 16 or more"),
        ({"pixels": "nv12"}, "frames that --preprocess takes"),
    ],
)
def test_mistakes_are_refused_before_the_search_for_the_head(mistake, reason, monkeypatch):
    monkeypatch.delattr("onnxpost.workflows.prepare.examine")
    with pytest.raises(OnnxpostError, match=reason):
        attach_and_report(SHAPES, **mistake)


def test_a_head_file_may_give_what_a_flag_needs():
    head = {"extends": "yolov8", "defaults": {"preprocess": True}}
    assert attach_and_report(SHAPES, head=head, pixels="nv12").recipe.options.preprocess


def test_a_photo_that_confirms_the_head_is_not_overwritten(tmp_path):
    Image.new("RGB", (64, 64)).save(photo := tmp_path / "photo.png")
    with pytest.raises(OnnxpostError, match="is an input"):
        attach_and_report(SHAPES, photo, images=[photo])
