"""Attaching to a model that onnxpost wrote."""

import pytest

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.heads import HEADS
from onnxpost.spec.recipe import read_recipe
from onnxpost.workflows.attach import attach_and_report
from tests.rewrite.restoring.forms import FORMS, KNOWN, bare, with_nms
from tests.support.helpers import SHAPES, boxes_detector

NEW = {"score": 0.1, "iou": 0.5, "max_det": 40, "verify": False, **KNOWN}
FIRST = [
    {"nms": "soft-gaussian", "multi_label": True, "classes": [1], "layout": "flat"},
    {"preprocess": True, "tunable": True, "pixels": "bgr"},
    {"layout": "ultralytics", "static": True, "names": ["a", "b", "c"]},
]


def same_bytes(first, second):
    return first.SerializeToString() == second.SerializeToString()


@pytest.mark.parametrize("first", FIRST)
@pytest.mark.parametrize("detector", [SHAPES, with_nms(*FORMS["decoded after the top k"][:2])])
def test_the_result_is_that_of_attaching_to_the_original(detector, first):
    once = onnxpost.attach(detector, verify=False, score=0.6, fit="letterbox", **KNOWN, **first)
    again = NEW | {"preprocess": not first.get("preprocess"), "fit": "letterbox"}
    direct = onnxpost.attach(detector, names=first.get("names"), **again)
    assert same_bytes(onnxpost.attach(once, **again), direct)


def test_tensors_get_back_the_names_that_ours_took():
    detector = boxes_detector(names=["boxes", "scores"])
    once = onnxpost.attach(detector, verify=False)
    again = NEW | {"layout": "flat"}
    assert same_bytes(onnxpost.attach(once, **again), onnxpost.attach(detector, **again))


def test_thresholds_and_preparation_carry_over():
    once = onnxpost.attach(bare(), verify=False, **KNOWN, score=0.6, iou=0.3, fill=7, nms="matrix")
    twice = onnxpost.attach(once, iou=0.4)
    options = read_recipe(twice).options
    assert (options.score, options.iou, options.fill, options.nms) == (0.6, 0.4, 7, "hard")
    assert onnxpost.verify(once, twice)


@pytest.mark.parametrize("fit", ["tight", "letterbox"])
def test_a_dynamic_detector_keeps_the_size_that_frames_are_scaled_to(fit):
    once = onnxpost.attach(SHAPES, verify=False, preprocess=True, fit=fit, size=(192, 256))
    assert same_bytes(onnxpost.attach(once, verify=False, preprocess=True), once)


@pytest.mark.parametrize("option", ["fuse", "standalone"])
def test_a_model_that_no_longer_holds_its_detector_is_refused(option):
    once = onnxpost.attach(SHAPES, verify=False, **{option: True})
    with pytest.raises(OnnxpostError, match=f"--{option}.*original file"):
        onnxpost.attach(once)


def test_class_names_carry_over():
    once = onnxpost.attach(SHAPES, verify=False, names="ball,box,-")
    recipe = read_recipe(onnxpost.attach(once, verify=False, classes=["box"]))
    assert (recipe.names, recipe.options.classes) == ({0: "ball", 1: "box"}, (1,))


def test_a_head_file_rules_over_the_old_thresholds():
    detector = with_nms(*FORMS["decoded after the top k"][:2])
    head = {"extends": "yolov8", "defaults": {"score": 0.61, "iou": 0.31, "sigma": 0.21}}
    options = read_recipe(onnxpost.attach(detector, head=head, iou=0.41, **KNOWN)).options
    assert (options.score, options.iou, options.sigma) == (0.61, 0.41, 0.21)


def test_a_switch_that_was_turned_off_is_named_by_its_own_flag():
    head = HEADS["yolov8"].replace(defaults={"agnostic": True})
    once = onnxpost.attach(SHAPES, head=head, verify=False, agnostic=False, batch=2)
    again = attach_and_report(once, verify=False)
    assert again.prepared.restored.notes[-1].endswith("to keep them: --per-class")


def test_what_does_not_carry_over_is_named():
    first = {
        "nms": "soft-linear",
        "iou": 0.4,
        "preprocess": True,
        "pixels": "bgr",
        "layout": "flat",
    }
    once = onnxpost.attach(SHAPES, verify=False, **first)
    again = attach_and_report(once, verify=False, preprocess=True, layout="padded")
    assert again.prepared.restored.notes[-1].endswith("to keep them: --nms, --pixels")
    assert len(attach_and_report(once, verify=False, **first).prepared.restored.notes) == 1


@pytest.mark.parametrize("name", ["twice", "scores"])
def test_a_graph_of_the_users_own_is_never_dropped(name):
    once = onnxpost.attach(SHAPES, verify=False)
    own = onnxpost.splice(once, lambda found: {**found, name: found["scores"] * 2})
    with pytest.raises(OnnxpostError, match="a graph was spliced onto this model"):
        onnxpost.attach(own, verify=False)
