"""What the owner's detections, labels and other files settle, and what is refused without them."""

import json
import shlex

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxpost
from onnxpost import OnnxpostError, reference, testing
from onnxpost.check.verification.checks.expected import check_expected
from onnxpost.graphs import Graph, ops
from onnxpost.heads.expected import Expected, KnownBoxes
from onnxpost.heads.experiment import Experiment
from onnxpost.heads.preparation import options_beside
from onnxpost.heads.tuning import MOST_PHOTOS
from onnxpost.scenes import generate_scene
from onnxpost.spec.recipe import read_recipe
from tests.heads.test_experiment import shapes_after, shapes_with
from tests.support.helpers import SHAPES, constant_detector, floats, passthrough, session
from tests.support.owners import scene_photos, shapes_script, write_csv


def expected(tmp_path, count=5, **script):
    photos = [shapes_script(photo, **script) for photo in scene_photos(count)]
    return write_csv(tmp_path / "expected.csv", photos)


def of_no_family():
    """The bundled detector with corners and scores apart, as exports of many makers have them."""

    def apart(table):
        centres, sizes, scores = ops.split(table.transpose(0, 2, 1), [2, 2, 3])
        return {
            "a": ops.concat([centres - sizes / 2, centres + sizes / 2], 2)[:, 1:],
            "b": scores[:, 1:],
        }

    detector = shapes_with(apart)
    for node in detector.graph.node:  # as an exporter would name them
        node.name = node.name.replace("onnxpost", "base")
    return detector


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ({}, {"fit": "letterbox", "channels": "rgb", "score": 0.25, "iou": 0.7, "size": None}),
        ({"fit": "corner", "bgr": True}, {"fit": "corner", "channels": "bgr"}),
        ({"mean": 128}, {"mean": (128,) * 3, "std": (255,) * 3}),
        ({"side": 256, "fit": "stretch"}, {"size": (256, 256), "fit": "stretch"}),
        ({"score": 0.5, "iou": 0.3, "agnostic": True}, {"iou": 0.3, "agnostic": True}),
    ],
    ids=str,
)
def test_the_owners_script_is_reproduced(script, options, tmp_path):
    model = onnxpost.attach(
        SHAPES, expect=expected(tmp_path, **script), preprocess=True, verify=False
    )
    assert read_recipe(model).options.model_dump(include={*options}) == options
    found = testing.assert_reproduces(model, tmp_path / "expected.csv")
    assert found.reproduced >= 0.95 * found.expected


def test_the_owners_filter_rounding_and_fill_are_found(tmp_path):
    grain = np.random.default_rng(0).integers(-60, 60, (299, 435, 3))  # which only a filter smooths
    large = (Image.fromarray(each).resize((435, 299)) for each in scene_photos(4))
    photos = [(np.asarray(each) + grain).clip(0, 255).astype(np.uint8) for each in large]
    path = write_csv(tmp_path / "e.csv", [shapes_script(photo, fill=0) for photo in photos])
    options = read_recipe(model := onnxpost.attach(SHAPES, expect=path, verify=False)).options
    assert (options.interpolation, options.rounding) == ("pillow-bilinear", "down")
    assert options.fill_colour[0] == 0 and testing.assert_reproduces(model, path).score_error < 0.02


def test_a_script_that_does_not_resize_is_reproduced(tmp_path):
    photos = [generate_scene(seed, side).image for seed, side in enumerate((96, 224, 288, 320))]
    path = write_csv(tmp_path / "e.csv", [shapes_script(each, side=len(each)) for each in photos])
    model = onnxpost.attach(SHAPES, expect=path, preprocess=True)
    assert read_recipe(model).options.fit == "native"
    assert testing.assert_reproduces(model, path).score_error < 0.001


