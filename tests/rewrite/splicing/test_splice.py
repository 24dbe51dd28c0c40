"""Attaching leaves the detector whole, whatever it is like."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import onnxpost
from onnxpost import OnnxpostError, reference
from onnxpost.model import save
from onnxpost.model.structure import all_names, all_nodes, metadata_of, opset_of
from onnxpost.scenes import generate_scene
from onnxpost.spec.recipe import RECIPE_KEY, read_recipe
from tests.support.helpers import (
    KINDS,
    OPSETS,
    SHAPES,
    assert_same_detections,
    boxes_detector,
    crowd,
    floats,
    passthrough,
    session,
)


def attach_and_compare(detector, *, inputs=("in0", "in1"), boxes_gain=1, **options):
    model = onnxpost.attach(detector, head="boxes", **options)
    onnx.checker.check_model(model, full_check=True)
    boxes, scores = crowd(0, batch=2)
    found = session(model)(**dict(zip(inputs, (boxes, scores), strict=True)))
    options.pop("outputs", None)
    assert list(found) == ["boxes", "scores", "labels", "count"]
    options.pop("tunable", None)
    assert_same_detections(found, reference.nms(boxes * boxes_gain, scores, **options))
    return model


def parsed(body, opset=17, ir=8, functions=""):
    return parser.parse_model(f"""
        <ir_version: {ir}, opset_import: ["" : {opset}, "local" : 1]>
        detector (float[B, N, 4] in0, float[B, N, 3] in1) => (float[B, N, 4] a, float[B, N, 3] b)
        {body} {functions}""")


@pytest.mark.parametrize("opset", [o for o in (11, 12, 13, 17, 18, 21, 24) if o in OPSETS])
@pytest.mark.parametrize("kind", ["hard", "soft-gaussian"])
def test_the_detector_stays_as_it_is(opset, kind):
    detector = boxes_detector(opset=opset)
    detector.doc_string, detector.producer_name = "mine", "exporter"
    helper.set_model_props(detector, {"author": "é"})
    before = detector.SerializeToString()
    model = attach_and_compare(detector, nms=kind)
    assert detector.SerializeToString() == before
    assert (opset_of(model), model.ir_version) == (opset, detector.ir_version)
    assert model.graph.node[:2] == detector.graph.node[:]
    assert (model.doc_string, model.producer_name) == ("mine", "exporter")
    assert list(metadata_of(model)) == ["author", RECIPE_KEY]
    assert {node.domain for node in all_nodes(model)} == {""}


def test_an_old_opset_is_converted():
    detector = parsed(
        "<float two = {2}> { a = Mul(in0, two) b = Clip<min=0.0>(in1) }", opset=9, ir=3
    )
    detector.graph.input.append(helper.make_tensor_value_info("two", 1, []))
    model = attach_and_compare(detector, boxes_gain=2)
    assert opset_of(model) == 11
    assert [value.name for value in model.graph.input] == ["in0", "in1"]
    assert all(node.name for node in model.graph.node)


def test_a_conversion_that_changes_the_result_is_refused(monkeypatch):
    # Some versions of the converter get a shrinking Resize wrong without a word.
    wrong = parsed("{ a = Neg(in0) b = Abs(in1) }", opset=11)
    monkeypatch.setattr(onnx.version_converter, "convert_version", lambda *_: wrong)
    with pytest.raises(OnnxpostError, match=r"changes its output 'a'.*opset 11"):
        onnxpost.attach(parsed("{ a = Abs(in0) b = Abs(in1) }", opset=10), head="boxes")


def test_ir_3_at_a_new_opset():
    detector = boxes_detector(opset=11)
    detector.ir_version = 3
    assert attach_and_compare(detector).ir_version == 3
    attach_and_compare(detector, tunable=True)


def test_our_output_names_in_the_detector():
    model = attach_and_compare(boxes_detector(names=["boxes", "scores"]))
    assert read_recipe(model).renamed == {"boxes": "raw_boxes", "scores": "raw_scores"}
    attach_and_compare(boxes_detector(names=["count", "raw_count"]))


def test_our_inner_names_in_the_detectors_subgraphs():
    ours = sorted(all_names(onnxpost.attach(boxes_detector(), nms="soft-linear").graph))
    detector = parsed("""<bool yes = {1}> {
        a = If(yes) <then_branch = t () => (float[B, N, 4] boxes) { boxes = Identity(in0) },
                     else_branch = e () => (float[B, N, 4] labels) { labels = Neg(in0) }>
        b = Identity(in1) }""")
    hidden = [numpy_helper.from_array(floats(9), name) for name in ours if "onnxpost/" in name]
    detector.graph.node[0].attribute[0].g.initializer.extend(hidden)
    attach_and_compare(detector, nms="soft-linear")


@pytest.mark.parametrize("opset", [10, 17])
def test_local_functions(opset):
    twice = f'<domain: "local", opset_import: ["" : {opset}]> Twice (x) => (y) {{ y = Add(x, x) }}'
    detector = parsed("{ a = local.Twice(in0) b = Identity(in1) }", opset, functions=twice)
    model = attach_and_compare(detector, boxes_gain=2)
    assert opset < 11 or model.functions[:] == detector.functions[:]


def test_inner_tensors_as_outputs():
    detector = parsed("{ inner = Add(in0, in0) a = Neg(inner) b = Identity(in1) }")
    attach_and_compare(detector, outputs=["inner", "b"], boxes_gain=2)
    with pytest.raises(OnnxpostError, match="no tensor 'iner'; try inner"):
        onnxpost.attach(detector, outputs=["iner", "b"])


@pytest.mark.parametrize("kind", ["hard", "soft-linear"])
def test_float16_areas_do_not_overflow(kind):
    model = onnxpost.attach(boxes_detector(80, dtype=np.float16), head="boxes", nms=kind)
    scores = np.zeros((1, 2, 80), np.float16)
    scores[..., 79] = 0.9, 0.8
    found = session(model)(in0=np.float16([[[0, 0, 300, 300]] * 2]), in1=scores)
    assert (found["count"][0], found["labels"][0, 0], found["boxes"].dtype) == (1, 79, np.float32)


def shared_scale_detector(joiner):
    return parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        detector (float[1, 4, 21] in0, float[1, 2, 21] in1) => (float[1, 6, 21] out)
        <float scale = {{2.7}}> {{
            {joiner}
            q = QuantizeLinear(joined, scale)
            out = DequantizeLinear(q, scale) }}""")


