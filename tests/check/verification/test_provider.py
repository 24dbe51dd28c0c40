"""`verify --provider`, on Qualcomm's emulation where it is installed."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import onnxpost
from compatibility import detectors
from onnxpost import OnnxpostError, Options, Result
from onnxpost.check.verification.checks import provider as provider_check
from onnxpost.check.verification.checks.provider import FLOAT16, FLOAT32, compare_results
from onnxpost.check.verification.report import Fault, OnProvider
from tests.support.helpers import floats

DETECTOR = detectors.shapes_model()
A, NEAR_A, B = [0, 0, 100, 100], [0, 0, 100, 85], [200, 0, 300, 100]


def result(*rows):
    boxes, scores = zip(*rows, strict=True)
    return Result(floats(boxes), floats(scores), np.zeros(len(rows), np.int32))


def compared(cpu, other, slack=FLOAT16):
    report = OnProvider("any", slack.name, (0, 0), (0, 0))
    compare_results(cpu, other, Options(), slack, report)
    return report.compared


@pytest.mark.parametrize(
    ("other", "pairs"),
    [
        ([([0.5, 0, 100, 101], 0.89), (B, 0.61)], 2),
        ([(A, 0.9), (B, 0.6), ([400, 0, 500, 100], 0.26)], 2),  # just above the threshold
        ([(NEAR_A, 0.9), (B, 0.6)], 1),  # its rival won
        ([(A, 0.9), (B, 0.6), ([0, 0, 100, 69], 0.5)], 2),  # just below the IoU threshold
    ],
)
def test_rounding_is_explained(other, pairs):
    assert compared(result((A, 0.9), (B, 0.6)), result(*other)) == pairs


@pytest.mark.parametrize(
    ("other", "fault"),
    [
        ([(A, 0.9), (NEAR_A, 0.89), (B, 0.6)], "is extra"),
        ([(A, 0.9)], "is missing"),
        ([(A, 0.9), (B, 0.5)], "is missing"),
        ([(A, 0.9), ([230, 0, 330, 100], 0.6)], "is missing"),
    ],
)
def test_anything_else_is_a_fault(other, fault):
    with pytest.raises(Fault, match=fault):
        compared(result((A, 0.9), (B, 0.6)), result(*other))


def test_float32_explains_less_and_keypoints_count():
    cpu = replace(result((A, 0.9)), keypoints=floats([[[50, 50]]]))
    with pytest.raises(Fault, match="is missing"):
        compared(cpu, replace(cpu, scores=floats([0.89])), FLOAT32)
    with pytest.raises(Fault, match="keypoints"):
        compared(cpu, replace(cpu, keypoints=floats([[[50, 70]]])))


def test_the_cpu_is_a_provider_too():
    report = onnxpost.verify(DETECTOR, onnxpost.attach(DETECTOR, verify=False), provider="cpu")
    assert report.ok
    assert (report.provider.precision, report.provider.box_error) == ("float32", 0)
    assert report.provider.detector_nodes[0] == report.provider.detector_nodes[1] > 20


def test_a_full_frame_follows_the_empty_one(monkeypatch):
    class Stale(provider_check.Session):
        """From its third run on, the whole model on the provider loses every detection."""

        def __init__(self, model, providers=None):
            super().__init__(model, providers=providers)
            self.sound_runs = 2 if providers and model == spliced else 99

        def __call__(self, feeds):
            found, self.sound_runs = super().__call__(feeds), self.sound_runs - 1
            return found if self.sound_runs >= 0 else found | {"count": found["count"] * 0}

    spliced = onnxpost.attach(DETECTOR, verify=False)
    monkeypatch.setattr(provider_check, "Session", Stale)
    assert "is missing" in str(onnxpost.verify(DETECTOR, spliced, provider="cpu"))


def test_a_provider_that_takes_no_node_is_an_error(cli, tmp_path):
    if "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("this build has no provider that takes nothing")
    onnxpost.attach(DETECTOR, model := tmp_path / "m.onnx", verify=False)
    ran = cli("run", model, tmp_path, "--provider", "azure")
    assert ran.status == 2
    assert "took none" in ran.err
    with pytest.raises(OnnxpostError, match="took none"):
        onnxpost.verify(DETECTOR, model, provider="azure")


@pytest.mark.parametrize("provider", ["cpu:", "cpu:threads", "cpu:=1", "", "os.path", "extensions"])
def test_a_misspelt_provider_is_refused(provider):
    model = onnxpost.attach(DETECTOR, verify=False)
    with pytest.raises(OnnxpostError, match=r"give a provider's options|has no provider"):
        onnxpost.Detector(model, providers=[provider])


@pytest.mark.parametrize(
    "options",
    [
        {"nms": "soft-gaussian", "preprocess": True},
        {"nms": "soft-gaussian", "portable": True, "top_k": 128, "frame": (320, 252), "std": 255},
    ],
    ids=str,
)
def test_the_detector_stays_on_the_npu(options):
    pytest.importorskip("onnxruntime_qnn")
    model = onnxpost.attach(DETECTOR, verify=False, **options)
    report = onnxpost.verify(DETECTOR, model, provider="qnn")
    assert report.ok, report
    there = report.provider
    assert there.precision == "float16"
    assert there.detector_nodes[0] >= there.detector_nodes[1] - 2 > 20
    assert (there.our_nodes[0] == there.our_nodes[1]) == ("portable" in options)
