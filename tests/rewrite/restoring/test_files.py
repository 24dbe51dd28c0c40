"""Weights behind links, and files that only look like models."""

import os

import onnx
import pytest
from onnx import numpy_helper

from onnxpost import OnnxpostError
from onnxpost.model.load import load_model
from tests.support.helpers import SHAPES


@pytest.fixture
def cache(tmp_path):
    """A model as in Hugging Face's cache: both of its files are links into one folder."""
    for folder in ("blobs", "snapshot", "elsewhere"):
        (tmp_path / folder).mkdir()
    onnx.save(onnx.load(SHAPES), tmp_path / "model", save_as_external_data=True, location="weights")
    for name in ("model", "weights"):
        (tmp_path / name).rename(tmp_path / "blobs" / f"{name}-hash")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}-hash")
    return tmp_path


def weights(model):
    return [numpy_helper.to_array(tensor).tobytes() for tensor in model.graph.initializer]


def test_links_into_one_folder_are_followed(cache):
    os.link(cache / "blobs" / "weights-hash", cache / "elsewhere" / "a-second-name")
    assert weights(load_model(cache / "snapshot" / "model")) == weights(onnx.load(SHAPES))


def test_a_link_to_another_folder_is_refused(cache):
    (cache / "blobs" / "weights-hash").rename(cache / "elsewhere" / "weights")
    (cache / "snapshot" / "weights").unlink()
    (cache / "snapshot" / "weights").symlink_to("../elsewhere/weights")
    with pytest.raises(OnnxpostError, match="'weights' leads out of the model's folder"):
        load_model(cache / "snapshot" / "model")


def test_a_short_data_file_is_refused(cache):
    os.truncate(cache / "blobs" / "weights-hash", 5000)
    with pytest.raises(OnnxpostError, match="does not hold all of the weights"):
        load_model(cache / "snapshot" / "model")


def test_an_ort_file_is_named_as_one(tmp_path):
    (tmp_path / "model.ort").write_bytes(b"\x80\x00\x00\x00ORTM" + bytes(100))
    with pytest.raises(OnnxpostError, match=r"\.ort format.*\.onnx file"):
        load_model(tmp_path / "model.ort")
