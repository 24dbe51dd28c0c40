"""Heads, anchors and image preparations are established by showing the detector pictures."""

import gc
import json
import re
import weakref

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.graphs import Graph, ops
from onnxpost.heads import HEADS
from onnxpost.heads.head_files import head_file, look_up
from onnxpost.heads.measurement import TopRows, measure
from onnxpost.heads.parts import YOLO_ANCHORS
from onnxpost.heads.pictures import drawn_picture
from onnxpost.heads.recognition import Evidence, recognise
from onnxpost.heads.verdict import UndecidedHead
from onnxpost.model.probe import Probe
from onnxpost.model.structure import rename
from onnxpost.rewrite.splicing.append import append
from onnxpost.rewrite.splicing.bare_detector import examine
from onnxpost.scenes import generate_scene
from tests.support.helpers import SHAPES
from tests.support.networks import fitted, network

SCENES = [generate_scene(seed).image for seed in range(4)]


def shapes_with(change):
    """The bundled detector without class names, whose output [B, 7, N] goes through `change`."""
    detector, graph = onnx.load(SHAPES), Graph(17)
    helper.set_model_props(detector, {"imgsz": "[160, 160]"})
    for name, value in change(graph.existing("output0", ["B", 7, "N"])).items():
        graph.output(name, value)
    return append(detector, graph, {})


def shapes_after(*steps):
    """The bundled detector behind some (operator, constant) steps."""
    detector = onnx.load(SHAPES)
    old, name = detector.graph.input[0].name, "pixels"
    rename(detector.graph, {old: "scaled"})
    detector.graph.input[0].name = name
    for at, (operator, constant) in enumerate(steps):
        result = "scaled" if at == len(steps) - 1 else f"step{at}"
        detector.graph.initializer.append(onnx.numpy_helper.from_array(constant, f"k{at}"))
        detector.graph.node.insert(
            at, helper.make_node(operator, [name, f"k{at}"], [result], result)
        )
        name = result
    return detector


def test_boxes_on_the_objects_measure_1_and_moved_ones_less():
    pictures = [drawn_picture(index, (200, 200)) for index in range(3)]
    boxes = np.concatenate([each.objects for each in pictures]).astype(np.float32)
    places = np.repeat(range(3), [len(each.objects) for each in pictures])
    ones = np.ones(len(boxes))
    exact, moved = (
        measure(TopRows(places, ones, ones[:, None], boxes + shift), pictures) for shift in (0, 15)
    )
    assert exact.is_confirmed and exact.agreement > 0.92
    assert not moved.is_confirmed and moved.agreement < 0.6


def test_photos_confirm_a_detector_that_knows_none_of_the_drawn_objects():
    assert onnxpost.inspect(SHAPES).confirmation.decoding.kind == "stated"
    known = onnxpost.inspect(SHAPES, images=SCENES).confirmation.decoding
    assert known.kind == "confirmed" and "4 photos, moved, scaled and mirrored" in known.text


def y_first(table):
    x, y, width, height, scores = ops.split(table.transpose(0, 2, 1), [1, 1, 1, 1, 3])
    corners = [y - height / 2, x - width / 2, y + height / 2, x + width / 2]
    return {"a": scores, "b": ops.concat(corners, 2) / 160}


def apart(table):
    centres, sizes, scores = ops.split(table.transpose(0, 2, 1), [2, 2, 3])
    return {"a": sizes, "b": scores, "c": centres}


@pytest.mark.parametrize(
    ("change", "keys", "outputs"),
    [
        (y_first, {"box": "xyxy", "y_first": True, "normalised": True}, {"box": "b"}),
        (apart, {"box": "cxcywh", "y_first": False}, {"position": "c", "size": "a"}),
    ],
)
def test_a_form_that_no_family_has_is_put_together_from_parts(change, keys, outputs):
    found = examine(shapes_with(change), evidence=Evidence(images=SCENES)).recognition
    assert found.confirmation.decoding.kind == "confirmed"
    assert found.head.model_dump(include=set(keys)) == keys
    read = {t.columns[0]: name for t, name in zip(found.head.tensors, found.outputs, strict=True)}
    assert outputs.items() <= read.items()
    onnxpost.attach(shapes_with(change), head=found.head, outputs=found.outputs)


def with_maps(rows, channels):
    """The rows, and a map such as an exporter leaves in for a tracker."""
    return {"rows": rows, "maps": rows[:, :channels, :400].reshape(-1, channels, 20, 20)}


def test_a_feature_map_does_not_turn_classes_into_mask_coefficients():
    head = examine(
        shapes_with(lambda rows: with_maps(rows, 1)), evidence=Evidence(images=SCENES)
    ).recognition.head
    assert (head.name, head.num_classes) == ("yolov8", 3)


