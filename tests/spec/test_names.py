"""Class names, as users have them."""

import onnx
import pytest

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.model.interface import class_names
from onnxpost.rewrite.splicing.classes import names_by_label
from onnxpost.spec.head import ROOM_FOR_LABELS
from onnxpost.spec.names import labels_of, load_names
from onnxpost.spec.recipe import read_recipe
from tests.support.helpers import SHAPES

NAMES = {0: "hard hat", 1: "no", 2: "gilet é"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "hard hat\nno\ngilet é"),
        ("a.TXT", "\ufeffhard hat \r\n\r\nno\r\ngilet é\r\n\r\n"),
        ("a.txt", "0 hard hat\n1  no\n2 gilet é"),
        ("a.txt", "0: 'hard hat',\n2: gilet é\n1 : no"),
        ("a.csv", '0,"hard hat"\r\n1,no\r\n2\tgilet é'),
        ("obj.names", "hard hat\rno\rgilet é\r"),
        ("data.yaml", "nc: 3\nnames: ['hard hat', no, gilet é]"),
        ("a.json", '[\n"hard hat",\n"no",\n"gilet é"\n]'),
        ("config.JSON", '\ufeff{"id2label": {"1": "no", "0": "hard hat", "2": "gilet \\u00e9"}}'),
        ("DATA.YML", "\ufeffnames:\r\n  2: gilet é\r\n  0: hard hat\r\n  1: no\r\n"),
    ],
)
def test_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert load_names(tmp_path / name) == load_names(str(tmp_path / name)) == NAMES


@pytest.mark.parametrize(
    "text",
    ["10 euro\n20 cent", "1 euro\n2 euro", "0\n1", "0 cat\ndog", "0,5 l\n1,5 l"],
)
def test_a_number_that_is_part_of_a_name_stays(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert [*load_names(tmp_path / "a.txt").values()] == text.split("\n")


def test_lists():
    assert load_names("hard hat, no,gilet é") == load_names(list(NAMES.values())) == NAMES
    assert load_names("COCO80")[79] == "toothbrush"


@pytest.mark.parametrize(
    ("contents", "cause"),
    [(b"", "no names"), ("a\nb".encode("utf-16"), "UTF-8"), (b"a\n" * (1 << 22), "over the limit")],
    ids=["empty", "utf-16", "huge"],
)
def test_bad_files(tmp_path, contents, cause):
    (tmp_path / "a.txt").write_bytes(contents)
    with pytest.raises(OnnxpostError, match=cause):
        load_names(tmp_path / "a.txt")


def test_a_background_may_be_named_or_left_out():
    assert names_by_label("a,b", 3, range(1, 3)) == {1: "a", 2: "b"}
    assert names_by_label("-,a,b", 3, range(1, 3)) == {1: "a", 2: "b"}


def test_the_room_for_labels_is_not_called_the_number_of_classes():
    with pytest.raises(OnnxpostError, match="at most 2,048 are taken"):
        names_by_label(["a"] * 3000, ROOM_FOR_LABELS, range(ROOM_FOR_LABELS), exact=False)


def test_a_name_finds_its_class():
    assert labels_of("Hard_Hat", NAMES) == [0]
    with pytest.raises(OnnxpostError, match="Did you mean 'hard hat'"):
        labels_of("hardhats", NAMES)
    with pytest.raises(OnnxpostError, match="--names"):
        labels_of("hat", {})


def test_a_number_is_a_name_only_where_no_class_has_that_number():
    notes = {0: "1", 1: "10", 2: "50"}
    assert [labels_of(text, notes) for text in ("1", "10", "50", "7")] == [["1"], [1], [2], ["7"]]


def test_names_that_count_from_1_are_explained(tmp_path):
    (file := tmp_path / "a.yaml").write_text("names: {1: a, 2: b, 3: c}")
    with pytest.raises(OnnxpostError, match=r"the numbers 1 to 3, but .* from 0"):
        names_by_label(file, 3, range(3))


def test_repeated_flags_add_up(cli, tmp_path):
    flags = ["--classes", "circle", "--classes", "[square]", "--no-verify"]
    flags += ["--class-score", "circle=0.5", "--class-score", "square=0.2"]
    assert cli("attach", SHAPES, "-o", tmp_path / "out.onnx", *flags).status == 0
    options = read_recipe(onnx.load(tmp_path / "out.onnx")).options
    assert (options.classes, options.class_score) == ((0, 1), ((0, 0.5), (1, 0.2)))


def test_the_command_stores_names_and_chooses_by_them(cli, tmp_path):
    flags = "--names", "ball,box,cone", "--classes", "cone,0"
    assert cli("attach", SHAPES, "-o", tmp_path / "out.onnx", *flags).status == 0
    model = onnx.load(tmp_path / "out.onnx")
    assert class_names(model) == onnxpost.Detector(model).names == {0: "ball", 1: "box", 2: "cone"}
    assert read_recipe(model).options.classes == (2, 0)
