"""Whole data sets: their YAML file, and their root folder."""

import json

import pytest
from PIL import Image

from onnxpost import OnnxpostError
from onnxpost.check.evaluation.labels import LabelFiles
from onnxpost.check.evaluation.labels.splits import label_files
from tests.check.evaluation.test_labels import COCO
from tests.support.labelled import write_coco

COUNTS = {"train": 1, "val": 2, "test": 3}  # the objects in each split's one image


def write_set(root, images, labels, val="val", prefix=""):
    for split, count in COUNTS.items():
        name = f"{prefix.format(split)}a"
        photos, texts = (
            root / each.format(val if split == "val" else split) for each in (images, labels)
        )
        for folder in (photos, texts):
            folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (200, 100)).save(photos / f"{name}.jpg")
        (texts / f"{name}.txt").write_text(
            "".join(f"0 0.{n + 3} 0.5 0.2 0.2\n" for n in range(count))
        )
    return root


def counts(images, labels, split=None, **settings):
    dataset = LabelFiles(images, labels, split, **settings).read()
    return [len(image.objects) for image in dataset.images]


@pytest.mark.parametrize(
    ("folders", "text"),
    [
        (("images/{}", "labels/{}"), "train: images/train\nval: images/val\ntest: images/test"),
        (("{}/images", "{}/labels", "valid"), "val: ../valid/images\ntest: ../test/images"),
        (("d/images/{}", "d/labels/{}"), "path: d\nval: [images/val]\ntest: images\\test"),
        (("images/{}", "labels/{}"), "path: /moved\nvalidation: images/val\ntest: ./images/test/"),
        (("{}", "{}"), "path: ../set\nval: val\ntest: test"),
    ],
    ids=["ultralytics", "roboflow", "path", "moved", "beside"],
)
def test_data_yaml_as_tools_write_it(tmp_path, monkeypatch, folders, text):
    root = write_set(tmp_path / "set", *folders)
    (root / "data.YAML").write_text(f"{text}\nnames: [cat]", "utf-8-sig", newline="\r\n")
    for folder, file in ((tmp_path, "set/data.YAML"), (root, "data.YAML")):
        monkeypatch.chdir(folder)
        assert (counts(None, file), counts(None, file, "Test")) == ([2], [3])
        assert LabelFiles(None, file).read().classes == {0: "cat"}
    assert counts(root, "data.YAML") == [2]


@pytest.mark.parametrize("label", ["labels/val/a.TXT", "labels/val/A.txt", "Labels/VAL/a.txt"])
def test_data_yaml_finds_labels_in_any_letter_case(tmp_path, label):
    root = write_set(tmp_path, "images/{}", "written/{}")
    (root / label).parent.mkdir(parents=True)
    (root / "written/val/a.txt").rename(root / label)
    (file := root / "data.yaml").write_text("val: images/val\nnames: [cat]")
    assert counts(None, file) == [2]


def test_labels_in_the_exact_letter_case_come_first(tmp_path):
    (label := tmp_path / "labels/val/Images/a.txt").parent.mkdir(parents=True)
    label.touch()
    images = [tmp_path / "images/val/Images" / name for name in ("A.jpg", "a.jpg")]
    assert label_files(images)[images[1]] == label
    if not label.with_name("A.txt").exists():  # where the file system tells the two apart
        assert images[0] not in label_files(images)


def test_data_yaml_with_lists_of_images(tmp_path):
    root = write_set(tmp_path, "images/{}", "labels/{}")
    (root / "some.txt").write_text(f"./images/test/a.jpg\n\n{root}/images/train/a.jpg\n")
    (file := root / "data.yaml").write_text("val: [some.txt, images/val]\ntest:\nnc: 1")
    assert counts(None, file) == [3, 1, 2]
    (root / "images/train/a.jpg").unlink()
    with pytest.raises(OnnxpostError, match=r"a\.jpg.*--skip-missing"):
        counts(None, file)
    assert counts(None, file, skip_missing=True) == [3, 2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train: images/train\nval:", "no images for the split 'val': choose one of train"),
        ("names: [cat]", "give --images"),
        ("val: images/vall", "images/vall, which is not there"),
        ("val: {a: b}", "`val` as one or more paths"),
        ("val: labels/val", "holds no images"),
        ("val: [", "not valid YAML"),
    ],
)
def test_a_bad_data_yaml_is_explained(tmp_path, text, words):
    (write_set(tmp_path, "images/{}", "labels/{}") / "data.yaml").write_text(text)
    with pytest.raises(OnnxpostError, match=words.replace("/", ".")):
        counts(None, tmp_path / "data.yaml")


