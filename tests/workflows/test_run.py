import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

import onnxpost
from onnxpost.drawing import class_colour, draw, printable_name
from onnxpost.inference.result import Result, run_lengths
from onnxpost.scenes import CLASS_NAMES, generate_scene
from onnxpost.utils.images import read_image
from tests.support.helpers import SHAPES, floats

SCENE = generate_scene(3)


@pytest.fixture(scope="module")
def model():
    return onnxpost.attach(SHAPES, iou=0.5, tunable=True, verify=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")
    Path("photos/more").mkdir(parents=True)
    for name in ("a.png", "b.JPG", "more/a.png"):
        Image.fromarray(SCENE.image).save(f"photos/{name}")


def files(folder):
    return {p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file()}


def test_table_and_json_say_the_same(cli, model):
    found = onnxpost.Detector(model)("photos/a.png")
    assert sorted(found.labels) == sorted(SCENE.labels)
    (report,) = json.loads(cli("run", "model.onnx", "photos/a.png", "--json").out)["images"]
    assert (report["image"], report["width"], report["error"]) == ("photos/a.png", 160, None)
    np.testing.assert_allclose([d["box"] for d in report["detections"]], found.boxes, atol=1e-5)
    title, _, *rows = cli("run", "model.onnx", "photos/a.png").out.splitlines()
    assert title.endswith(f"(160x160): {len(found)} detections")
    assert [row.split()[0] for row in rows] == [CLASS_NAMES[label] for label in found.labels]
    np.testing.assert_allclose(floats([row.split()[2:] for row in rows]), found.boxes, atol=0.051)


def test_unreadable_files_are_reported_and_the_rest_go_on(cli):
    Path("photos/0.jpg").write_text("not a photo")
    result = cli("run", "model.onnx", "absent.png", "photos", "--json", "--draw", "out")
    assert result.status == 2
    assert "absent.png" in result.err
    assert "0.jpg" in result.err
    reports = json.loads(result.out)["images"]
    assert [bool(report["detections"]) for report in reports] == [False] * 2 + [True] * 3
    assert files("out") == {"a.png", "b.JPG", "more/a.png"}


def test_thresholds_reach_a_tunable_model(cli):
    assert "no detections" in cli("run", "model.onnx", "photos/a.png", "--score", "0.9999").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bare.onnx photos", "onnxpost attach"),
        ("post.onnx photos", "without --standalone"),
        ("photos/a.png model.onnx", "not an ONNX model"),
        ("model.onnx empty", "no images"),
        ("model.onnx photos --score 25", "as 0.25"),
        ("model.onnx photos --sigma 0.3", "has no sigma"),
        ("model.onnx photos --draw photos", "is an input and would be overwritten"),
        ("model.onnx photos/a.png --draw photos/more/..", "is an input and would be overwritten"),
        ("model.onnx photos --draw model.onnx", "cannot make the folder"),
    ],
)
def test_bad_input(cli, arguments, cause):
    shutil.copy(SHAPES, "bare.onnx")
    onnxpost.attach(SHAPES, "post.onnx", standalone=True, verify=False)
    Path("empty").mkdir()
    before = {name: Path(name).read_bytes() for name in files(".")}
    result = cli("run", *arguments.split())
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert {name: Path(name).read_bytes() for name in files(".")} == before


def test_images_of_one_name_get_a_drawing_each(model):
    for name in ("A.bmp", "a-2.png"):
        Image.fromarray(SCENE.image).save(name)
    images = ["photos/a.png", "a-2.png", "photos/more/a.png", "A.bmp", SCENE.image]
    reports = onnxpost.run(model, images, draw="out")
    assert len({name.lower() for name in files("out")}) == len(images)
    assert {report.drawn.name for report in reports} == files("out")


def test_drawings_inside_the_folder_are_not_detected_in(model):
    for _ in range(2):
        assert len(onnxpost.run(model, "photos", draw="photos/more/../drawn")) == 3


def test_arrays_alone_or_stacked(model):
    (one,) = onnxpost.run(model, SCENE.image)
    assert one.detections
    stacked = onnxpost.run(model, np.stack([SCENE.image] * 2))
    assert [report.detections for report in stacked] == [one.detections] * 2


def test_names_stay_text(cli, model):
    odd = onnx.load("model.onnx")
    entry = next(entry for entry in odd.metadata_props if entry.key == "names")
    entry.value = repr(dict.fromkeys(range(3), "\x1b[2J[red]\n猫\udc80"))
    onnx.save(odd, "odd.onnx")
    result = cli("run", "odd.onnx", "photos/a.png", "--draw", "out")
    assert "\\x1b[2J[red] 猫" in result.out
    assert json.loads(cli("run", "odd.onnx", "photos/a.png", "--json").out)


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_a_file_name_in_another_encoding(cli):
    shutil.copy("photos/a.png", name := os.fsdecode(b"caf\xe9.png"))
    (report,) = json.loads(cli("run", "model.onnx", name, "--json", "--draw", "out").out)["images"]
    assert report["image"] == name
    assert Path(report["drawn"]).exists()


def test_a_terminal_gets_a_progress_bar_and_a_pipe_only_the_results():
    reader, terminal = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "onnxpost", "run", "model.onnx", "photos", "--json"]
    piped = subprocess.check_output(command, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    with os.fdopen(reader, "rb", buffering=0) as stream, suppress(OSError):
        shown = stream.read(10_000)
    assert b"Detecting" in shown
    assert len(json.loads(piped)["images"]) == 3


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=5)))
def test_run_lengths_give_the_mask_back(mask):
    counts = run_lengths(mask)["counts"]
    assert all(counts[1:])
    pixels = np.repeat(np.arange(len(counts)) % 2 == 1, counts)
    np.testing.assert_array_equal(pixels.reshape(run_lengths(mask)["size"], order="F"), mask)


def drawn(box, **extras):
    found = Result(floats([box]), floats([0.5]), np.array([1]), **extras)
    return read_image(draw(np.zeros((200, 200, 3), np.uint8), found))


def test_boxes_masks_and_seen_keypoints_are_drawn():
    masks = np.zeros((1, 200, 200), bool)
    masks[0, 120:130, 60:90] = True
    keypoints = floats([[[100, 70, 0.9], [120, 70, 0.1]]])
    picture = drawn([50, 60, 150, 180], masks=masks, keypoints=keypoints)
    assert tuple(picture[180, 100]) == tuple(picture[100, 50]) == class_colour(1)
    np.testing.assert_array_equal(picture[90:179, 51:150].any(2), masks[0, 90:179, 51:150])
    assert picture[70, 100].any()
    assert not picture[70, 120].any()
    assert picture[50:59, 50:70].all(2).any(), "the caption"


def test_captions_hold_only_letters_that_the_font_has():
    names = ["traffic\nlight", "camión", "猫", "\x1b[2J"]
    assert list(map(printable_name, names)) == ["traffic light", "camion", "", ""]


def test_a_positive_angle_turns_a_box_clockwise():
    picture = drawn([20, 95, 180, 105], angles=floats([np.pi / 4]))
    assert picture[140:160, 140:160].any()
    assert not picture[140:160, 40:60].any()


def test_a_small_object_in_a_large_frame_stays_visible():
    box = np.array([[1000, 1000, 1020, 1020]], np.float32)
    found = onnxpost.Result(box, np.ones(1, np.float32), np.zeros(1, np.int32))
    painted = np.asarray(draw(np.zeros((2160, 3840, 3), np.uint8), found)).any(-1)
    assert painted[1000, 1010] and not painted[1003:1018, 1003:1018].any()
    assert painted.sum() < 1000
