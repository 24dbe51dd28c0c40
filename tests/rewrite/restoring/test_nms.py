"""Replacing the NMS that a detector was exported with."""

from functools import cache

import numpy as np
import onnx
import pytest

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.check.verification.checks.swap import check_swap
from onnxpost.check.verification.report import Verification
from onnxpost.model.structure import all_nodes, upstream
from onnxpost.model.support import is_ours
from onnxpost.rewrite.restoring import restore
from onnxpost.spec.recipe import read_recipe
from tests.rewrite.restoring.forms import (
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
from tests.support.helpers import photo_feed, session


def detections(model, **options):
    found = onnxpost.Detector(onnxpost.attach(model, verify=False, **KNOWN, **options))(scene())
    assert len(found.scores) > 1
    return np.column_stack([found.boxes, found.scores, found.labels])


@cache
def bare_detections(**options):
    return detections(bare(), head="yolov8", **options)


@pytest.mark.parametrize("form", FORMS)
def test_a_plain_attach_keeps_the_old_settings_and_new_ones_rule(form):
    outputs, nodes, options = FORMS[form]
    model, old = with_nms(outputs, nodes), {"score": 0.3, "iou": 0.45, **options}
    restored, report = restore(model), Verification()
    assert {name: value for name, value in restored.defaults.items() if value} == old
    assert_nothing_of_the_old_nms_stays(restored.model)
    check_swap(restored, report)
    assert not report.faults
    assert report.compared_with_old > 10
    new = {"score": 0.002, "iou": 0.9, "max_det": 120, "nms": "soft-linear"}
    modes = {name: value for name, value in options.items() if value is True}
    found = detections(model, **new)
    assert len(found) > 30
    np.testing.assert_allclose(found, bare_detections(**new, **modes), atol=1e-3)


def assert_nothing_of_the_old_nms_stays(model):
    graph = model.graph
    needed = upstream(graph, [value.name for value in graph.output])
    assert all(needed.intersection(node.output) for node in graph.node)
    assert {each.name for each in (*graph.input, *graph.initializer)} <= needed
    assert not {"score", "iou", "apart", "picks"} & needed
    assert [each.domain for each in model.opset_import] == [""]
    onnx.checker.check_model(model, full_check=True)


def test_boxes_stay_in_the_coordinates_of_the_old_outputs():
    expected = bare_detections(score=0.3, iou=0.45, multi_label=True)
    model = onnxpost.attach(with_nms("out", RESCALED))
    found = session(model)(**photo_feed(model, scene()))
    boxes = found["boxes"][0, : found["count"][0]] / 2 + [10, 0, 10, 0]
    np.testing.assert_allclose(boxes.clip(0, 160), expected[:, :4], atol=1e-3)


def test_a_cap_on_anchors_is_no_cap_on_candidates_and_clipping_is_kept():
    nodes = f"""
        {BEST_ANCHORS.format("i20")}
        picks = NonMaxSuppression(b, s, i50, iou, score)
        keep = Gather<axis=1>(picks, i02)
        kb = GatherND(b, keep)
        out = Min(kb, side)
    """
    restored, report = restore(with_nms("out", nodes)), Verification()
    assert "top_k" not in restored.defaults
    assert "clipped" in restored.notes[-1]
    check_swap(restored, report)
    assert report.compared_with_old > 3
    assert not report.faults


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["RetinaNet", "FasterRCNN"])
def test_torchvisions_whole_models(kind, tmp_path):
    torch = pytest.importorskip("torch")
    detection = pytest.importorskip("torchvision.models.detection")
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    own = {"anchor_generator": anchors, "score_thresh": 0.005, "detections_per_img": 100}
    if kind == "FasterRCNN":
        own = {"rpn_anchor_generator": anchors, "rpn_post_nms_top_n_test": 50}
    model = getattr(detection, kind)(backbone, 4, min_size=96, max_size=128, **own).eval()
    for weights in model.parameters():  # as initialised, all scores are nearly equal
        weights.data += torch.randn_like(weights) * (0.1 if kind == "RetinaNet" else 0)
    image, path = torch.rand(3, 150, 170), tmp_path / "whole.onnx"
    torch.onnx.export(model, ([image],), path, dynamo=False, opset_version=17, input_names=["x"])
    spliced = onnxpost.attach(path, **KNOWN)
    found, (expected,) = session(spliced)(x=image.numpy()), model([image])
    assert found["count"] == len(expected["boxes"]) > 20
    np.testing.assert_allclose(found["boxes"][0, :5], expected["boxes"][:5].detach(), atol=0.01)
    np.testing.assert_array_equal(found["labels"][0, :5], expected["labels"][:5])
    left = [n for n in all_nodes(restore(onnx.load(path)).model) if "NonMax" in n.op_type]
    assert len(left) == (kind == "FasterRCNN")


