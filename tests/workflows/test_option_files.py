"""--options: a TOML file, or an earlier model."""

import pytest

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.spec.recipe import read_recipe
from tests.support.helpers import SHAPES

CHOICES = {"nms": "soft-linear", "max_det": 50, "preprocess": True, "size": (96, 128)}
BY_NUMBER = {"classes": [0, 2], "class_score": {2: 0.5}}
FILE = """\
nms = "soft-linear"
max-det = 50
preprocess = true
size = [96, 128]
classes = ["circle", "triangle"]
class_score = { triangle = 0.5 }
"""


def built(**keywords):
    return onnxpost.attach(SHAPES, verify=False, **keywords)


def test_a_file_a_model_and_flags_give_the_same_bytes(tmp_path, cli):
    (file := tmp_path / "a.TOML").write_text(FILE, "utf-8-sig", newline="\r\n")
    expected = built(output=tmp_path / "old.onnx", **CHOICES, **BY_NUMBER).SerializeToString()
    for source in (file, tmp_path / "old.onnx"):
        cli("attach", SHAPES, "-o", tmp_path / "new.onnx", "--options", source, "--no-verify")
        assert (tmp_path / "new.onnx").read_bytes() == expected
    options = read_recipe(built(options=file, max_det=7, preprocess=False)).options
    assert (options.nms, options.max_det, options.preprocess) == ("soft-linear", 7, False)
    assert "would be overwritten" in cli("attach", SHAPES, "-o", file, "--options", file).err


def test_the_classes_of_an_earlier_model_are_followed_by_name():
    options = read_recipe(built(options=built(**BY_NUMBER), names="triangle,circle,square")).options
    assert (options.classes, options.class_score) == ((1, 0), ((0, 0.5),))


def test_paths_start_at_the_file(tmp_path):
    (tmp_path / "names.txt").write_text("a\nb\nc")
    (tmp_path / "head.toml").write_text('extends = "yolov8"')
    (file := tmp_path / "a.toml").write_text('names = "names.txt"\nhead = "head.toml"')
    model = built(options=file, classes=["b"])
    recipe = read_recipe(model)
    assert (recipe.head.name, recipe.options.classes) == ("head", (1,))
    assert read_recipe(built(options=model)).names == {0: "a", 1: "b", 2: "c"}


def test_chain(tmp_path):
    folder = SHAPES.with_name("shapes_rcnn")

    def chained(**keywords):
        parts = folder / "backbone.onnx", folder / "box_head.onnx"
        return onnxpost.chain(*parts, style=folder / "style.toml", verify=False, **keywords)

    (file := tmp_path / "a.toml").write_text("score = 0.4")
    old = chained(options=file)
    assert read_recipe(old).options.score == 0.4
    assert chained(options=old).SerializeToString() == old.SerializeToString()
    (photo := tmp_path / "photo.jpg").write_text("a photo")
    with pytest.raises(OnnxpostError, match="would be overwritten"):
        chained(output=photo, images=[photo], expect=file)
    file.write_text('head = "yolov8"')
    with pytest.raises(OnnxpostError, match="names a head"):
        chained(options=file)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("scroe = 0.5", r"a\.toml: scroe is not a known key \(did you mean score\?\)"),
        ("max_det = true", "max_det: this is not a switch"),
        ("score = 25", r"a\.toml: score is 25"),
        ("max_det = 1\nmax-det = 2", "keep one"),
        ("names = 3", r"a\.toml: names"),
        ("classes = ['cirle']", "Did you mean 'circle'"),
        ("version = 2", "upgrade onnxpost"),
        ("nms = hard", "not TOML"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(OnnxpostError, match=words):
        built(options=tmp_path / "a.toml")


def test_values_may_be_spelled_as_on_the_command_line(tmp_path):
    (tmp_path / "a.toml").write_text('frame = "480, 640"\nmean = "1,2,3"\npixels = "gray"')
    options = read_recipe(built(options=tmp_path / "a.toml")).options
    assert (options.frame, options.mean, options.pixels) == ((480, 640), (1, 2, 3), "grey")
