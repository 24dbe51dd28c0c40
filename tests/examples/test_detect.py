import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import onnxpost
from onnxpost.scenes import generate_scene
from tests.support.helpers import SHAPES, floats

EXAMPLES = Path(__file__).parents[2] / "examples"


def sideways_photo(path):
    """A scene, wider than high, stored on its side as a phone would."""
    image = Image.fromarray(np.rot90(generate_scene(3).image.repeat(4, 0).repeat(4, 1)[:571]))
    exif = image.getexif()
    exif[0x0112] = 6
    image.save(path, exif=exif, quality=95, subsampling=0)
    return path


def test_the_python_app_prints_what_detector_finds(tmp_path):
    model, photo = tmp_path / "detector.onnx", sideways_photo(tmp_path / "photo.jpg")
    onnxpost.attach(SHAPES, model, preprocess=True, verify=False)
    printed = subprocess.check_output([sys.executable, EXAMPLES / "detect.py", model, photo])
    found = onnxpost.Detector(model)(photo)
    assert len(found) > 3
    rows = floats([line.split() for line in printed.decode().splitlines()])
    np.testing.assert_allclose(rows[:, :2], np.c_[found.labels, found.scores], atol=1e-3)
    np.testing.assert_allclose(rows[:, 2:], found.boxes, atol=0.051)


def test_the_python_app_imports_only_onnxruntime_and_pillow():
    nodes = list(ast.walk(ast.parse((EXAMPLES / "detect.py").read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert modules - sys.stdlib_module_names == {"onnxruntime", "PIL"}