@pytest.mark.parametrize(
    "folders",
    [
        ("images/{}2017", "labels/{}2017"),
        ("{}/images", "{}/labels", "valid"),
        ("images", "labels/{}", "val", "{}_"),
        ("images/{}", "labels", "val", "{}_"),
    ],
)
def test_the_splits_of_a_root_folder_are_not_pooled(tmp_path, folders):
    root = write_set(tmp_path, *folders)
    assert (counts(root, root), counts(None, root, "train")) == ([2], [1])
    assert "Only the split 'val'" in LabelFiles(root, root).read().notes[0]
    with pytest.raises(OnnxpostError, match="no split 'tset': choose one of test, train, val"):
        counts(root, root, "tset")


def test_two_splits_of_one_kind_stay_apart(tmp_path):
    root = write_set(tmp_path, "{}/images", "{}/labels", "night_test")
    assert counts(root, root, "night_test") == [2]


def test_one_folder_may_name_the_split(tmp_path):
    root = write_set(tmp_path, "images/{}", "labels/{}")
    assert counts(root / "images", root / "labels/test") == [3]
    assert counts(root / "images/train", root / "labels") == [1]


def test_lists_of_images_divide_a_folder(tmp_path):
    root = write_set(tmp_path, "obj", "obj", prefix="{}_")
    assert counts(root, root) == [3, 1, 2]
    for split, name in (("train", "train"), ("val", "valid")):
        (root / f"{name}.txt").write_text(f"data/obj/{split}_a.jpg\n")
    assert (counts(root, root), counts(root, root, "train")) == ([2], [1])


def test_a_coco_file_for_each_split(tmp_path):
    for split, kept in (("train", 1), ("val", 2)):
        (tmp_path / f"{split}2017").mkdir()
        for name in ("a.jpg", "b.jpg"):
            Image.new("RGB", (200, 100)).save(tmp_path / f"{split}2017" / name)
        coco = COCO | {"annotations": COCO["annotations"][:kept]}
        file = write_coco(tmp_path / f"instances_{split}2017.json", coco)
    assert (counts(None, tmp_path), counts(None, tmp_path, "train")) == ([2, 0], [1, 0])
    with pytest.raises(OnnxpostError, match="leave out --split"):
        counts(tmp_path, file, "val")


def test_a_relative_path_follows_ultralytics_and_may_not_fit_twice(tmp_path, monkeypatch):
    write_set(tmp_path / "store/pets", "images/{}", "labels/{}")
    near = write_set(tmp_path / "project", "images/{}", "other/{}")
    (file := near / "data.yaml").write_text("path: pets\nval: images/val\nnames: [cat]")
    (settings := tmp_path / "Ultralytics/settings.json").parent.mkdir()
    settings.write_text(json.dumps({"datasets_dir": str(tmp_path / "store")}))
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert counts(None, file) == [2]
    (near / "pets").symlink_to("../store/pets")
    assert counts(None, file) == [2]
    write_set(tmp_path / "pets", "images/{}", "labels/{}")
    with pytest.raises(OnnxpostError, match=r"both .*pets.* and .*store.* absolute `path`"):
        counts(None, file)


def test_a_linked_split_has_its_labels_at_either_end_but_not_at_both(tmp_path):
    store = write_set(tmp_path / "store", "images/{}", "labels/{}")
    (tmp_path / "images").mkdir()
    (tmp_path / "images/val").symlink_to(store / "images/test")
    (file := tmp_path / "data.yaml").write_text("val: images/val\nnames: [cat]")
    assert counts(None, file) == [3]
    write_set(tmp_path, "unused/{}", "labels/{}")
    with pytest.raises(OnnxpostError, match="could be the labels of"):
        counts(None, file)
    (store / "labels").rename(store / "gone")
    assert counts(None, file) == [2]


def test_skip_missing_leaves_out_a_damaged_image(tmp_path):
    root = write_set(tmp_path, "obj", "obj", prefix="{}_")
    (root / "obj/val_a.jpg").write_text("")
    with pytest.raises(OnnxpostError, match=r"cannot read the image .*val_a"):
        counts(root, root)
    assert counts(root, root, skip_missing=True) == [3, 1]