@pytest.mark.parametrize("last", ["joined = Identity(both)", "joined = Relu(both)"])
def test_a_shared_int8_scale_is_removed(last):
    detector = shared_scale_detector(f"both = Concat<axis=1>(in0, in1) {last}")
    found = session(onnxpost.attach(detector, head="yolov8"))(
        in0=np.full((1, 4, 21), 20, np.float32), in1=np.full((1, 2, 21), 0.9, np.float32)
    )
    assert (found["count"], found["scores"][0, 0]) == (1, np.float32(0.9))
    with pytest.raises(OnnxpostError, match="drop --standalone"):
        onnxpost.attach(detector, head="yolov8", standalone=True)


@pytest.mark.parametrize(
    ("shape", "classes"), [([1, 5, 8400], 1), ([1, 6, 8400], 2), ([1, 84, 21], 80)]
)
def test_class_counts(shape, classes):
    model = onnxpost.attach(passthrough([shape]), head="yolov8", top_k=1000)
    assert read_recipe(model).head.num_classes == classes
    head = np.zeros(shape, np.float32)
    head[0, :4, 7], head[0, -1, 7] = (20, 30, 10, 20), 0.9
    found = session(model)(in0=head)
    assert (found["count"][0], found["labels"][0, 0]) == (1, classes - 1)
    assert found["boxes"].shape == (1, 300, 4)
    assert found["boxes"][0, 0].tolist() == [15, 20, 25, 40]


