"""`verify` must fail on broken models, and pass on rounding differences."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image

import onnxpost
from onnxpost import OnnxpostError, VerificationError, reference
from onnxpost.check.verification import verify_model
from onnxpost.check.verification.compare.outputs import _told_apart_by_keypoints, compare, unpadded
from onnxpost.check.verification.compare.rounding import Decoded
from onnxpost.check.verification.report import Fault, Verification
from onnxpost.graphs import detections
from onnxpost.graphs.suppression import hard
from onnxpost.model.runtime import Session
from onnxpost.model.structure import all_nodes, metadata_of, rename
from onnxpost.reference.suppression import Pairs
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import Options
from onnxpost.workflows.attach import attach_and_report
from tests.rewrite.restoring.forms import KNOWN, bare
from tests.support.fusable import however_small  # noqa: F401
from tests.support.helpers import KINDS, SHAPES, boxes_detector, floats, passthrough
from tests.support.networks import fitted, network

DETECTOR = passthrough([[1, 9, 2100]])


def attach(**options):
    return onnxpost.attach(DETECTOR, head="yolov8", verify=False, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_model_passes(kind):
    report = onnxpost.verify(DETECTOR, attach(nms=kind))
    assert report.ok
    assert report.compared > 300
    assert f"{report.compared} detections" in str(report)


@pytest.mark.parametrize(
    ("claimed", "built"),
    [
        ({}, {"score": 0.251}),
        ({}, {"score": 0.249}),
        ({"score": 0.001}, {"score": 0.0011}),
        ({}, {"iou": 0.705}),
        ({}, {"iou": 0.695}),
        ({"max_det": 2}, {"iou": 0.695}),
        ({"nms": "soft-linear"}, {"iou": 0.705}),
        ({"nms": "soft-gaussian"}, {"sigma": 0.505}),
        ({"nms": "soft-gaussian"}, {"nms": "soft-linear"}),
        ({"nms": "matrix"}, {"sigma": 0.505}),
        ({"nms": "matrix"}, {"nms": "soft-gaussian"}),
        ({"static": True}, {"iou": 0.705}),
        ({"layout": "flat"}, {"score": 0.251}),
        ({}, {"layout": "efficientnms"}),
        ({"layout": "ultralytics"}, {"layout": "flat"}),
        ({}, {"nms": "none"}),
        ({}, {"plus_one": True}),
        ({}, {"agnostic": True}),
        ({}, {"multi_label": True}),
        ({}, {"classes": [0, 1, 3, 4]}),
        ({}, {"top_k": 299}),
        ({}, {"max_det": 299}),
        ({"tunable": True}, {"score": 0.26}),
        ({"tunable": True}, {"tunable": False}),
    ],
    ids=str,
)
def test_a_model_that_differs_from_its_recipe_fails(claimed, built):
    model = attach(**claimed | built)
    helper.set_model_props(model, metadata_of(attach(**claimed)))
    report = onnxpost.verify(DETECTOR, model)
    assert report.faults
    assert not report


def test_swapped_axes_fail():
    model = attach()
    last = next(node for node in model.graph.node if node.output[0] == "boxes")
    last.output[0] = "unswapped"
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, 0, 3, 2]), "order"))
    model.graph.node.append(helper.make_node("Gather", ["unswapped", "order"], ["boxes"], axis=2))
    assert "should not be there" in str(onnxpost.verify(DETECTOR, model))


def test_a_score_equal_to_the_threshold_must_not_pass():
    model = attach()
    (node,) = (node for node in all_nodes(model) if node.name == "onnxpost/select/greater")
    node.op_type = "GreaterOrEqual"
    assert "scores around the threshold" in str(onnxpost.verify(DETECTOR, model))


def test_the_wrong_class_among_equals_fails():
    model = attach()
    for node in all_nodes(model):
        if node.op_type == "ArgMax":
            node.attribute.append(helper.make_attribute("select_last_index", 1))
    assert "equal classes" in str(onnxpost.verify(DETECTOR, model))


@pytest.mark.parametrize("kind", ["soft-linear", "soft-gaussian", "matrix"])
@pytest.mark.parametrize("error", [0.995, 1.005])
def test_a_wrong_threshold_for_decayed_scores_fails(kind, error, monkeypatch):
    sound = detections.suppress

    def miswired(found, rules):
        return sound(found, replace(rules, score=rules.score * error))

    monkeypatch.setattr(detections, "suppress", miswired)
    assert "a score that decays to" in " ".join(onnxpost.verify(DETECTOR, attach(nms=kind)).faults)


def test_a_detector_with_an_output_that_is_not_read():
    detector = onnx.load(SHAPES)
    detector.graph.output.append(
        helper.make_empty_tensor_value_info(detector.graph.node[3].output[0])
    )
    assert onnxpost.verify(detector, onnxpost.attach(detector, verify=False)).ok


def test_a_folder_of_images(tmp_path):
    Image.fromarray(generate_scene(0).image).save(tmp_path / "scene.png")
    assert onnxpost.verify(SHAPES, onnxpost.attach(SHAPES), tmp_path).compared_in_images


def test_a_changed_weight_fails():
    model = onnxpost.attach(SHAPES)
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 1.01, weight.name))
    assert "right original" in str(onnxpost.verify(SHAPES, model))


def test_a_float16_detector_behind_frames_of_one_size_passes():
    half, photo = convert_float_to_float16(bare()), generate_scene(0).image
    model = onnxpost.attach(half, frame=(150, 200), verify=False, **KNOWN)
    report = onnxpost.verify(half, model, [photo])
    assert report.ok, report
    assert report.compared_in_images


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({}, 1),
        ({"preprocess": True}, 2),
        ({"tile": 128}, 3),
        ({"fuse": True, "preprocess": True}, 6),
    ],
    ids=str,
)
def test_the_network_runs_seldom(options, runs, monkeypatch):
    """A large detector takes seconds for each run."""
    attached = attach_and_report(detector := bare(), verify=False, **KNOWN, **options)
    first, load, run, seen = detector.graph.node[0].name, Session.__init__, Session.__call__, []

    def loading(session, model, **settings):
        load(session, model, **settings)
        session.is_whole = any(node.name == first for node in all_nodes(model))

    def running(session, feeds):
        seen.append(getattr(session, "is_whole", True))
        return run(session, feeds)

    monkeypatch.setattr(Session, "__init__", loading)
    monkeypatch.setattr(Session, "__call__", running)
    assert verify_model(attached.prepared.detector.probe, attached.model)
    assert sum(seen) == runs


def test_images_are_counted_apart():
    report = onnxpost.verify(SHAPES, onnxpost.attach(SHAPES), [generate_scene(0).image])
    assert report.ok
    assert 0 < report.compared_in_images < 20


def test_no_detections_is_no_pass():
    assert not Verification()
    assert "Not verified" in str(Verification())


def test_attach_writes_nothing_that_fails(tmp_path, monkeypatch, cli):
    sound = hard.native_nms
    monkeypatch.setattr(hard, "native_nms", lambda *given: sound(*given[:-1], given[-1] * 0))
    with pytest.raises(VerificationError):
        onnxpost.attach(SHAPES, tmp_path / "out.onnx")
    assert cli("attach", SHAPES, "-o", tmp_path / "out.onnx").status == 1
    assert not list(tmp_path.iterdir())
    assert cli("attach", SHAPES, "-o", tmp_path / "out.onnx", "--no-verify").status == 0
    assert cli("verify", SHAPES, tmp_path / "out.onnx").status == 1


def test_the_wrong_files_are_named():
    for first, second, message in [
        (attach(), DETECTOR, "original first"),
        (DETECTOR, DETECTOR, "no onnxpost recipe"),
        (onnx.load(SHAPES), attach(), "no tensor out0"),
    ]:
        with pytest.raises(OnnxpostError, match=message):
            onnxpost.verify(first, second)
    with pytest.raises(OnnxpostError, match="takes no image"):
        onnxpost.verify(
            boxes_detector(), onnxpost.attach(boxes_detector()), [generate_scene(0).image]
        )


# The second box sits at the IoU threshold, and the third is suppressed only if the second is not.
BOXES = floats([[[0, 0, 10, 10], [0, 0, 10, 5], [0, 0, 10, 4], [50, 50, 60, 60]]])
SCORES = floats([[[0.9], [0.8], [0.7], [0.3]]])


def judge(built, claimed, scores=SCORES, seen=SCORES, exact=False):
    report = Verification()
    (answer,) = unpadded(reference.nms(BOXES, seen, **claimed | built), 1, Options(), {})
    compare(answer, Decoded(BOXES[0], scores[0], BOXES[0]), Options(**claimed), report, exact)
    return report


def test_a_rounding_difference_at_the_iou_threshold_and_what_follows_from_it_pass():
    assert judge({"iou": 0.49999}, {"iou": 0.5}).rounding_differences == 1
    assert judge({"iou": 0.49999}, {"iou": 0.5, "nms": "soft-linear"}).rounding_differences == 1
    with pytest.raises(Fault, match="row 1 should be"):
        judge({"iou": 0.499}, {"iou": 0.501})


def test_a_rounding_difference_at_the_score_threshold_passes_only_where_scores_are_computed():
    nudged = SCORES + np.float32(1e-7)
    assert judge({}, {"score": 0.3}, seen=nudged).rounding_differences == 1
    with pytest.raises(Fault, match="should not be there"):
        judge({}, {"score": 0.3}, seen=nudged, exact=True)
    with pytest.raises(Fault, match="is missing"):
        judge({"score": 0.31}, {"score": 0.299})


def test_a_rounding_difference_excuses_nothing_else():
    with pytest.raises(Fault, match="is missing"):
        judge({"iou": 0.49999, "score": 0.35}, {"iou": 0.5})


@pytest.mark.parametrize("kind", ["soft-gaussian", "matrix"])
def test_a_near_tie_may_rounding_difference_but_an_exact_one_may_not(kind):
    tied, tipped = floats([[[0.8], [0.8], [0], [0]]]), floats([[[0.8], [0.8000001], [0], [0]]])
    assert judge({}, {"nms": kind}, tied, tipped).rounding_differences == 1
    with pytest.raises(Fault, match="row 0"):
        judge({}, {"nms": kind}, tied, tipped, exact=True)


@pytest.mark.parametrize("layout", ["padded", "efficientnms"])
@pytest.mark.parametrize("pair", list(combinations(range(4), 2)), ids=str)
@pytest.mark.parametrize("fault", ["order", "names"])
def test_outputs_that_change_places_fail(layout, pair, fault):
    model = attach(layout=layout, max_det=4)
    first, second = (model.graph.output[at].name for at in pair)
    if fault == "names":
        rename(model.graph, {first: second, second: first})
    else:
        places = [value.name for value in model.graph.output]
        places[pair[0]], places[pair[1]] = second, first
        model.graph.output.sort(key=lambda value: places.index(value.name))
    assert "its outputs are" in str(onnxpost.verify(DETECTOR, model))


@pytest.mark.parametrize("level", ["BASIC", "ALL"])
def test_a_model_that_onnxruntime_has_optimised_is_explained(level, tmp_path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
    )
    onnxruntime.InferenceSession(onnxpost.attach(SHAPES, fuse=True).SerializeToString(), options)
    with pytest.raises(OnnxpostError, match="optimiser"):
        onnxpost.verify(SHAPES, tmp_path / "optimised.onnx")


def test_keypoints_tell_apart_boxes_that_a_frame_clips_alike():
    boxes, scores = np.array([[41, 0, 41, 32]] * 2 + [[0, 0, 9, 9]], "f"), np.full((3, 1), 0.5, "f")
    keypoints, kept = (
        np.arange(6.0).reshape(3, 1, 2),
        Pairs(np.array([0]), np.array([0]), scores[0]),
    )
    decoded = Decoded(boxes, scores, boxes)
    meant = [_told_apart_by_keypoints(kept, keypoints[[n]], decoded, keypoints) for n in (1, 2)]
    assert meant[0].anchors == [1]
    assert meant[1].anchors != [2]  # which has another box


def test_wrong_keypoints_in_a_frame_are_caught():
    head = fitted("scrfd")
    detector, options = network(head), {"preprocess": True, "verify": False}
    right = onnxpost.attach(detector, head=head, **options)
    wrong = onnxpost.attach(detector, head=head.replace(keypoint_shift=0.01), **options)
    helper.set_model_props(wrong, metadata_of(right))
    assert onnxpost.verify(detector, right)
    assert "keypoints differ" in onnxpost.verify(detector, wrong).faults[0]
