import copy
import json
import re

import pytest
from PIL import Image

from onnxpost import OnnxpostError
from onnxpost.check.evaluation.labels import LabelFiles
from tests.support.labelled import write_coco, write_voc, write_yolo

COCO = {
    "images": [
        {"id": 7, "file_name": "a.jpg", "width": 200, "height": 100},
        {"id": 9, "file_name": "b.jpg", "width": 200, "height": 100},
    ],
    "annotations": [
        {"id": 0, "image_id": 7, "category_id": 3, "bbox": [20, 10, 60, 40]},
        {"id": 0, "image_id": 7, "category_id": 5, "bbox": [100, 50, 100, 50]},
    ],
    "categories": [{"id": 3, "name": "cat"}, {"id": 5, "name": "hot dog"}],
}
EXPECTED = {"a.jpg": [("cat", [20, 10, 60, 40]), ("hot dog", [100, 50, 100, 50])], "b.jpg": []}
LINES = "0 0.25 0.3 0.3 0.4\n1 0.75 0.75 0.5 0.5\n"


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("a.jpg", "b.jpg"):
        Image.new("RGB", (200, 100)).save(tmp_path / "images" / name)
    return tmp_path / "images"


@pytest.fixture
def yolo(tmp_path):
    return write_yolo(tmp_path / "labels" / "val", COCO)


@pytest.fixture
def voc(tmp_path):
    return write_voc(tmp_path / "voc", COCO)


def read_labels(images, labels, keypoints=None, **settings):
    return LabelFiles(images, labels, **settings).read(keypoints)


def contents(images, labels, **settings):
    dataset = read_labels(images, labels, **settings)
    return {
        image.path.name: [
            (dataset.classes[each.category], [round(value, 6) for value in each.box])
            for each in image.objects
        ]
        for image in dataset.images
    }


def refused(images, labels, *words):
    with pytest.raises(OnnxpostError, match="(?s)" + ".*".join(map(re.escape, words))):
        read_labels(images, labels)


def changed(images, section, **changes):
    coco = copy.deepcopy(COCO)
    coco[section][0].update(changes)
    return write_coco(images.parent / "labels.json", coco)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_the_three_formats_read_alike(images, yolo, voc):
    for labels in (changed(images, "images"), yolo, voc):
        assert contents(images, labels) == EXPECTED


@pytest.mark.parametrize(
    ("section", "changes"),
    [
        ("images", {"file_name": "C:\\data\\images\\A.JPG"}),
        ("images", {"file_name": "../val/a.png"}),
        ("images", {"file_name": None, "coco_url": "http://example.org/val/a.jpg"}),
        ("images", {"id": "7", "width": "200", "height": None}),
        ("annotations", {"category_id": "3", "image_id": 7.0, "bbox": ["20", 10, 60.0, 40]}),
        ("annotations", {"iscrowd": False, "area": None, "segmentation": [[]], "extra": 1}),
        ("categories", {"name": " cat "}),
    ],
)
def test_coco_as_tools_write_it(images, section, changes):
    assert contents(images, changed(images, section, **changes)) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_coco_as_windows_saves_it_in_the_image_folder(images, encoding):
    (images / "_annotations.coco.json").write_text(json.dumps(COCO), encoding)
    assert contents(images, images) == EXPECTED


@pytest.mark.parametrize(
    ("section", "changes", "words"),
    [
        ("images", {"id": 9}, ["labels.json", "repeats the image id 9"]),
        ("images", {"file_name": "b.jpg"}, ["id 7", "id 9", "both for", "b.jpg"]),
        ("images", {"file_name": "c.jpg"}, ["labels.json", "c.jpg", "--skip-missing"]),
        ("images", {"width": 400, "height": 200}, ["labels.json", "400×200", "a.jpg is 200×100"]),
        ("images", {"width": 100, "height": 200}, ["EXIF"]),
        ("annotations", {"image_id": 8}, ["annotations[0]", "image_id 8"]),
        ("annotations", {"category_id": 4}, ["annotations[0]", "category_id 4"]),
        ("annotations", {"bbox": [1, 2, 3]}, ["annotations[0].bbox", "too few"]),
        ("annotations", {"bbox": [1, 2, -3, 4]}, ["annotations[0].bbox", "-3"]),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, ["annotations[0].bbox", "nan"]),
        ("annotations", {"bbox": [150, 60, 190, 90]}, ["outside", "left, top, width, height"]),
        ("annotations", {"keypoints": [1, 2]}, ["annotations[0]", "2 keypoint values"]),
    ],
)
def test_bad_coco_is_named(images, section, changes, words):
    refused(images, changed(images, section, **changes), *words)


