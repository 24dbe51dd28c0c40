import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.check.evaluation.classes import ClassMap
from onnxpost.check.evaluation.labels.dataset import LabelledImage, LabelledObject
from onnxpost.check.evaluation.outcomes import Outcomes
from onnxpost.check.evaluation.search import (
    Goal,
    _gain,
    best_scores,
    choose,
    hold_out,
    settings_to_try,
)
from onnxpost.check.evaluation.truth import Truth
from onnxpost.inference.result import Result
from onnxpost.spec.options import Options
from tests.support.helpers import SHAPES, floats
from tests.support.labelled import write_coco, write_scenes

CLASSES = ClassMap([0, 1], ["a", "b"], np.array([0, 1, -1]), False, [])


def outcomes_of(images, results):
    """One Outcomes for each setting, from each image's Result for each setting."""
    truth = Truth(images, CLASSES)
    settings = zip(*results, strict=True)
    return [Outcomes([truth.overlaps(*each) for each in enumerate(own)], truth) for own in settings]


def image_with(objects):
    return LabelledImage(0, Path(), (64, 64), objects)


def test_score_thresholds_by_hand():
    """Four objects; scores 0.9 right, 0.8 right, 0.6 wrong, 0.4 right, then three wrong."""
    image = image_with([LabelledObject(0, (20 * n, 0, 10, 10)) for n in range(4)])
    boxes = floats([[20 * n, 0, 20 * n + 10, 10] for n in (0, 1, 9, 2, 9, 9, 9)])
    found = Result(boxes, floats([0.9, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2]), np.zeros(7, int))
    (outcomes,), everything = outcomes_of([image], [[found]]), np.ones((1, 1))
    for score, expected in ((0.1, [6 / 11, 3 / 7, 0.75]), (0.4, [4 / 7, 2 / 3, 0.5]), (0.9, 0)):
        figures = outcomes.rates(everything, Options(score=score))
        np.testing.assert_allclose(np.ravel(list(figures.values())), expected)
    for goal, score in [
        (("f1", None, None), 0.3),
        ((None, 0.9, None), 0.7),
        ((None, 0.7, None), 0.3),
        ((None, None, 0.25), 0.7),
        ((None, None, 0.8), None),
    ]:
        best = best_scores(outcomes, Goal.parse(*goal), Options(score=0.001), everything[0])
        assert (best and best.score) == score


def two_classes(gap, images=80):
    """In each image and class, a hit and a lower miss. Class 1 scores `gap` lower than class 0."""
    image = image_with([LabelledObject(label, (0, 0, 10, 10)) for label in (0, 1)])
    boxes, labels = floats([[0, 0, 10, 10], [30, 0, 40, 10]] * 2), np.array([0, 0, 1, 1])
    found = Result(boxes, floats([0.9, 0.7, 0.9 - gap, 0.7 - gap]), labels)
    (outcomes,) = outcomes_of([image] * images, [[found]] * images)
    return lambda _: outcomes, Goal("F1"), hold_out(images, outcomes.truth.images, 0)


def test_classes_get_their_own_thresholds_where_that_helps():
    choice = choose([Options(score=0.001)], *two_classes(0.5))
    assert dict(choice.trials[choice.chosen].options.class_score) == {0: 0.8, 1: 0.3}
    assert (choice.held_out["F1"].value, choice.class_gain.value) == pytest.approx((1, 0.2))
    for options, data in [
        ({}, two_classes(0)),
        ({}, two_classes(0.5, images=40)),  # too few objects
        ({"agnostic": True}, two_classes(0.5)),
    ]:
        assert choose([Options(score=0.001, **options)], *data).chosen == 0


def test_a_given_class_threshold_is_left_out_of_the_search():
    (trial,) = choose([Options(score=0.001, class_score={1: 0.1})], *two_classes(0.5)).trials
    assert (trial.options.score, trial.options.class_score) == (0.8, ((1, 0.1),))
    assert trial.held_out["precision"] == pytest.approx(2 / 3)


def test_a_gain_that_is_not_confirmed_has_a_reason():
    def doubt(recall, precision, images=40):
        old = {"recall": np.full(9, 0.5), "precision": np.full(9, 0.9)}
        new = {"recall": np.full(9, recall), "precision": np.full(9, precision)}
        return _gain(new, old, Goal("recall", "precision", 0.9), images)[1]

    assert doubt(0.6, 0.9) == ""
    assert doubt(0.6, 0.85) == "held-out precision falls to 0.850, below 0.9"
    assert "10 images" in doubt(0.6, 0.9, images=5)
    assert "a loss" in doubt(0.4, 0.9)


