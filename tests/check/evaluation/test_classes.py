from pathlib import Path

import pytest

from onnxpost import OnnxpostError
from onnxpost.check.evaluation.classes import ModelClasses, map_classes
from onnxpost.check.evaluation.labels.dataset import Dataset, LabelledImage, LabelledObject
from onnxpost.spec.vocabularies import COCO_80, COCO_91

COCO_IDS = {number: name for number, name in enumerate(COCO_91) if name != "-"}


def labelled(classes, kind="COCO", used=None):
    objects = [LabelledObject(category, (0, 0, 9, 9)) for category in used or classes]
    return Dataset(Path("labels"), kind, [LabelledImage(1, Path(), (9, 9), objects)], classes, [])


def model(names, background=None):
    count, names = (names, ()) if isinstance(names, int) else (len(names), names)
    foreground = range(background == 0, background or count)
    return ModelClasses(count, foreground, foreground, dict(enumerate(names)))


def mapped(*arguments):
    found = map_classes(*arguments)
    return {label: found.categories[i] for label, i in enumerate(found.indices) if i >= 0}


@pytest.mark.parametrize(
    ("count", "background", "labels"),
    [
        (80, None, (0, 11, 79)),
        (81, 0, (1, 12, 80)),
        (81, 80, (0, 11, 79)),
        (90, None, (0, 12, 89)),
        (91, None, (1, 13, 90)),
        (91, 0, (1, 13, 90)),
        (92, 91, (1, 13, 90)),
    ],
)
def test_nameless_coco_detectors_find_person_stop_sign_and_toothbrush(count, background, labels):
    for dataset, categories in [
        (labelled(COCO_IDS), (1, 13, 90)),
        (labelled({2: "toothbrush", 4: "Stop_Sign", 6: "person"}), (6, 4, 2)),
        (labelled(dict(enumerate(COCO_80)), "YOLO"), (0, 11, 79)),
        (labelled({0: "0", 11: "11"}, "YOLO"), (0, 11, 79)),
    ]:
        found = mapped(model(count, background), dataset)
        assert tuple(found[label] for label in labels) == categories
        assert background not in found


def test_names_decide_whatever_the_order_and_spelling():
    dataset = labelled({1: "TV", 2: "dining table", 3: "airplane", 4: "yeti"})
    voc = model(["aeroplane", "diningtable", "cow", "tvmonitor"])
    assert mapped(voc, dataset) == {0: 3, 1: 2, 3: 1}
    assert "yeti" in map_classes(voc, dataset).notes[0]


@pytest.mark.parametrize("names", [2, ["class0", "class1"], ["LABEL_0", "LABEL_1"]])
def test_without_names_equal_counts_go_in_order_and_say_so(names):
    dataset = labelled({1: "helmet", 2: "head"})
    assert mapped(model(names), dataset) == {0: 1, 1: 2}
    assert "taken as helmet, head" in map_classes(model(names), dataset).notes[0]


def test_digits_are_names_where_both_sides_have_them():
    assert mapped(model(["0", "1", "2"]), labelled({0: "0", 1: "2"}, "Pascal VOC")) == {0: 0, 2: 1}


def test_a_parent_category_of_the_same_name_is_passed_over():
    assert mapped(model(["bee"]), labelled({0: "bee", 1: "bee"}, used=[1])) == {0: 1}


@pytest.mark.parametrize(
    ("classes", "dataset", "words"),
    [
        (model(3), labelled({1: "a", 2: "b"}), "the model has no class names"),
        (model(80), labelled({1: "helmet"}), "the model has no class names"),
        (model(2), labelled({0: "a", 1: "b"}, "Pascal VOC"), "--names"),
        (model(["a", "b"]), labelled({2: "2"}, "YOLO"), "the labels have no class names"),
        (model(["cat"]), labelled({1: "Katze"}), r"\(cat\) are none of .*\(Katze\)"),
        (model(["cat"]), labelled({1: "cat", 2: "Cat"}), "read as one class"),
    ],
)
def test_what_is_ambiguous_is_refused(classes, dataset, words):
    with pytest.raises(OnnxpostError, match=words):
        map_classes(classes, dataset)


def test_given_names_replace_the_models(tmp_path):
    dataset, own = labelled({1: "vehicle", 2: "dog"}), model(["none", "car", "cat", "bus"], 0)
    (tmp_path / "names.txt").write_text("none\nvehicle\n-\nvehicle\n")
    for names in ("vehicle, -, vehicle", ["vehicle", "-", "vehicle"], str(tmp_path / "names.txt")):
        assert mapped(own, dataset, names) == {1: 1, 3: 1}
    assert mapped(model(80), dataset, "coco80") == {16: 2}
    with pytest.raises(OnnxpostError, match="has 2 names, but the model has 3 classes"):
        map_classes(own, dataset, "a,b")
    with pytest.raises(OnnxpostError, match=r"cannot read missing\.txt"):
        map_classes(own, dataset, "missing.txt")