def test_what_is_no_labels_is_named(images, tmp_path):
    file = tmp_path / "labels.json"
    refused(images, file, "cannot read", "labels.json")
    file.write_text(json.dumps(COCO)[:-5])
    refused(images, file, "labels.json is not valid JSON", "line 1")
    refused(images, write_coco(file, COCO["annotations"]), "not COCO labels")
    refused(images, write_coco(file, COCO | {"annotations": []}), "labels no object")
    fractions = [COCO["annotations"][0] | {"bbox": [0.1, 0.1, 0.3, 0.4]}]
    refused(images, write_coco(file, COCO | {"annotations": fractions}), "between 0 and 1")
    refused(images, images, "holds no labels")
    refused(file, file, "is not a folder")


def test_what_is_left_out_is_noted(images):
    (images / "b.jpg").rename(images / "c.jpg")
    dataset = read_labels(images, changed(images, "images"), skip_missing=True)
    assert [image.id for image in dataset.images] == [7]
    assert "b.jpg" in dataset.notes[0] and "c.jpg" in dataset.notes[1]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LINES.replace("\n", " \r\n\r\n"),
        LINES.replace(" ", "\t").strip(),
        "# checked\n0.0  2.5e-1 .3 0.3 0.4  # a cat\n1.0 0.75 0.75 0.5 0.5",
        "0 0.1 0.1 0.4 0.1 0.4 0.5\n1 0.5 0.5 1 0.5 1 1 0.5 1",
        "0 0.25 0.3 0.3 0.4 0.2 0.2 2 0 0 0\n1 0.75 0.75 0.5 0.5 0.6 0.6 1 0.7 0.7 2",
    ],
    ids=["windows", "tabs", "typed", "polygons", "keypoints"],
)
def test_yolo_as_people_save_it(images, yolo, text):
    (yolo / "a.txt").write_bytes(text.encode())
    (yolo / "b.txt").unlink()
    (yolo / "README.txt").write_text("Exported on 1 May 2024")
    (yolo / "._a.txt").write_bytes(b"\0\5\x16\7")
    assert contents(images, yolo) == EXPECTED
    assert "b.jpg" in read_labels(images, yolo).notes[0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("0 0.5 0.5 0.2", "4 numbers"),
        ("0 0.5 0.5 0.2 0.2 0.93", "no score"),
        ("0 50 30 60 40", "divide by the image's width"),
        ("0 0,5 0,5 0,2 0,2", "0,5"),
        ("cat 0.5 0.5 0.2 0.2", "class number"),
        ("0 0.5 nan 0.2 0.2", "nan"),
        ("0 0.5 0.5 -0.2 0.2", "negative"),
        ("2 0.5 0.5 0.2 0.2", "classes.txt names only 0 to 1"),
    ],
)
def test_bad_yolo_names_the_file_and_line(images, yolo, line, words):
    (yolo / "a.txt").write_text(LINES + line)
    refused(images, yolo, "a.txt, line 3", words)


@pytest.mark.parametrize("names", ["[cat, 'hot dog']", "\n  1: hot dog\n  0: cat"])
def test_yolo_names_in_data_yaml(images, yolo, tmp_path, names):
    (yolo / "classes.txt").unlink()
    assert [name for name, _ in contents(images, yolo)["a.jpg"]] == ["0", "1"]
    (tmp_path / "data.yaml").write_text(f"nc: 2\nnames: {names}")
    (tmp_path / "compose.yaml").write_text("services: {{ not even YAML")
    assert contents(images, yolo) == EXPECTED
    (tmp_path / "obj.names").write_text("hot dog\ncat")
    refused(images, yolo, "data.yaml and", "obj.names name the classes differently")