def test_noise_is_not_sold_as_a_gain():
    """Four equally good settings: the best on one half must seldom seem better on the other."""
    rng, image = np.random.default_rng(0), image_with([LabelledObject(0, (0, 0, 10, 10))])
    hit, miss = (
        Result(floats([[x, 0, x + 10, 10]]), floats([0.5]), np.zeros(1, int)) for x in (0, 30)
    )
    truth = Truth([image] * 60, CLASSES)
    either = [[truth.overlaps(n, each) for each in (hit, miss)] for n in range(60)]
    sold = covered = 0
    for seed in range(150):
        outcomes = [
            Outcomes([either[n][k] for n, k in enumerate(rng.integers(0, 2, 60))], truth)
            for _ in range(4)
        ]
        split = hold_out(60, truth.images, seed)
        assert split[0].sum() == 30 and not (split * (1 - split[0])).any()
        choice = choose([Options()] * 4, outcomes.__getitem__, Goal("F1"), split)
        sold += choice.chosen != 0
        assert choice.clear_gain == (choice.chosen != 0)
        covered += choice.held_out["F1"].low <= 0.5 <= choice.held_out["F1"].high
    assert sold <= 0.05 * 150 and covered >= 0.9 * 150


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return folder / "images", write_coco(folder / "labels.json", write_scenes(folder, 40))


def test_the_written_model_has_the_reported_ap(data, tmp_path):
    result = onnxpost.tune(SHAPES, *data, tmp_path / "tuned.onnx", goal="ap")
    assert {trial.options.nms for trial in result.trials} >= {"hard", "soft-linear", "matrix"}
    assert len(result.trials) == 50 and all(trial.milliseconds > 0 for trial in result.trials)
    chosen = result.trials[result.chosen]
    bare = onnxpost.evaluate(SHAPES, *data)
    assert result.on_all_images["default"] == pytest.approx(bare.AP, abs=1e-6)
    assert result.trials[result.best].choosing["AP"] == max(
        trial.choosing["AP"] for trial in result.trials
    )

    coco = json.loads(data[1].read_text())
    held = np.flatnonzero(hold_out(40, np.arange(40), 0)[0])
    coco["images"] = [coco["images"][index] for index in held]
    coco["annotations"] = [each for each in coco["annotations"] if each["image_id"] in held]
    labels = write_coco(tmp_path / "held.json", coco)
    measured = onnxpost.evaluate(tmp_path / "tuned.onnx", data[0], labels)
    estimate = result.held_out["AP"]
    assert estimate.low < measured.AP < estimate.high
    assert estimate.value == chosen.held_out["AP"] == pytest.approx(measured.AP, abs=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"multi_label": False}, {"multi_label": True}, {"preprocess": True, "min_size": 25}],
)
def test_the_written_model_has_the_reported_f1(data, tmp_path, monkeypatch, options):
    """The labels lack most circles, so that class needs a threshold of its own."""
    monkeypatch.setattr("onnxpost.check.evaluation.search._FEWEST_FOR_CLASS_SCORE", 5)
    coco = json.loads(data[1].read_text())
    coco["annotations"] = [
        a for a in coco["annotations"] if a["category_id"] > 10 or a["area"] > 900
    ]
    labels, model = write_coco(tmp_path / "labels.json", coco), tmp_path / "tuned.onnx"
    result = onnxpost.tune(SHAPES, data[0], labels, goal="f1", nms="hard", iou=0.5, **options)
    by_class = result.trials[-1].options
    assert len({by_class.score, *dict(by_class.class_score).values()}) > 1
    thresholds = {"score": by_class.score, "class_score": dict(by_class.class_score)}
    onnxpost.attach(
        SHAPES,
        model,
        verify=False,
        **result.options | thresholds | {"multi_label": by_class.multi_label},
    )
    objects = [each["image_id"] for each in coco["annotations"]]
    held = np.flatnonzero(hold_out(40, objects, 0)[0])
    coco["images"] = [coco["images"][index] for index in held]
    coco["annotations"] = [each for each in coco["annotations"] if each["image_id"] in held]
    measured = onnxpost.evaluate(model, data[0], write_coco(labels, coco))
    assert pytest.approx(result.trials[-1].held_out["F1"]) == measured.F1 > 0.5