def test_good_boxes_do_not_confirm_columns_that_nothing_explains():
    def with_coefficients(rows):
        return {"rows": ops.concat([rows, rows[:, 4:6] - 0.5], 1)}

    with pytest.raises(UndecidedHead, match=r"holds boxes, but .* its other columns"):
        onnxpost.attach(shapes_with(with_coefficients), images=SCENES)


def test_a_search_keeps_no_model_alive():
    probe = Probe(onnx.load(SHAPES), ["output0"])
    assert recognise(probe, None, {}, Evidence(), ordered=False).head.name == "yolov8"
    watched = weakref.ref(probe)
    del probe
    gc.collect()
    assert watched() is None


def test_a_named_head_whose_boxes_miss_is_refused_with_the_evidence():
    wrong = {"extends": "yolov8", "y_first": True}
    with pytest.raises(OnnxpostError, match=r"Read as yolov8, .*Use --head yolov8"):
        examine(onnx.load(SHAPES), wrong, evidence=Evidence(images=SCENES))


@pytest.mark.parametrize(
    ("steps", "mean", "std"),
    [
        ([("Div", np.float32(255))], 0, 1),
        ([("Mul", np.float32(0.5)), ("Add", np.float32(0.5))], 127.5, 127.5),
    ],
)
def test_scaling_inside_the_graph_is_not_applied_twice(steps, mean, std):
    defaults = examine(shapes_after(*steps)).recognition.head.defaults
    assert (defaults["mean"], defaults["std"]) == ([mean] * 3, [std] * 3)


def test_photos_replace_a_convention_under_which_nothing_is_found():
    keys = {"extends": "yolox", "box": "cxcywh", "tensors": HEADS["yolov8"].tensors}
    found = examine(onnx.load(SHAPES), keys, evidence=Evidence(images=SCENES)).recognition
    assert found.head.defaults["std"] == [255] * 3


def test_a_given_preparation_rules_and_is_not_called_confirmed():
    choices, evidence = {"mean": [0] * 3, "std": [1] * 3}, Evidence(images=SCENES)
    found = examine(onnx.load(SHAPES), evidence=evidence, choices=choices).recognition
    assert found.head.defaults["std"] == [1] * 3 and found.confirmation.pixels.kind == "given"
    assert "/ 255 does better on 4 photos" in found.confirmation.doubts[0]


def test_an_unknown_coding_is_refused_and_its_saved_head_cannot_be_used_by_mistake(tmp_path):
    with pytest.raises(UndecidedHead, match="--expect"):
        onnxpost.attach(network(fitted("yolov5-stock")))
    onnxpost.inspect(network(fitted("yolov5-stock")), save_head=tmp_path / "head.toml")
    text = (tmp_path / "head.toml").read_text("utf-8")
    with pytest.raises(OnnxpostError, match="tensors is missing"):
        look_up(tmp_path / "head.toml")
    (tmp_path / "head.toml").write_text(re.sub("(?m)^# ", "", text[text.index("# version") :]))
    assert look_up(tmp_path / "head.toml").heads[0].box == "yolov5"


@pytest.mark.parametrize("name", HEADS)
def test_a_saved_head_means_the_same(name, tmp_path):
    head = fitted(name)
    (tmp_path / "a.toml").write_text(head_file(head, ["a\nnote \x1b[0m"]), "utf-8")
    assert look_up(tmp_path / "a.toml").heads == [head]


def test_inspect_saves_a_head_that_attach_takes_and_both_say_what_is_known(cli, tmp_path):
    path, out = tmp_path / "yolov6.toml", tmp_path / "out.onnx"  # a family's name means nothing
    shown = cli("inspect", SHAPES, "--save-head", path)
    attached = cli("attach", SHAPES, "-o", out, "--head", path)
    assert shown.status == attached.status == 0
    assert all("Fit  " in each.out and "Decoding    " in each.out for each in (shown, attached))
    assert json.loads(cli("inspect", SHAPES, "--json").out)["confirmation"]["doubts"] == []
    assert "input" in cli("inspect", SHAPES, "--save-head", SHAPES).err


def test_saving_a_head_again_keeps_the_edits(tmp_path):
    path = tmp_path / "head.toml"
    onnxpost.inspect(SHAPES, save_head=path)
    onnxpost.inspect(SHAPES, save_head=path)
    path.write_text(edited := path.read_text() + "# mine\n")
    with pytest.raises(OnnxpostError, match="would lose its contents"):
        onnxpost.inspect(SHAPES, save_head=path)
    assert path.read_text() == edited


def test_only_a_classifier_is_called_one():
    detector = shapes_with(lambda table: {"scores": ops.reduce_max(table[:, 4:], 2)})
    with pytest.raises(OnnxpostError, match="like a classifier"):
        examine(detector)
    with pytest.raises(OnnxpostError) as refusal:
        examine(shapes_with(lambda table: {"rows": table[:, :3]}))
    assert "classifier" not in str(refusal.value)