def test_cell_centres_that_count_pixels_from_0_are_found(zoo, tmp_path):
    path, photos = (
        zoo / "models" / "nanodet_m.onnx",
        sorted((zoo / "coco" / "images").iterdir())[:3],
    )
    sizes, offsets = ([[[f(s)] * 2] for s in (8, 16, 32)] for f in (int, lambda s: (s - 1) / 2 / s))
    head = {"extends": "nanodet", "priors": {"sizes": sizes, "offsets": offsets}}
    reports = onnxpost.run(onnxpost.attach(path, head=head, verify=False), photos)
    (tmp_path / "e.json").write_text(json.dumps({"images": [vars(each) for each in reports]}))
    found = onnxpost.inspect(path, expect=tmp_path / "e.json")
    assert found.fitted_head.priors.offsets[0] == ((3.5 / 8, 3.5 / 8),)


@pytest.mark.parametrize("owners", [{0}, {0, 1, 2}], ids=["the owner's", "narrower"])
def test_chosen_classes_do_not_spoil_the_comparison(owners, tmp_path):
    header, *rows = (path := expected(tmp_path)).read_text().splitlines()
    path.write_text("\n".join([header, *(row for row in rows if int(row[-1]) in owners)]))
    model = onnxpost.attach(SHAPES, expect=path, classes="circle", verify=False)
    assert read_recipe(model).options.classes == (0,)


def test_photos_beyond_the_limit_are_said_to_go_unused(tmp_path):
    found = onnxpost.inspect(SHAPES, expect=expected(tmp_path, 18)).confirmation.expected
    assert "2 more photos of the file went unused" in str(found)


def test_a_mean_and_a_std_that_no_list_has_are_solved_for(zoo, tmp_path):
    path, mean, std = zoo / "models" / "ultraface.onnx", (20, 40, 60), 40
    faces, network, photos = Image.open(zoo / "images" / "faces.jpg"), session(str(path)), []
    for left in (0, 200, 400, 600):
        photo = np.asarray(faces.crop((left, 200, left + 320, 440)))
        found = network(input=floats((photo - np.array(mean)) / std).transpose(2, 0, 1)[None])
        kept = reference.nms(
            found["boxes"] * [320, 240, 320, 240], found["scores"][..., 1:], score=0.3, iou=0.3
        )
        boxes, scores = (kept[name][0, : kept["count"][0]] for name in ("boxes", "scores"))
        photos.append(KnownBoxes(photo, boxes, scores, [1] * len(boxes)))
    given, kept = (write_csv(tmp_path / "e.csv", photos[:3]), Expected(photos[3:], 0, False))
    solved, usual = (
        onnxpost.attach(path, score=0.3, verify=False, expect=e) for e in (given, None)
    )
    errors = [check_expected(each, kept).score_error for each in (solved, usual)]
    assert errors[0] < 0.01 < errors[1] and "123.675" not in str(read_recipe(solved).options.mean)


def test_flags_rule_over_the_thresholds_that_the_detections_show(cli, tmp_path):
    path, out = expected(tmp_path, score=0.6, iou=0.3, agnostic=True), tmp_path / "out.onnx"
    written = cli("attach", SHAPES, "-o", out, "--expect", path, "--iou", 0.7, "--no-verify")
    assert "though --expect needs --iou 0." in written.out
    options = read_recipe(onnx.load(out)).options
    assert (options.iou, options.score) == (0.7, pytest.approx(0.6, abs=0.051))


def test_what_nothing_reproduces_is_refused_with_the_difference(cli, tmp_path):
    photos = [shapes_script(photo) for photo in scene_photos(3)]
    moved = [each._replace(boxes=each.boxes + np.array([0, 6, 0, 6])) for each in photos]
    path, out = write_csv(tmp_path / "moved.csv", moved), tmp_path / "out.onnx"
    refusal = cli("attach", SHAPES, "-o", out, "--expect", path, "--images", tmp_path)
    assert refusal.status == 2 and not out.exists()
    assert "The nearest is yolov8" in refusal.err and "shifted by 0 px in x and -6" in refusal.err

    right = write_csv(tmp_path / "right.csv", photos)
    written = cli("attach", SHAPES, "-o", out, "--expect", right, "--no-verify")
    assert (
        "Fit         confirmed: letterbox" in written.out and "detections reproduced" in written.out
    )
    assert cli("verify", SHAPES, out, tmp_path, "--expect", right).status == 0
    differs = cli("verify", SHAPES, out, "--images", tmp_path, "--expect", path)
    assert differs.status == 1 and "Differs from the expected" in differs.out
    with pytest.raises(AssertionError, match="shifted"):
        testing.assert_reproduces(out, path)
    with pytest.raises(OnnxpostError, match=r"nothing reproduces .* letterbox does better"):
        onnxpost.attach(SHAPES, expect=right, fit="stretch")


