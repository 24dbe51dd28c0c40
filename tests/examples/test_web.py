"""The web page in headless Chromium. `.ci/runtimes` installs what this needs."""

import json
import os
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import onnxpost
from onnxpost.scenes import CLASS_NAMES
from tests.examples.test_detect import EXAMPLES, sideways_photo
from tests.support.helpers import SHAPES, constant_detector, floats

FOR_THE_PAGE = {"preprocess": True, "pixels": "rgba"}


@pytest.fixture
def page(tmp_path):
    """The page as its users set it up, served on loopback. `visit` takes the steps of visit.cjs."""
    if not os.environ.get("ONNXPOST_RUNTIMES"):
        pytest.skip("ONNXPOST_RUNTIMES does not name a folder that .ci/runtimes has filled")
    modules, site = Path(os.environ["ONNXPOST_RUNTIMES"], "node_modules"), tmp_path / "site"
    shutil.copytree(EXAMPLES / "web", site, ignore=shutil.ignore_patterns("node_modules"))
    (site / "node_modules").symlink_to(modules)
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)
    )
    url = f"http://127.0.0.1:{server.server_port}/"

    def install(name, detector=SHAPES, **options):
        """The step that puts a model beside the page, and opens it."""
        (folder := tmp_path / name).mkdir()
        onnxpost.attach(detector, folder / "detector.onnx", verify=False, **options)
        os.utime(folder / "detector.onnx", (1e9, 1e9))  # browsers cache an old file for longest
        return {"copy": [folder, site], "open": url}

    def visit(*steps):
        browser = shutil.which(os.environ.get("CHROMIUM", "chromium"))
        command = ["node", Path(__file__).with_name("visit.cjs"), browser]
        command.append(json.dumps(steps, default=str))
        seen = json.loads(subprocess.check_output(command, env=os.environ | {"NODE_PATH": modules}))
        assert all(request.startswith((url, "file:", "blob:")) for request in seen["requests"])
        assert not any(view["overflow"] for view in seen["views"])
        return seen["views"]

    Thread(target=server.serve_forever).start()
    yield SimpleNamespace(install=install, visit=visit, file_url=(site / "index.html").as_uri())
    server.shutdown()
    server.server_close()


def test_the_page_shows_what_detector_finds(page, tmp_path):
    photo = sideways_photo(tmp_path / f"{'long' * 20}.jpg")
    (damaged := tmp_path / "damaged.jpg").write_text("not a photo")
    Image.new("RGBA", (50, 50)).save(blank := tmp_path / "blank.png")
    soft = page.install("soft", nms="soft-gaussian", **FOR_THE_PAGE)
    odd = "<b>" * 40 + 'l\'été, 1: "a\\b"\u00a0c'
    single = page.install("single", max_det=1, names=[odd] * 3, **FOR_THE_PAGE)
    picks = ({"pick": each} for each in (photo, damaged, blank, photo))
    _, first, refused, empty, again, replaced = page.visit(soft, *picks, single | {"pick": photo})

    found = onnxpost.Detector(tmp_path / "soft" / "detector.onnx")(photo)
    assert len(found) > 3
    assert [row[0] for row in first["rows"]] == [CLASS_NAMES[label] for label in found.labels]
    numbers = floats([row[1:] for row in first["rows"]])
    np.testing.assert_allclose(numbers[:, 0], found.scores, atol=0.01)
    np.testing.assert_allclose(numbers[:, 1:], found.boxes, atol=0.5)
    assert again["rows"] == first["rows"]
    assert refused["rows"] == empty["rows"] == []
    assert "decoded" in refused["note"]
    assert "0 found" in empty["note"]
    assert replaced["rows"] == [[odd, *first["rows"][0][1:]]]
    assert "--names" not in first["note"]
    # A browser reports a pick only if it differs from what the picker holds.
    assert (first["focused"], first["picked"]) == ("photo", "")