def test_the_same_input_gives_the_same_bytes():
    first, second = (onnxpost.attach(SHAPES, images=SCENES[:3], verify=False) for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()


def test_a_head_that_verifies_and_finds_garbage_is_refused(zoo):
    with pytest.raises(OnnxpostError, match=r"is no scrfd head.*Read as retinaface"):
        examine(onnx.load(zoo / "wild" / "retina_plate.onnx"), "scrfd")


def with_other_anchors(zoo, factors):
    """YOLOv5's raw maps, changed so that they need anchors larger by `factors` [3, 3, 2]."""
    detector, graph = onnx.load(zoo / "models" / "yolov5n_raw.onnx"), Graph(17)
    for name, side, level in zip(("p3", "p4", "p5"), (80, 40, 20), factors, strict=True):
        gains = np.ones((3, 85))
        gains[:, 2:4] = level**-0.5
        maps = ops.sigmoid(graph.existing(name, [1, 255, side, side]))
        graph.output(f"{name}_changed", maps * gains.reshape(255, 1, 1))
    return append(detector, graph, {})


def test_anchors_of_its_own_are_not_taken_for_stock_ones(zoo):
    factors = np.random.default_rng(0).uniform(1, 1.5, (3, 3, 2))
    found = examine(with_other_anchors(zoo, factors), complete=False).recognition
    errors = abs(np.array(found.head.priors.sizes) / (factors * YOLO_ANCHORS["yolov5"]) - 1)
    assert "no stock set" in found.question and np.median(errors) < 0.06


def test_close_ups_give_the_small_anchors_too(zoo, tmp_path):
    factors = np.random.default_rng(0).uniform(1, 1.5, (3, 3, 2))
    photos = [zoo / "coco" / "images" / f"{number:012}.jpg" for number in (153299, 168974, 223747)]
    reports = onnxpost.run(onnxpost.attach(zoo / "models" / "yolov5n.onnx", verify=False), photos)
    (tmp_path / "e.json").write_text(json.dumps({"images": [vars(each) for each in reports]}))
    head = onnxpost.inspect(
        with_other_anchors(zoo, factors), expect=tmp_path / "e.json"
    ).fitted_head
    np.testing.assert_allclose(head.priors.sizes, factors * YOLO_ANCHORS["yolov5"], rtol=0.1)


def test_photos_alone_do_not_choose_among_stock_anchors(zoo):
    """On these, YOLOv7's anchors give the more consistent boxes."""
    photos = sorted((zoo / "coco").rglob("*.jpg"))[::5][:16]
    head = onnxpost.inspect(zoo / "models" / "yolov5n_raw.onnx", images=photos).fitted_head
    assert np.array_equal(head.priors.sizes, YOLO_ANCHORS["yolov5"])


def test_one_untrained_class_column_is_left_out_of_the_score(zoo):
    detector, graph = onnx.load(zoo / "models" / "yolov5n.onnx"), Graph(17)
    rows = graph.existing("output0", [1, 25200, 85])[:, :, :6]
    graph.output("rows", rows * [1, 1, 1, 1, 1, 0] + [0, 0, 0, 0, 0, 0.5])
    helper.set_model_props(detector, {"names": "['thing']", "stride": "32"})
    head = examine(append(detector, graph, {}), "yolov7").recognition.head
    assert head.tensors[0].columns == ("box", "classes", "unused")


@pytest.mark.parametrize(("sides", "fit"), [((20, 32), "stretch"), (("H", "W"), "tight")])
def test_detr_keeps_the_aspect_ratio_where_its_export_allows(sides, fit):
    graph, rng = Graph(), np.random.default_rng(0)
    queries = ops.softmax(graph.input("image", [1, 3, *sides])[:, :, :20, :32].reshape(1, 60, 32))
    graph.output("boxes", ops.sigmoid(queries @ rng.normal(size=(32, 4))))
    graph.output("logits", queries @ rng.normal(size=(32, 3)) + [-5, -5, 9])
    defaults = examine(graph.to_model()).recognition.head.defaults
    assert (defaults["fit"], defaults.get("stride")) == (fit, 1 if fit == "tight" else None)


@pytest.mark.parametrize("has_names", [True, False])
def test_one_poor_photo_does_not_replace_the_usual_reading(has_names):
    detector = onnx.load(SHAPES) if has_names else shapes_with(lambda rows: {"rows": rows * 1})
    for photo in (np.tile(SCENES[0], (2, 3, 1)), SCENES[1][:60], np.tile(SCENES[2], (3, 3, 1))):
        found = onnxpost.inspect(detector, images=photo)
        assert (found.head, found.num_classes) == ("yolov8", 3)