def test_square_photos_do_not_confirm_a_fit(tmp_path):
    photos = [shapes_script(generate_scene(seed).image) for seed in range(3)]
    known = onnxpost.inspect(SHAPES, expect=write_csv(tmp_path / "e.csv", photos)).confirmation
    assert (known.decoding.kind, known.fit.kind) == ("confirmed", "convention")


def test_a_guess_is_not_baked_in_and_the_printed_command_works(cli, tmp_path):
    onnx.save(of_no_family(), path := tmp_path / "my model.onnx")
    out = tmp_path / "out.onnx"
    refusal = cli("attach", path, "-o", out, "--preprocess", "--score", 0.4, "--no-verify")
    assert refusal.status == 2 and "--expect" in refusal.err and not out.exists()
    assert cli("attach", path, "-o", bare := tmp_path / "bare.onnx", "--no-verify").status == 0
    assert cli("attach", bare, "-o", out, "--preprocess").status == 2  # still a guess
    written = cli(*shlex.split(refusal.err.splitlines()[-1])[1:], "--no-verify")
    assert "Fit         given: letterbox" in written.out and "score 0.4" in written.out
    assert cli("attach", out, "-o", bare, "--preprocess", "--no-verify").status == 0


def test_the_printed_command_keeps_the_evidence(tmp_path):
    Image.fromarray(generate_scene(0).image).save(photo := tmp_path / "my photo.png")
    with pytest.raises(OnnxpostError, match="nothing shows") as refusal:
        onnxpost.attach(of_no_family(), images=[photo], preprocess=True)
    assert shlex.join(["--images", str(photo)]) in str(refusal.value).splitlines()[-1]


def test_the_detector_runs_once_on_each_picture(monkeypatch):
    runs, run = [], Experiment._run
    monkeypatch.setattr(Experiment, "_run", lambda *given: runs.append(given) or run(*given))
    onnxpost.inspect(SHAPES, images=[generate_scene(seed).image for seed in range(MOST_PHOTOS)])
    assert len(runs) == len({*runs}) >= 2 * MOST_PHOTOS