def test_attach_says_what_it_removed_and_verify_repeats_the_comparison(cli, tmp_path):
    old, new = tmp_path / "old.onnx", tmp_path / "new.onnx"
    onnx.save(with_nms(*FILTERED), old)
    result = cli("attach", old, "-o", new, "--nms", "soft-gaussian")
    assert "NonMaxSuppression (score 0.3, IoU 0.45, at most 20 boxes)" in result.out
    assert "equal those of the old NMS" in result.out
    assert all(is_ours(n.name) for n in all_nodes(onnx.load(new)) if n.op_type == "NonZero")
    report = onnxpost.verify(old, new, [scene(1), scene(2)])
    assert report.ok
    assert report.compared_with_old > onnxpost.verify(old, new).compared_with_old > 0


@pytest.mark.parametrize(
    "misread", [{"iou": 0.7}, {"agnostic": True}, {"max_det": 10}, {"score": 0.99}, {"iou": 0.43}]
)
def test_the_comparison_catches_a_misread_setting(misread):
    outputs, nodes = FILTERED
    restored = restore(
        with_nms(outputs, nodes if "max_det" in misread else nodes.replace("i20", "i200"))
    )
    restored.swap.settings.options.update(misread)
    check_swap(restored, report := Verification())
    assert "differ between the model's own NMS and ours" in report.faults[0]


def test_the_comparison_catches_a_misread_head():
    restored = restore(with_nms(*FILTERED))
    restored.swap.head = restored.head.replace(box="cxcywh")
    check_swap(restored, report := Verification())
    assert report.faults


def test_the_old_cap_on_candidates_goes_with_the_old_thresholds():
    model = with_nms(*FORMS["decoded after the top k"][:2])
    assert read_recipe(onnxpost.attach(model, verify=False, iou=0.6)).options.top_k == 200
    assert read_recipe(onnxpost.attach(model, verify=False, score=0.01)).options.top_k is None


def test_a_familys_name_gives_only_its_image_preparation():
    recipe = read_recipe(onnxpost.attach(with_nms(*FILTERED), head="yolov8", verify=False))
    assert (recipe.head.name, recipe.head.num_classes, recipe.options.iou) == ("restored", 3, 0.45)


def test_named_outputs_must_lie_before_the_old_nms():
    model = with_nms(*FILTERED)
    with pytest.raises(OnnxpostError, match="'kb' comes after the model's own NMS"):
        onnxpost.attach(model, outputs=["kb", "ks"])
    spliced = onnxpost.attach(model, outputs=["corners", "classes"])
    assert read_recipe(spliced).options.iou == 0.45
    assert "picks" not in {name for node in spliced.graph.node for name in node.output}
    assert onnxpost.verify(model, spliced)


def test_layers_that_run_on_the_picks_are_refused_with_the_way_that_works():
    with pytest.raises(OnnxpostError, match=r"layers compute 'points'.*--outputs") as refusal:
        onnxpost.attach(with_nms("out, points", FILTERED[1] + "points = Gemm<transB=1>(kb, kb)"))
    assert "Mask R-CNN" not in str(refusal.value)
    with pytest.raises(OnnxpostError, match=r"layers compute 'mask'.*onnxpost chain"):
        onnxpost.attach(with_nms("out, mask", FILTERED[1] + "mask = RoiAlign(images, kb, keep)"))


def test_a_model_of_boxes_and_scores_without_an_image():
    text = """<ir_version: 8, opset_import: ["" : 17]>
        nms (float[1, 30, 4] b, float[1, 2, 30] s) => (int64[K, 3] kept)
        <int64[1] cap = {9}, float[1] iou = {0.5}> { kept = NonMaxSuppression(b, s, cap, iou) }"""
    assert read_recipe(onnxpost.attach(onnx.parser.parse_model(text))).options.max_det == 18
    with pytest.raises(OnnxpostError, match="never keeps a box"):
        onnxpost.attach(onnx.parser.parse_model(text.replace("{9}", "{0}")))


@pytest.mark.parametrize(("given", "iou", "score"), [("", 0, 0), (', iou, ""', 0.45, 0)])
def test_a_threshold_that_the_operator_is_not_given_is_0(given, iou, score):
    defaults = restore(with_nms("kb, ks", PICKS.replace(", iou, score", given))).defaults
    assert (defaults["iou"], defaults["score"]) == (iou, score)


def test_an_nms_among_proposals_stays():
    model = with_nms("second", FILTERED[1] + "second = Gemm<transB=1>(kb, kb)")
    assert restore(model).model is model


@pytest.mark.parametrize(
    "name", ["peers/yolov8n_ultralytics_nms", "wild/yolox_naruto_nms", "wild/blazeface_nms"]
)
def test_published_detectors_agree_with_their_own_nms(zoo, name):
    restored, report = restore(onnx.load(zoo / f"{name}.onnx")), Verification()
    check_swap(restored, report, [zoo / "images" / "bus.jpg"])
    assert not report.faults
    assert report.compared_with_old > 10
