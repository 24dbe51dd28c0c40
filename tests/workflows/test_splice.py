"""`onnxpost.splice` puts a user's graph on a model as `attach` puts ours."""

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.graphs import Graph
from onnxpost.scenes import generate_scene
from onnxpost.testing import assert_detections_close, assert_host_unchanged
from tests.support.helpers import SHAPES, passthrough, session

X = np.float32([[1, 2, 3]])


def doubled(outputs):
    return {name: value * 2 for name, value in outputs.items()}


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_new_outputs_may_take_the_old_names_at_any_opset(opset):
    model = onnxpost.splice(passthrough([["B", 3]], opset), doubled)
    assert session(model)(in0=X)["out0"].tolist() == [[2, 4, 6]]
    assert model.opset_import[0].version == max(opset, 11)


def test_one_value_may_be_several_outputs():
    model = onnxpost.splice(SHAPES, lambda found: dict.fromkeys("abc", found["output0"]))
    assert [value.name for value in model.graph.output] == ["a", "b", "c"]


def test_twice_over():
    model = onnxpost.splice(onnxpost.splice(passthrough([[1, 3]]), doubled), doubled)
    assert session(model)(in0=X)["out0"].tolist() == [[4, 8, 12]]


def test_external_data_is_carried_to_another_folder(tmp_path):
    onnx.save(onnx.load(SHAPES), tmp_path / "in.onnx", save_as_external_data=True)
    (tmp_path / "out").mkdir()
    onnxpost.splice(tmp_path / "in.onnx", doubled, tmp_path / "out/model.onnx")
    assert_host_unchanged(SHAPES, tmp_path / "out/model.onnx")
    with pytest.raises(OnnxpostError, match="would be overwritten"):
        onnxpost.splice(tmp_path / "in.onnx", doubled, tmp_path / "in.onnx")


def test_a_model_that_keeps_its_outputs_still_runs_and_verifies():
    attached, image = onnxpost.attach(SHAPES), generate_scene(0).image
    model = onnxpost.splice(attached, lambda found: found | {"any": found["count"] > 0})
    assert onnxpost.verify(SHAPES, model)
    assert_detections_close(onnxpost.Detector(model)(image), onnxpost.Detector(attached)(image))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda outputs: None, "must return a dict"),
        (lambda outputs: {}, "must return a dict"),
        (lambda outputs: outputs["out0"], "must return a dict"),
        (lambda outputs: {"y": X}, "must return a dict"),
        (lambda outputs: {"y": Graph().input("x", [1])}, "must return a dict"),
        (lambda outputs: {"in0": outputs["out0"] * 2}, "has an input 'in0'"),
        (lambda outputs: {"y": outputs["out0"].graph.input("in0", [1])}, "has an input 'in0'"),
    ],
)
def test_mistakes_are_named(build, cause):
    with pytest.raises(OnnxpostError, match=cause):
        onnxpost.splice(passthrough([[1, 3]]), build)


@pytest.mark.parametrize("pixels", ["rgb", "nv12", "yuyv"])
def test_a_splice_reads_the_inputs_and_a_detector_gives_its_outputs(pixels):
    def added(found):
        frames = found["boxes"].graph.inputs["image"]
        sides = found["boxes"][..., 2:] - found["boxes"][..., :2]
        width = frames.graph.pack([frames.size(2)])
        return found | {"areas": sides[..., 0] * sides[..., 1], "width": width}

    model = onnxpost.attach(SHAPES, preprocess=True, pixels=pixels, verify=False)
    photo = Image.fromarray(generate_scene(3).image[:, :140])
    for found in onnxpost.Detector(onnxpost.splice(model, added))([photo, photo]):
        areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1)
        assert len(areas) > 1
        np.testing.assert_allclose(found.extras["areas"], areas, rtol=1e-5)
        assert found.extras["width"] == 140
