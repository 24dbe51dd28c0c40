"""Heads in TOML files and in Python."""

import re
from pathlib import Path

import pytest

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.heads import HEADS, Head, Priors
from onnxpost.heads.head_files import look_up
from onnxpost.scenes import generate_scene
from onnxpost.spec.recipe import read_recipe
from tests.support.helpers import SHAPES, assert_same_detections, floats, passthrough, session
from tests.support.networks import fitted, network

OWN = """
tensors = [{ axes = "BNC", columns = ["unused", "classes", "unused", "box"] }]
box = "xywh"
activation = "sigmoid"
[defaults]
score = 0.6  # é
"""


@pytest.mark.parametrize("text", [OWN, "\ufeff" + OWN.replace("\n", "\r\n"), "version = 1" + OWN])
def test_a_file_describes_a_new_head(tmp_path, cli, text):
    path, out = tmp_path / "mon détecteur.toml", tmp_path / "out.onnx"
    path.write_bytes(text.encode())
    rows = floats([[[9, -9, 2, 9, 10, 20, 30, 40], [9, 0.3, -9, 9, 0, 0, 5, 5]]])
    (tmp_path / "m.onnx").write_bytes(passthrough([rows.shape]).SerializeToString())
    assert cli("attach", tmp_path / "m.onnx", "-o", out, "--head", path).status == 0
    path.unlink()  # the recipe holds all of it
    assert onnxpost.verify(tmp_path / "m.onnx", out)
    found = session(out)(in0=rows)
    assert (found["count"][0], found["labels"][0, 0]) == (1, 1)
    assert found["boxes"][0, 0].tolist() == [10, 20, 40, 60]


@pytest.mark.parametrize("axes", ["BCHW", "BAHWC", "BHWC"])
def test_the_refusal_of_raw_yolov5_holds_the_file_to_write(tmp_path, axes):
    head = fitted("yolov5-stock", classes=2)
    detector = network(head.replace(tensors=[head.tensors[0].replace(axes=axes)]))
    for name in ("auto", "yolov5"):
        with pytest.raises(OnnxpostError, match="--head yolov5-stock") as refusal:
            onnxpost.attach(detector, head=name)
    template = str(refusal.value).partition("\n")[2]
    (tmp_path / "anchors.toml").write_text(template.replace("W", "20").replace("H", "30"))
    own = read_recipe(onnxpost.attach(detector, head=tmp_path / "anchors.toml")).head
    assert own.priors.levels == [(stride, ((20, 30),) * 3) for stride in (8, 16, 32)]
    assert (own.name, own.num_classes, own.defaults["iou"]) == ("anchors", 2, 0.45)
    darknet = template.replace('box = "yolov5"', 'box = "yolov3"')
    (tmp_path / "anchors.toml").write_text(darknet.replace("W", "20").replace("H", "30"))
    own = read_recipe(onnxpost.attach(detector, head=tmp_path / "anchors.toml")).head
    assert own.box == "yolov3" and "Darknet" in template


MANUAL = Path(__file__).parents[2] / "docs" / "head-files.md"


def test_the_manuals_example_equals_the_detectors_own_decoding(tmp_path):
    text = MANUAL.read_text("utf-8")
    (tmp_path / "shapes.toml").write_text(text.split("<<'END'")[1].split("END")[0])
    outputs = re.findall(r"/[\w./]+_output_0", text)
    own = onnxpost.attach(SHAPES, head=tmp_path / "shapes.toml", outputs=outputs)
    images = floats([generate_scene(0).image]).transpose(0, 3, 1, 2) / 255
    usual = session(onnxpost.attach(SHAPES, iou=0.6))(images=images)
    assert_same_detections(session(own)(images=images), usual, atol=1e-3)


def test_the_manual_has_every_key_and_family():
    text = MANUAL.read_text("utf-8") + MANUAL.with_name("heads.md").read_text("utf-8")
    keys = [*Head.model_fields, *(f"priors.{key}" for key in Priors.model_fields)]
    for word in keys + [name.partition("-")[0] for name in HEADS]:
        assert f"`{word}" in text


def test_a_dict_extends_a_head_key_by_key():
    keys = {"extends": "yolox", "priors": {"offset": 0.5}, "defaults": {"channels": "rgb"}}
    recipe = read_recipe(onnxpost.attach(network(fitted("yolox"), joined=True), head=keys))
    assert (recipe.head.priors.offset, recipe.head.priors.strides) == (0.5, (8, 16, 32))
    assert (recipe.options.channels, recipe.options.fit) == ("rgb", "corner")


FLAT = "[10, 13, 16, 30, 33, 23]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "tensors is missing"),
        ("box = ", "line 1|end of document"),
        ("version = 2", "version is 2"),
        ('extends = "yolo"', "extends is 'yolo'.*yolov8"),
        ('extends = "yolox"\nstrides = [8]', "strides is not a known key"),
        ('extends = "yolox"\npriors.stride = [8]', "priors.stride is not a known key"),
        ('extends = "yolox"\npriors.strides = [8, 0]', r"priors\.strides\.1 is 0"),
        ('extends = "yolox"\ndefaults.score = 25', "defaults: score is 25"),
        ('extends = "yolox"\ndefaults.conf = 0.2', "defaults: conf is not a known key"),
        ('extends = "yolox"\nbox = "ltrb"', "box is 'ltrb'.*'distances'"),
        ('extends = "yolox"\nbins = 8', "bins needs box"),
        ('extends = "retinaface"\npriors.strides = [8]', "priors: sizes has 3 levels"),
        (f'extends = "yolov5"\npriors.sizes = [{FLAT}]', r"priors\.sizes.*\[width, height\]"),
        (OWN.replace("xywh", "deltas"), "priors is missing"),
        (OWN.replace('"box"]', '"bbox"]'), r"tensors\.0\.columns\.3 is 'bbox'"),
        (OWN.replace(', "box"]', "]"), "tensors: .*'box'"),
        (OWN.replace("BNC", "NCHW"), r"tensors\.0\.axes is 'NCHW'"),
        ("#" * (1 << 21), "over the limit of 1,048,576 bytes"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_by_its_key(tmp_path, text, message):
    (tmp_path / "own.toml").write_text(text, "utf-8")
    with pytest.raises(OnnxpostError, match=rf"own\.toml.*({message})") as error:
        look_up(tmp_path / "own.toml")
    assert len(str(error.value)) < 900


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "wide.toml").write_text(OWN, "utf-16")
    for name, message in (("wide.toml", "UTF-8"), ("none.toml", "cannot read")):
        with pytest.raises(OnnxpostError, match=message):
            look_up(tmp_path / name)


def test_a_head_that_does_not_fit_says_what_it_expected():
    detector = network(fitted("yolox"), joined=True)
    with pytest.raises(OnnxpostError, match=r"160×96 number 240 \+ 60 = 300"):
        onnxpost.attach(detector, head={"extends": "yolox", "priors": {"strides": [8, 16]}})
    with pytest.raises(OnnxpostError, match="t0 should have 12 columns"):
        onnxpost.attach(detector, head={"extends": "yolox", "num_classes": 7})


def test_heads_survive_being_stored():
    for head in HEADS.values():
        assert Head.model_validate_json(head.model_dump_json()) == head
