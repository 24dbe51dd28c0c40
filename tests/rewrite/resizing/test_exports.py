"""Real detectors, rewritten, against real exports at the new size."""

import numpy as np
import onnx
import pytest

from onnxpost.rewrite.resizing import resize
from onnxpost.spec.options import Options
from tests.support.helpers import session


@pytest.mark.parametrize("size", [(384, 640), (736, 96)])
def test_yolov8n_gives_the_dynamic_exports_outputs(zoo, size):
    resized = resize(onnx.load(zoo / "models" / "yolov8n.onnx"), Options(size=size))
    images = np.random.default_rng(0).random((1, 3, *size), np.float32)
    expected = session(zoo / "models" / "yolov8n_dynamic.onnx")(images=images)
    np.testing.assert_allclose(
        session(resized)(images=images)["output0"], expected["output0"], 1e-5
    )


def test_an_ultralytics_export_with_attention_masks_and_top_k(tmp_path, monkeypatch):
    torch, ultralytics = pytest.importorskip("torch"), pytest.importorskip("ultralytics")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    network = ultralytics.YOLO("yolo26n-seg.yaml")
    # With the statistics of a batch, an untrained network's outputs depend on its input.
    for module in network.model.modules():
        module.momentum = 1.0
    network.model.train()(torch.rand(4, 3, 128, 128))

    def export(size, batch):
        settings = {"format": "onnx", "simplify": False, "nms": False, "verbose": False}
        return onnx.load(network.export(imgsz=size, batch=batch, **settings))

    resized = resize(export((128, 128), 1), Options(size=(64, 160), batch=2))
    images = np.random.default_rng(0).random((2, 3, 64, 160), np.float32)
    found, expected = (session(model)(images=images) for model in (resized, export((64, 160), 2)))
    assert expected["output0"].shape == (2, 210, 38)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 1e-4, 1e-4, strict=True)
