"""eval --baseline and --min-ap."""

import onnx
import pytest

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.testing import assert_accuracy
from tests.support.helpers import SHAPES
from tests.support.labelled import write_coco, write_scenes
from tests.support.mutations import retrained


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return folder / "images", write_coco(folder / "labels.json", write_scenes(folder, 20))


def built(detector=SHAPES, **options):
    return onnxpost.attach(detector, verify=False, **options)


def test_only_a_loss_beyond_noise_fails(data, tmp_path, cli):
    old, worse = tmp_path / "old.onnx", tmp_path / "worse.onnx"
    built(output=old)
    built(output=worse, class_score={"square": 0.95})
    result = onnxpost.evaluate(worse, *data, baseline=old)
    alone = onnxpost.evaluate(old, *data)
    assert pytest.approx(alone.AP) == result.baseline.AP
    assert result.baseline.difference.value == pytest.approx(result.AP - alone.AP)
    assert result.baseline.moved()[0].startswith("square -0.")

    flags = "--images", data[0], "--labels", data[1]
    status, out, _ = cli("eval", worse, *flags, "--baseline", old)
    assert status == 1 and "Moved most  square" in out and "Failed" in out
    assert cli("eval", old, *flags, "--baseline", worse).status == 0
    assert cli("eval", old, *flags, "--min-ap", alone.AP - 0.001, "--json").status == 0
    assert cli("eval", old, *flags, "--min-ap", alone.AP + 0.001, "--json").status == 1
    noisy = assert_accuracy(built(retrained(onnx.load(SHAPES), 0.003)), *data, baseline=old)
    assert noisy.baseline.difference.low < 0 < noisy.baseline.difference.high


def test_a_lost_class_is_a_loss(data):
    with pytest.raises(AssertionError, match=r"beyond noise.*\ntriangle -0\.[789]"):
        assert_accuracy(built(classes=[0, 1]), *data, baseline=built())


def test_both_are_measured_under_one_nms(data):
    fixed = built(score=0.5, nms="soft-linear")
    for model, baseline in ((SHAPES, fixed), (fixed, built(tunable=True, nms="soft-linear"))):
        assert onnxpost.evaluate(model, *data, baseline=baseline).baseline.difference.value == 0


def test_what_cannot_be_judged_is_refused(data, tmp_path):
    with pytest.raises(OnnxpostError, match="nothing to assert"):
        assert_accuracy(SHAPES, *data)
    with pytest.raises(OnnxpostError, match="fraction"):
        assert_accuracy(SHAPES, *data, min_ap=35)
    labels = write_coco(tmp_path / "labels.json", write_scenes(tmp_path, 3))
    with pytest.raises(OnnxpostError, match="3 images cannot tell a loss from noise"):
        assert_accuracy(built(), tmp_path / "images", labels, baseline=built())


def test_the_two_files_of_split_are_one_model(data, tmp_path, cli):
    post, network = tmp_path / "post.onnx", tmp_path / "network.onnx"
    onnxpost.split(SHAPES, network, post, verify=False)
    whole = built(preprocess=True)
    result = onnxpost.evaluate(whole, *data, baseline=post, network=network)
    assert pytest.approx(result.AP) == result.baseline.AP and result.AP > 0.5
    assert onnxpost.diff_runs(post, whole, data[0], network=network).equal
    line = "diff", post, post, "--run", data[0], "--network", network
    assert "once for each" in cli(*line).err
    assert cli(*line, "--network", network).out.startswith("Equal")