def test_keypoints_masks_and_angles_are_drawn(page, tmp_path):
    Image.new("RGB", (640, 640), "white").save(photo := tmp_path / "white.png")
    prototypes = np.full((1, 1, 160, 160), 1, np.float32)
    prototypes[..., :80] = -1
    cases = {  # what follows the box and its score, a pixel that is drawn on, and one that is not
        "yolov8-pose": ([[300, 330, 0.9, 350, 330, 0.1]], (300, 330), (350, 330)),
        "yolov8-seg": ([[-3], prototypes], (300, 330), (350, 330)),
        "yolov8-obb": ([[np.pi / 4]], (426, 426), (470, 320)),
    }
    steps = []
    for name, ((extra, *more), _, _) in cases.items():
        rows = np.zeros((1, 5 + len(extra), 8400), np.float32)
        rows[0, :, 0] = [320, 320, 300, 100, 0.9, *extra]
        head = {"extends": name} | ({"keypoints": [2, 3]} if "pose" in name else {})
        step = page.install(name, constant_detector([rows, *more]), head=head, **FOR_THE_PAGE)
        steps.append(step | {"pick": photo, "canvas": tmp_path / f"{name}.png"})
    rotated = page.visit(*steps)[2]
    assert (rotated["rows"][0][0], rotated["rows"][0][-1]) == ("class 0", "45.0°")
    assert "--names" in rotated["note"]
    for name, (_, drawn, plain) in cases.items():
        canvas = Image.open(tmp_path / f"{name}.png").convert("L")
        assert canvas.getpixel(drawn) < 200 < canvas.getpixel(plain), name


def test_captions_hide_no_object_in_a_crowd(page, tmp_path):
    Image.new("RGB", (640, 640), "white").save(photo := tmp_path / "white.png")
    centres = [(x, y) for x in range(100, 400, 30) for y in range(100, 400, 30)]
    rows = np.zeros((1, 5, 8400), np.float32)
    rows[0, :, : len(centres)] = np.transpose([(*centre, 24, 24, 0.9) for centre in centres])
    step = page.install("crowd", constant_detector([rows]), head="yolov8", **FOR_THE_PAGE)
    page.visit(step | {"pick": photo, "canvas": tmp_path / "crowd.png"})
    canvas = np.asarray(Image.open(tmp_path / "crowd.png").convert("L"))
    assert all((canvas[y - 9 : y + 9, x - 9 : x + 9] == 255).all() for x, y in centres)
    assert (canvas[68:85] < 200).mean() > 0.2  # above the first row, there is room for some


def test_each_mistake_gets_its_cause_and_fix(page, tmp_path):
    steps = {
        "python -m http.server": {"open": page.file_url},
        "RGBA pixels. Write it with: onnxpost attach": page.install("rgb", preprocess=True),
        "--layout": page.install("flat", layout="flat", **FOR_THE_PAGE),
        "with --require-thresholds": page.install("fed", require_thresholds=True, **FOR_THE_PAGE),
    }
    good = page.install("good", **FOR_THE_PAGE)
    for words, fail in {
        "detector.onnx is missing. Run: onnxpost attach": ("detector.onnx", 404),
        "The server answered 500 for detector.onnx": ("detector.onnx", 500),
        "The download of detector.onnx failed": ("detector.onnx", "abort"),
        "min.mjs is missing. Run: npm install": ("min.mjs", 404),
        "threaded.wasm failed": (".wasm", "abort"),
        "The server answered 503 for ./node_modules": ("threaded.mjs", 503),
    }.items():
        steps[words] = good | {"fail": fail}
    for name, contents, words in [
        ("bare", SHAPES.read_bytes(), "has no post-processing"),
        ("damaged", b"version 1", "detector.onnx does not load"),
    ]:
        steps[words] = page.install(name, **FOR_THE_PAGE)
        (tmp_path / name / "detector.onnx").write_bytes(contents)
    for words, view in zip(steps, page.visit(*steps.values()), strict=True):
        assert words in view["note"]
