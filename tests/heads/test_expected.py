"""The owner's detections: reading them as they are saved, and comparing a model with them."""

import json
import re

import numpy as np
import pytest
from PIL import Image

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.check.verification.checks.expected import check_expected
from onnxpost.heads.expected import Expected, read_expected
from tests.support.helpers import SHAPES
from tests.support.owners import scene_photos, shapes_script

CLEAN = "image,x1,y1,x2,y2,score,label\n007.png,10.5,20,1030.25,40,0.9,2\nb.png,1,2,30,40,0.5,0\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",").replace(",png", ".png")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for name in ("007.png", "b.png", "c.png"):
        Image.new("RGB", (2000, 100)).save(folder / name)
    return folder


def assert_clean(expected):
    first, second = expected.photos[:2]
    np.testing.assert_allclose(first.boxes, [[10.5, 20, 1030.25, 40]], atol=1e-3)
    np.testing.assert_allclose([*first.scores, *second.scores], [0.9, 0.5])
    assert (first.image.name, first.labels, second.labels) == ("007.png", [2], [0])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("1030", "1.030"),
        "sep=;\r\n" + GERMAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN.upper(),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        "My detections,,,,,,\n\n" + CLEAN.replace("\n", ",\n,,,,,,\n\n"),
        CLEAN.replace(",", " , ").replace("0.9", "90%").replace(" 2\n", " 2.0\n"),
        CLEAN.replace("1030.25", '"1,030.25"').replace("007.png", "C:\\data\\007.png"),
        "".join(f"{line},note\n" for line in CLEAN.splitlines()),
        CLEAN + "c.png\n" + CLEAN.splitlines()[0],
    ],
)
def test_a_csv_file_means_the_same_however_it_is_saved(text, folder, tmp_path):
    (tmp_path / "e.csv").write_bytes(text.encode())
    assert_clean(read_expected(tmp_path / "e.csv", folder))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (CLEAN.partition("\n")[2], "no header"),
        (CLEAN.partition("\n")[0], "holds no detections"),
        (CLEAN.replace("10.5", "10,5"), "line 2 .* decimal commas"),
        (GERMAN.replace("10,5", "10.5"), "line 2 .* '10.5' where a number should be"),
        (CLEAN.replace("0.9", "90"), "score 90"),
        (CLEAN.replace("10.5", "nan"), "not finite"),
        (CLEAN.replace("1030.25", "5"), "ends before it starts"),
        (CLEAN.replace(",2\n", ",\n"), "has no label"),
        (CLEAN.replace("b.png", ""), "line 3 .* names no image"),
        (CLEAN.replace(".png", "x.png"), "detections in 007x.png, bx.png: give those photos"),
        (CLEAN.partition("\n")[0] + "\nb.png,0.1,0.2,0.5,0.6,0.9,0", "are fractions"),
        ('[{"image_id": 7, "bbox": [1, 2, 3, 4], "category_id": 1}]', "lacks the key 'score'"),
        pytest.param(CLEAN + "b.png,1,2,3,4,0.1,0\n" * 1500, "limit of 1,500", id="too many"),
        ("[1, 2", "cannot read"),
    ],
)
def test_a_mistake_is_named(text, message, folder, tmp_path):
    (tmp_path / "e.csv").write_text(text)
    with pytest.raises(OnnxpostError, match=message):
        read_expected(tmp_path / "e.csv", folder)


def test_the_other_formats_mean_the_same(folder, tmp_path):
    coco = [
        {"image_id": 7, "bbox": [10.5, 20, 1019.75, 20], "score": 0.9, "category_id": 2},
        {"image_id": "b", "bbox": [1, 2, 29, 38], "score": 0.5, "category_id": 0},
    ]
    run = [
        {
            "image": "007.png",
            "detections": [{"box": [10.5, 20, 1030.25, 40], "score": 0.9, "label": 2}],
        },
        {"image": "x/b.png", "detections": [{"box": [1, 2, 30, 40], "score": 0.5, "label": 0}]},
    ]
    for data in (coco, {"images": run}):
        (tmp_path / "e.json").write_text(json.dumps(data))
        assert_clean(read_expected(tmp_path / "e.json", folder))
    (tmp_path / "007.txt").write_text("2 0.2601875 0.3 0.509875 0.2 0.9\n")
    (tmp_path / "b.txt").write_text("\n0 0.5 0.5 0.1 0.1 0.5")
    assert_clean(read_expected(tmp_path, folder))
    (tmp_path / "b.txt").write_text("0 0.5 0.5 0.1 0.1")
    with pytest.raises(OnnxpostError, match="without scores are for --labels"):
        read_expected(tmp_path, folder)


def test_photos_are_found_by_their_paths_and_never_confused(folder, tmp_path):
    (folder / "e.csv").write_text(CLEAN)
    assert_clean(read_expected(folder / "e.csv"))
    assert read_expected(folder / "e.csv", folder / "b.png").left_out == 1
    Image.new("RGB", (9, 9)).save(tmp_path / "b.png")
    with pytest.raises(OnnxpostError, match="another photo of that name"):
        read_expected(folder / "e.csv", [folder, tmp_path])


@pytest.fixture(scope="module")
def written():
    return onnxpost.attach(SHAPES, preprocess=True, pixels="bgr", verify=False)


@pytest.mark.parametrize(
    ("change", "ok", "message"),
    [
        (lambda p: {}, True, r"^(\d\d) of \1 detections reproduced, largest difference 0\.\d px"),
        (lambda p: {"labels": [("Circle", "square", "triangle")[n] for n in p.labels]}, True, "px"),
        (lambda p: {"boxes": p.boxes + np.array([9, 0, 9, 0])}, False, r"shifted by -9 px in x"),
        (lambda p: {"boxes": p.boxes * 0.5}, False, r"scaled, to 2\.00 times the width"),
        (lambda p: {"scores": p.scores * 0.7}, False, r"scores typically differ by 0\.[12]"),
        (lambda p: {"scores": p.scores - 0.05}, False, r"scores typically differ by 0\.05"),
        (lambda p: {"labels": [(n + 1) % 3 for n in p.labels]}, False, "other labels"),
        (
            lambda p: {"boxes": p.boxes[::2], "scores": p.scores[::2], "labels": p.labels[::2]},
            False,
            "finds .* more",
        ),
    ],
)
def test_a_model_is_compared_with_the_owners_script(written, change, ok, message):
    photos = [shapes_script(photo) for photo in scene_photos(4)]
    found = check_expected(written, Expected([p._replace(**change(p)) for p in photos], 0, False))
    assert found.ok == ok and re.search(message, str(found)), found
