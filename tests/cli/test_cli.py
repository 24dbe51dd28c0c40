import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile

import onnx
import pytest
from PIL import Image

import onnxpost
from onnxpost.spec.options import Options
from tests.support.helpers import SHAPES, passthrough


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder with a good model, an earlier result, and files that are neither."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(SHAPES, "good.onnx")
    (tmp_path / "link.onnx").symlink_to("good.onnx")
    (tmp_path / "out.onnx").write_text("an earlier result")
    (tmp_path / "cut.onnx").write_bytes(SHAPES.read_bytes()[:100_000])
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with zipfile.ZipFile("best.pt", "w") as checkpoint:
        checkpoint.writestr("data.pkl", "")
    onnx.save(passthrough([[1, 1000]]), "classifier.onnx")
    onnxpost.attach(SHAPES, "spliced.onnx", verify=False)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("cut.onnx", "truncated"),
        ("empty.onnx", "is empty"),
        ("lfs.onnx", "git lfs pull"),
        ("best.pt", "PyTorch checkpoint"),
        ("absent.onnx", "No such file"),
        (".", "directory"),
        ("classifier.onnx", "classifier"),
        ("good.onnx --iou 45", "0.45"),
        ("good.onnx --score nan", "finite"),
        ("good.onnx --sigma 0", "sigma"),
        ("good.onnx --max-det 1000000000", "100000"),
        ("good.onnx --nms soft", "soft-gaussian"),
        ("good.onnx --classes 0,3", "no class 3"),
        ("good.onnx --classes cat", "The classes are circle, square, triangle"),
        ("good.onnx --head yolo", "yolov8"),
        ("good.onnx --head yolov5", "--head yolov8"),
        ("good.onnx -o nowhere/out.onnx", "no folder"),
        ("good.onnx -o out.onnx/x.onnx", "no folder"),
        ("good.onnx -o newdir/", "names a folder"),
        ("good.onnx --size 320", "size: give the height and the width"),
        ("good.onnx --size 320x320", "as in 384,640"),
        ("good.onnx --classes circel", "Did you mean 'circle'?"),
        ("good.onnx --top-k-per level", "add --top-k"),
        ("good.onnx --class-score circle", "person=0.5"),
        ("good.onnx --class-score circle=0.5,0=0.3", "twice"),
        ("good.onnx --class-score circle=nan", "scores from 0 to below 1"),
        ("good.onnx --class-score 7=0.5", "no class 7"),
        ("good.onnx --names coco80", "80 names, but the model has 3"),
        ("good.onnx --names coco8", "1 name, but the model has 3 classes"),
        ("good.onnx --names a,,c", "an empty name"),
        ("good.onnx --names absent.txt", "cannot read"),
        ("good.onnx --min-size -1", "greater than or equal to 0"),
        ("good.onnx --batch many", "batch: give a number from 1 to 1024, or any"),
        ("good.onnx --tile 99999999", "16384"),
        ("good.onnx --layout ultralytics --preprocess", "cannot feed frames"),
        ("good.onnx --layout ultralytics --channels bgr", "takes BGR pixels"),
        ("good.onnx -o .", "not a file"),
        ("good.onnx -o ./good.onnx", "overwritten"),
        ("good.onnx -o link.onnx", "overwritten"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(cli, folder, arguments, cause):
    before = contents(folder)
    result = cli("attach", "-o", "out.onnx", *arguments.split())
    assert result.status == 2
    assert cause in result.err
    assert contents(folder) == before


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_loses_nothing(cli, folder, monkeypatch, failure):
    def fail(_):
        raise failure

    before = contents(folder)
    monkeypatch.setattr(os, "fsync", fail)
    assert cli("attach", "good.onnx", "-o", "out.onnx").status in (2, 130)
    assert contents(folder) == before


def test_a_threshold_that_is_given_in_vain_is_pointed_out(cli, folder):
    result = cli(
        "attach", "good.onnx", "-o", "out.onnx", "--sigma", 0.3, "--iou", 0.5, "--no-verify"
    )
    assert "--sigma: --nms hard has none" in result.out and "--iou" not in result.out


def test_an_option_that_lacks_its_partner_is_pointed_out(cli, folder):
    flags = "--overlap 0.3 --stride 32 --classes square --class-score circle=0.5 --no-verify"
    shown = cli("attach", "good.onnx", "-o", "out.onnx", *flags.split()).out
    assert "--overlap: it needs --tile" in shown and "--stride: it needs --fit tight" in shown
    assert "--class-score: --classes leaves out class 0" in shown


def test_an_empty_path_is_not_the_current_folder(cli, folder):
    assert "is empty" in cli("attach", "good.onnx", "-o", "out.onnx", "--images", "").err


def test_flags_reach_the_recipe(cli, folder):
    flags = "--nms soft-linear --score .1 --iou .4 --max-det 9 --multi-label --agnostic --top-k 50"
    result = cli("attach", "good.onnx", "-o", "out.onnx", *flags.split(), "--classes", "0, 2")
    assert result.status == 0
    assert "Verified" in result.out
    stored = json.loads(cli("inspect", "out.onnx", "--json").out)["recipe"]["options"]
    assert Options(**stored) == Options(
        nms="soft-linear",
        score=0.1,
        iou=0.4,
        max_det=9,
        multi_label=True,
        agnostic=True,
        top_k=50,
        classes=(0, 2),
    )
    report = json.loads(cli("verify", "good.onnx", "out.onnx", "--json").out)
    assert report["ok"]
    assert report["compared"] > 9


def test_the_line_that_inspect_gives_works(cli, folder):
    shutil.copy(SHAPES, "my [b]model; x.onnx")
    line = cli("inspect", "my [b]model; x.onnx").out.partition("Attach")[2]
    assert cli(*shlex.split(line)[1:]).status == 0
    assert (folder / "detector.onnx").exists()


def test_names_from_a_model_stay_text(cli, folder):
    onnx.save(passthrough([[1, 9, 4], [1, 9, 2]], names=["\x1b[2J[red]a", "b"]), "odd.onnx")
    assert "\\x1b[2J[red]a" in cli("inspect", "odd.onnx").out


def test_the_same_input_gives_the_same_bytes(folder):
    command = [sys.executable, "-m", "onnxpost", "attach", "good.onnx", "--nms", "soft-gaussian"]
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([*command, "-o", seed], check=True, env=environment)
    assert (folder / "1").read_bytes() == (folder / "2").read_bytes()


def test_demo(cli, folder):
    result = json.loads(cli("demo", "--json").out)
    found = result["detections"]
    assert found["hard"] < found["soft-gaussian"] == result["objects"] < found["none"]
    with Image.open("demo.png") as picture:
        assert picture.width > 2 * picture.height


def python(code):
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip()


def test_help_loads_nothing_heavy():
    assert python("import sys, onnxpost.cli; print({'numpy', 'onnx'} & {*sys.modules})") == "set()"


def test_telemetry_is_off_before_onnxruntime_loads():
    watcher = """
import os, sys, onnxpost
def hook(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(hook)
onnxpost.attach
"""
    assert python(watcher) == "1"


@pytest.mark.parametrize(("rotate", "noted"), [(0, False), (90, True)])
def test_a_size_that_lies_across_the_frames_is_noted(cli, tmp_path, rotate, noted):
    flags = f"--frame 90,160 --size 96,160 --rotate {rotate} --no-verify".split()
    result = cli("attach", SHAPES, "-o", tmp_path / "a.onnx", *flags)
    assert ("exchange its two sides" in result.out) == noted


def test_no_name_of_a_file_breaks_a_message(cli, tmp_path):
    (folder := tmp_path / "one\ntwo").mkdir()
    (folder / "three\n\x1b[2J.png").touch()
    (folder / "three\n\x1b[2J.xml").write_text("<annotation>")
    for flags in ([f"--labels={folder}/./four\nfive"], ["--labels", folder]):
        status, _, err = cli("tune", SHAPES, *flags)
        assert (status, err.count("\n"), "\x1b" in err) == (2, 1, False)
    assert r"one\ntwo/three\n\x1b[2J.xml is not valid XML" in err
    assert "an argument is empty" in cli("dump", "").err