def test_classes_without_labels_are_named(data, tmp_path):
    coco = json.loads(data[1].read_text())
    coco["annotations"] = [each for each in coco["annotations"] if each["category_id"] != 20]
    labels = write_coco(tmp_path / "labels.json", coco)
    spliced = onnxpost.attach(SHAPES, verify=False)
    result = onnxpost.tune(spliced, data[0], labels, nms="hard", iou=0.5, multi_label=False)
    assert any("untested: square." in note for note in result.notes)


def test_given_options_are_not_searched(data):
    result = onnxpost.tune(SHAPES, *data, recall=0.8, iou=0.55, multi_label=False, agnostic=True)
    tried = [trial.options for trial in result.trials]
    assert {(each.iou, each.multi_label, each.agnostic) for each in tried} == {(0.55, False, True)}
    assert len({each.sigma for each in tried}) > 1
    assert result.trials[result.chosen].choosing["recall"] >= 0.8
    assert result.options["score"] > 0.1


def test_only_kinds_that_can_be_built_are_tried():
    for top_k in (None, 100):
        kinds = {each.nms for each in settings_to_try(Options(static=True, top_k=top_k), {}, 3)}
        assert "soft-linear" in kinds and ("matrix" in kinds) == bool(top_k)


def test_a_head_whose_own_layout_is_not_padded(data):
    head = {"extends": "yolov8", "defaults": {"layout": "flat", "preprocess": True}}
    result = onnxpost.tune(SHAPES, *data, head=head, nms="hard", iou=0.5, multi_label=False)
    assert result.held_out["F1"].value > 0.5


def test_the_printed_line_builds_the_written_model(data, cli, tmp_path):
    pytest.importorskip("matplotlib")
    model, line = tmp_path / "a b.onnx", ["tune", SHAPES, "--images", data[0], "--labels", data[1]]
    line += ["--goal", "f1", "--nms", "hard", "--classes", "0,2", "--layout", "flat"]
    line += ["--class-score", "triangle=0.4", "--max-det", "99", "--head", "yolov8"]
    saved = tmp_path / "options.toml"
    status, out, _ = cli(
        *line, "-o", model, "--plot", tmp_path / "search.svg", "--save-options", saved
    )
    assert len(out.partition("\n\n")[0].splitlines()) <= 8
    assert status == 0 and "chosen" in out and "95% interval" in out
    assert "held-out" in (tmp_path / "search.svg").read_text()
    written = model.read_bytes()
    model.unlink()
    command = next(row for row in out.splitlines() if row.startswith("Attach"))
    assert cli(*shlex.split(command)[2:]).status == 0 and model.read_bytes() == written
    assert 'classes = ["circle", "triangle"]\n' in saved.read_text()
    assert "max_det = 99\n" in saved.read_text()
    assert onnxpost.attach(SHAPES, options=saved, verify=False).SerializeToString() == written
    report = json.loads(cli(*line, "--json").out)
    assert f"--score {report['options']['score']} " in command
    assert report["options"]["max_det"] == 99


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"goal": "map"}, "no goal 'map'"),
        ({"score": 0.999999, "nms": "hard"}, "no setting finds any labelled object"),
        ({"tile": 64}, "tune without it"),
        ({"precision": 90}, "should be a fraction"),
        ({"precision": 0.9, "recall": 0.9}, "only one of"),
        ({"recall": 1, "nms": "hard", "iou": 0.01}, "no setting reaches recall 1"),
    ],
)
def test_a_bad_goal_writes_nothing(data, tmp_path, settings, words):
    with pytest.raises(OnnxpostError, match=words):
        onnxpost.tune(SHAPES, *data, tmp_path / "tuned.onnx", **settings)
    assert not list(tmp_path.iterdir())


def test_a_portable_model_is_tuned_and_its_lack_of_room_is_noted(data):
    options = {"portable": True, "top_k": 16, "nms": "hard", "iou": 0.5, "multi_label": False}
    result, measured = (
        onnxpost.tune(SHAPES, *data, goal="ap", **options),
        onnxpost.evaluate(SHAPES, *data, **options),
    )
    assert result.on_all_images["chosen"] == pytest.approx(measured.AP)
    assert any("too little room" in note for note in measured.notes)


def test_the_default_goal_writes_a_model_that_can_be_shipped(data, tmp_path):
    onnxpost.tune(SHAPES, *data, tmp_path / "tuned.onnx", nms="hard", iou=0.5)
    measured = onnxpost.evaluate(tmp_path / "tuned.onnx", *data)
    assert measured.score > 0.1 and min(measured.precision, measured.recall) > 0.7
