"""The web page in headless Chromium. `.ci/runtimes` installs what this needs."""

import json
import os
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
from PIL import Image

import onnxpost
from onnxpost.scenes import CLASS_NAMES
from tests.examples.test_detect import EXAMPLES, sideways_photo
from tests.support.helpers import SHAPES, floats


@pytest.fixture
def visit(tmp_path, cli):
    """Sets the page up as its users do, serves it on loopback, and picks photos on it."""
    if not os.environ.get("ONNXPOST_RUNTIMES"):
        pytest.skip("ONNXPOST_RUNTIMES does not name a folder that .ci/runtimes has filled")
    modules, site = Path(os.environ["ONNXPOST_RUNTIMES"], "node_modules"), tmp_path / "site"
    shutil.copytree(EXAMPLES / "web", site, ignore=shutil.ignore_patterns("node_modules"))
    (site / "node_modules").symlink_to(modules)
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)
    )
    url = f"http://127.0.0.1:{server.server_port}/"

    def run(flags, *photos):
        assert cli("attach", SHAPES, "-o", site / "detector.onnx", *flags.split()).status == 0
        (site / "detector.json").write_text(cli("inspect", site / "detector.onnx", "--json").out)
        browser = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        script = EXAMPLES.parent / "compatibility" / "visit.cjs"
        command = ["node", script, browser, url, tmp_path / "screenshot.png", *photos]
        seen = json.loads(subprocess.check_output(command, env=os.environ | {"NODE_PATH": modules}))
        assert all(request.startswith(url) for request in seen["requests"])
        return seen["views"]

    Thread(target=server.serve_forever).start()
    yield run
    server.shutdown()
    server.server_close()


def test_the_page_shows_what_detector_finds(visit, tmp_path):
    photo = sideways_photo(tmp_path / "photo.jpg")
    (damaged := tmp_path / "damaged.jpg").write_text("not a photo")
    Image.new("RGBA", (50, 50)).save(blank := tmp_path / "blank.png")
    flags = "--preprocess --pixels rgba --nms soft-gaussian"
    _, first, refused, empty, again = visit(flags, photo, damaged, blank, photo)

    found = onnxpost.Detector(tmp_path / "site" / "detector.onnx")(photo)
    assert len(found) > 3
    assert [row[0] for row in first["rows"]] == [CLASS_NAMES[label] for label in found.labels]
    numbers = floats([row[1:] for row in first["rows"]])
    np.testing.assert_allclose(numbers[:, 0], found.scores, atol=0.01)
    np.testing.assert_allclose(numbers[:, 1:], found.boxes, atol=0.5)
    assert again["rows"] == first["rows"]
    assert refused["rows"] == empty["rows"] == []
    assert "decoded" in refused["note"]
    assert "0 found" in empty["note"]


def test_the_page_says_how_to_attach(visit):
    (view,) = visit("--preprocess")
    assert "--pixels rgba" in view["note"]