def test_yolov5_multiplies_by_objectness():
    head = np.zeros((1, 63, 7), np.float32)
    head[0, 5], head[0, 9] = [20, 30, 10, 20, 0.5, 0.1, 0.8], [5, 5, 2, 2, 0.3, 0.8, 0]
    found = session(onnxpost.attach(passthrough([head.shape]), head="yolov5"))(in0=head)
    assert (found["count"][0], found["labels"][0, 0]) == (1, 1)
    assert found["scores"][0, 0] == pytest.approx(0.4)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_the_prefilter_hides_nothing_behind_a_bad_score(bad):
    head = np.zeros((1, 7, 21), np.float32)
    head[0, :, 3] = 20, 30, 10, 20, bad, 0.8, 0
    found = session(onnxpost.attach(passthrough([head.shape]), head="yolov8"))(in0=head)
    assert (found["count"][0], found["labels"][0, 0]) == (1, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_one_file_at_any_batch_and_size(kind):
    bare, spliced = session(SHAPES), session(onnxpost.attach(SHAPES, nms=kind))
    for batch, height, width in [(1, 96, 96), (2, 320, 192), (7, 160, 160), (1, 640, 640)]:
        scenes = [generate_scene(seed, max(height, width)).image for seed in range(batch)]
        images = floats(scenes)[:, :height, :width].transpose(0, 3, 1, 2) / 255
        head = bare(images=images)["output0"].transpose(0, 2, 1)
        boxes = reference.convert_boxes(head[..., :4], "cxcywh", "xyxy")
        expected = reference.nms(boxes, head[..., 4:], nms=kind)
        assert_same_detections(spliced(images=images), expected)


def test_tunable_thresholds():
    run = session(onnxpost.attach(boxes_detector(), nms="soft-linear", score=0.5, tunable=True))
    boxes, scores = crowd(0)
    counts = set()
    for given in ({}, {"score": 0.1}, {"score": 0.9}, {"iou": 0.2}):
        found = run(
            in0=boxes, in1=scores, **{f"{k}_threshold": floats(v) for k, v in given.items()}
        )
        options = {"nms": "soft-linear", "score": 0.5} | given
        assert_same_detections(found, reference.nms(boxes, scores, **options))
        counts.add(found["count"][0])
    assert len(counts) == 4


def test_only_the_thresholds_that_apply_are_inputs():
    model = onnxpost.attach(boxes_detector(), nms="soft-gaussian", tunable=True)
    assert [value.name for value in model.graph.input][2:] == ["score_threshold", "sigma"]


def test_standalone():
    assert len(onnxpost.attach(SHAPES, standalone=True).SerializeToString()) < 30_000
    detector = boxes_detector(names=["boxes", "probabilities"])
    model = onnxpost.attach(detector, standalone=True)
    boxes, scores = crowd(3, batch=2)
    found = session(model)(raw_boxes=boxes, probabilities=scores)
    assert_same_detections(found, reference.nms(boxes, scores))


def test_external_data_comes_along(tmp_path):
    (tmp_path / "a").mkdir()
    source = tmp_path / "a" / "détecteur 1.onnx"
    onnx.save(onnx.load(SHAPES), source, save_as_external_data=True, location="weights")
    onnxpost.attach(source, tmp_path / "out.onnx")
    with pytest.raises(OnnxpostError, match="is an input"):
        onnxpost.attach(source, tmp_path / "a" / "weights")
    with pytest.raises(OnnxpostError, match="not loaded"):
        onnxpost.attach(onnx.load(source, load_external_data=False))
    (tmp_path / "a" / "weights").unlink()
    assert onnxpost.verify(SHAPES, tmp_path / "out.onnx")
    with pytest.raises(OnnxpostError, match="external data"):
        onnxpost.attach(source)


@pytest.mark.parametrize("absolute", [False, True])
def test_external_data_outside_the_folder_is_refused(tmp_path, absolute):
    model = onnx.load(SHAPES)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    for entry in (
        e for t in model.graph.initializer for e in t.external_data if e.key == "location"
    ):
        entry.value = str(tmp_path / "weights") if absolute else "../weights"
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(OnnxpostError, match="external data"):
        onnxpost.attach(tmp_path / "a" / "m.onnx")


def test_a_model_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "MOST_INLINE_BYTES", 100_000)
    for _ in range(2):
        onnxpost.attach(SHAPES, tmp_path / "out.onnx")
    (data,) = tmp_path.glob("out.onnx.*.data")
    assert (tmp_path / "out.onnx").stat().st_size < 200_000 < data.stat().st_size < 1_000_000
    assert onnxpost.verify(SHAPES, tmp_path / "out.onnx")


def test_duplicate_metadata_keys():
    detector = boxes_detector()
    for value in "ab":
        detector.metadata_props.add(key="k", value=value)
    attach_and_compare(detector)


def test_the_recipe_is_versioned_json():
    model = onnxpost.attach(boxes_detector(), sigma=0.3)
    stored = json.loads(metadata_of(model)[RECIPE_KEY])
    assert (stored["version"], stored["options"]["sigma"]) == (2, 0.3)
    for text, message in [(json.dumps(stored | {"version": 99}), "upgrade"), ("[", "damaged")]:
        helper.set_model_props(model, {RECIPE_KEY: text})
        with pytest.raises(OnnxpostError, match=message):
            onnxpost.inspect(model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("static", [False, True])
def test_a_detector_with_no_anchors_at_all(kind, static):
    detector = passthrough([[1, 0, 4], [1, 0, 3]])
    run = session(
        onnxpost.attach(
            detector, head="boxes", nms=kind, static=static, top_k=9 if kind == "matrix" else None
        )
    )
    found = run(in0=np.zeros((1, 0, 4), "f"), in1=np.zeros((1, 0, 3), "f"))
    assert (found["count"].tolist(), found["boxes"].shape) == ([0], (1, 300, 4))