def test_labels_choose_what_detects_best_and_only_beyond_noise(tmp_path):
    for seed in range(8):
        scene = generate_scene(seed)
        Image.fromarray(scene.image).save(tmp_path / f"{seed}.png")
        corners = scene.boxes / 160
        rows = np.c_[
            scene.labels, (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
        ]
        np.savetxt(tmp_path / f"{seed}.txt", rows, "%g")
    keys = {
        "extends": "yolox",
        "box": "cxcywh",
        "tensors": [{"axes": "BCN", "columns": ["box", "classes"]}],
    }
    known = onnxpost.inspect(SHAPES, head=keys, labels=tmp_path).confirmation
    assert known.decoding.kind == "confirmed" and " / " in known.pixels.text
    usual = onnxpost.inspect(SHAPES, labels=tmp_path).confirmation
    assert (usual.pixels.kind, usual.fit.kind) == ("convention", "convention")


_PADDED = {"size": {"height": 64, "width": 64}, "do_pad": True}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (
            {"size": {"height": 64, "width": 96}, "resample": 3},
            {"fit": "stretch", "size": (64, 96), "interpolation": "pillow-bicubic"},
        ),
        (_PADDED | {"image_processor_type": "DetrImageProcessor"}, {"fit": "stretch"}),
        (_PADDED | {"image_processor_type": "Owlv2ImageProcessor"}, {"fit": "corner", "fill": 128}),
        (
            {"size": 800, "max_size": 1000, "do_rescale": False},
            {"size": (800, 1000), "std": (1,) * 3},
        ),
        (
            {"do_normalize": True, "image_mean": [0.5, 0.4, 0.2], "image_std": 0.2},
            {"mean": (127.5, 102, 51), "std": (51,) * 3},
        ),
    ],
)
def test_a_preprocessor_config_is_read(config, options, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert options.items() <= options_beside(tmp_path / "onnx" / "model.onnx").items()


def test_a_preprocessor_config_states_the_preparation_and_is_named(tmp_path):
    onnx.save(of_no_family(), path := tmp_path / "model.onnx")
    (config := tmp_path / "preprocessor_config.json").write_text(
        '{"size": {"height": 96, "width": 128}}'
    )
    assert "preprocessor_config.json" in str(onnxpost.inspect(path).confirmation.fit)
    options = read_recipe(onnxpost.attach(path, preprocess=True)).options
    assert options.fit == "stretch"
    config.write_text('{"size": ')
    with pytest.raises(OnnxpostError, match=r"cannot read .*preprocessor_config\.json"):
        onnxpost.inspect(path)


def test_a_graph_that_scales_its_input_states_the_pixels():
    known = onnxpost.inspect(shapes_after(("Div", np.float32(255)))).confirmation
    assert str(known.pixels).startswith("stated: RGB from 0 to 255")


@pytest.mark.parametrize("priors", [{}, {"priors": {"strides": [8], "sizes": [[[8, 8]]]}}])
def test_a_box_may_enclose_keypoints(priors):
    head = {"box": "keypoints", "keypoints": [3, 2], "input_size": [8, 8]} | priors
    head["tensors"] = [{"axes": "BNC", "columns": ["keypoints", "classes"]}]
    model = onnxpost.attach(passthrough([[1, 1, 7]]), head=head)
    box = session(model)(in0=floats([[[3, 1, 1, 2, 2, 5, 0.9]]]))["boxes"][0, 0]
    assert box.tolist() == [n * (8 if priors else 1) for n in (1, 1, 3, 5)]


def test_each_query_keeps_its_own_mask():
    logits, masks = np.full((1, 60, 2), -9.0), np.full((1, 60, 8, 8), -5.0)
    logits[0, 7, 1], masks[0, 7, :4] = 3, 5
    boxes = np.tile([0.5, 0.5, 0.25, 1], (1, 60, 1))
    detector = constant_detector([boxes, logits, masks], (1, 3, 32, 32))
    found = session(onnxpost.attach(detector, head="rfdetr"))(image=np.zeros((1, 3, 32, 32), "f"))
    assert found["masks"][0, 0, :, 16].tolist() == [1] * 16 + [0] * 16


def test_names_fix_the_number_of_prompts():
    graph = Graph()
    image, text = graph.input("image", [1, 3, 32, 32]), graph.input("txt_feats", [1, "n", 21])
    boxes = image.reshape(1, -1)[:, :84].reshape(1, 4, 21) * 5 + 10
    graph.output("y", ops.concat([boxes, text @ (np.eye(21) * 0.2)], 1))
    with pytest.raises(OnnxpostError, match=r"each prompt in its input txt_feats.* give --names"):
        onnxpost.attach(detector := graph.to_model())
    model = onnxpost.attach(detector, names="cat,dog", head="yolov8")
    assert read_recipe(model).head.num_classes == 2 and onnxpost.verify(detector, model)


def test_four_channels_are_named_as_the_cause():
    detector = constant_detector([[[[0, 0, 9, 9]]], [[[0.9]]]], (1, 4, 32, 32))
    for options in ({"preprocess": True}, {"images": scene_photos(1)}):
        with pytest.raises(OnnxpostError, match="input image has 4 channels"):
            onnxpost.attach(detector, head="boxes", **options)