def test_yolo_keypoints_without_visibility_are_not_taken_for_a_polygon(images, yolo):
    lines = "0 0.25 0.3 0.3 0.4 0.2 0.2 0.3 0.3 0 0\n1 0.75 0.75 0.5 0.5 0.6 0.6 0.7 0.7 0.8 0.8"
    (yolo / "a.txt").write_text(lines)
    refused(images, yolo, "a.txt", "kpt_shape: [3, 2]")
    assert contents(images, yolo, keypoints=(3, 3)) == EXPECTED
    (yolo / "data.yaml").write_text("names: [cat, hot dog]\nkpt_shape: [3, 2]")
    first = read_labels(images, yolo).images[0].objects[0]
    assert first.keypoints == pytest.approx([40, 20, 2, 60, 30, 2, 0, 0, 0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_yolo_fractions_are_of_the_upright_image(images, yolo, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 200)).save(images / "a.jpg", kind, exif=exif)
    assert contents(images, yolo) == EXPECTED


def test_a_label_file_needs_exactly_one_image(images, yolo):
    (yolo / "c.txt").write_text(LINES)
    refused(images, yolo, "no image", "c.txt")
    assert contents(images, yolo, skip_missing=True) == EXPECTED
    Image.new("RGB", (8, 8)).save(images / "a.png")
    refused(images, yolo, "a.txt fits several images")


def test_equal_names_in_subfolders_stay_apart(images, yolo):
    for folder in (images, yolo):
        (folder / "night").mkdir()
    (images / "b.jpg").rename(images / "night" / "a.jpg")
    (yolo / "b.txt").unlink()
    (yolo / "night" / "a.txt").write_text(LINES + LINES.replace("5", "4"))
    assert {i.id: len(i.objects) for i in read_labels(images, yolo).images} == {
        "a": 2,
        "night/a": 4,
    }


def test_voc_as_tools_write_it(images, voc):
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    edit(voc / "a.xml", "<name>cat</name>", f"{part}<name>\n cat </name><difficult>1</difficult>")
    edit(voc / "a.xml", "a.jpg", "b.jpg")  # renamed since
    edit(voc / "a.xml", "<width>200", "<width>0")
    (voc / "b.xml").rename(voc / "other.xml")
    assert contents(images, voc) == EXPECTED
    assert [each.crowd for each in read_labels(images, voc).objects()] == [True, False]


def test_the_voc_challenge_counts_pixels_from_one(images, voc):
    source = "<source><database>The VOC2007 Database</database></source>"
    edit(voc / "a.xml", "<size>", f"{source}<size>")
    assert contents(images, voc)["a.jpg"][0] == ("cat", [19, 9, 61, 41])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("</annotation>", "", "not valid XML"),
        ("annotation>", "annotations>", "starts with <annotations>"),
        ("<name>cat</name>", "", "object 1 has no <name>"),
        ("<xmin>20</xmin>", "", "object 1 has no <bndbox/xmin>"),
        ("<xmin>20", "<xmin>20,5", "object 1 has '20,5' for <bndbox/xmin>"),
        ("<xmin>20", "<xmin>90", "object 1 has a maximum below its minimum"),
        ("<width>200", "<width>640", "is for an image of 640×100"),
    ],
)
def test_bad_voc_names_the_file_and_object(images, voc, old, new, words):
    edit(voc / "a.xml", old, new)
    refused(images, voc, "a.xml", words)


def test_two_formats_in_one_folder_are_ambiguous(images, voc):
    (voc / "a.txt").write_text(LINES)
    refused(images, voc, "both Pascal VOC", "a.xml", "YOLO", "a.txt")


def test_roboflow_adds_one_to_each_corner_in_voc(images, voc):
    edit(voc / "a.xml", "<size>", "<source><database>roboflow.com</database></source><size>")
    assert contents(images, voc)["a.jpg"][0] == ("cat", [19, 9, 60, 40])


def test_cvat_masks_are_no_crowds(images):
    mask = {"iscrowd": 1, "segmentation": {"size": [100, 200], "counts": [10_000, 10_000]}}
    for more, crowd in (({}, True), ({"attributes": {"occluded": False}}, False)):
        dataset = read_labels(images, changed(images, "annotations", **mask, **more))
        assert [each.crowd for each in dataset.objects()] == [crowd, False]
        assert len(dataset.notes) == (not crowd)


def test_a_repeated_yolo_line_is_one_object(images, yolo):
    (yolo / "a.txt").write_text(LINES + LINES.replace("0.3 ", "0.30 "))
    assert contents(images, yolo) == EXPECTED
    assert "2 label lines" in read_labels(images, yolo).notes[0]


@pytest.mark.parametrize(
    ("name", "text"), [("data.YAML", "names: [cat, hot dog]"), ("_darknet.labels", "cat\nhot dog")]
)
def test_files_of_names_as_tools_call_them(images, yolo, name, text):
    (yolo / "classes.txt").unlink()
    (yolo / name).write_text(text)
    assert contents(images, yolo) == contents(images, yolo.parent) == EXPECTED


def test_a_photo_that_is_cut_short_can_be_skipped(images, yolo):
    (images / "b.jpg").write_bytes((images / "b.jpg").read_bytes()[:-100])
    assert contents(images, yolo, skip_missing=True) == {"a.jpg": EXPECTED["a.jpg"]}
