"""Assertions about graphs and detections, whose failures show the difference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from numpy.typing import NDArray

from onnxpost.check.graphdiff.canonical import FORMAT_VERSION, CanonicalModel
from onnxpost.check.graphdiff.compare import compare
from onnxpost.check.graphdiff.detections import PIXELS, SCORE, DetectionDifference
from onnxpost.check.graphdiff.literals import Tolerance
from onnxpost.check.graphdiff.text import line_changes, lines_of, read_snapshot
from onnxpost.check.verification.checks.expected import check_expected
from onnxpost.errors import OnnxpostError
from onnxpost.heads.expected import read_expected
from onnxpost.heads.reproduction import Reproduction
from onnxpost.inference.result import Result
from onnxpost.model.load import ModelSource, load_model
from onnxpost.utils.files import PathLike, make_folder, replacing
from onnxpost.utils.images import ImageSource
from onnxpost.utils.text import capped
from onnxpost.workflows.diff import diff, refusal_of
from onnxpost.workflows.evaluate import Evaluation, evaluate

__all__ = [
    "assert_accuracy",
    "assert_detections_close",
    "assert_graphs_equal",
    "assert_host_unchanged",
    "assert_matches_snapshot",
    "assert_reproduces",
]
__tracebackhide__ = True  # pytest then points at the caller

Detections: TypeAlias = Result | Sequence[Result] | Mapping[str, NDArray[Any]]
_PADDED = {"boxes", "scores", "labels", "count"}
_MOST_SNAPSHOT_LINES = 120


def assert_graphs_equal(
    actual: ModelSource,
    expected: ModelSource,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore: Sequence[str] = (),
    must_load: bool = True,
) -> None:
    """The models differ in nothing but inner names and node order. Options are those of `diff`.

    Here and below, onnxruntime must load the model. Turn `must_load` off for custom operators.

    >>> onnxpost.testing.assert_graphs_equal(onnxpost.attach("yolov8n.onnx"), "detector.onnx")
    """
    actual = _loaded(actual, must_load)
    if difference := diff(expected, actual, atol=atol, rtol=rtol, ignore=ignore):
        raise AssertionError(f"The graphs differ (expected → actual). {difference}")


def assert_host_unchanged(
    original: ModelSource, spliced: ModelSource, *, must_load: bool = True
) -> None:
    """`spliced` holds every node and weight of `original`, wired alike and at the same opset.

    >>> onnxpost.testing.assert_host_unchanged("yolov8n.onnx", "detector.onnx")
    """
    models = load_model(original), _loaded(spliced, must_load)
    old, new = CanonicalModel(*models), CanonicalModel(*models[::-1])
    if old.spliced and not new.spliced:
        raise OnnxpostError("the first model is a spliced one: give the original first")
    new.spliced = True  # even if `onnxpost.graphs` extended it, which stores no recipe
    difference = compare(old, new, Tolerance())
    if not difference.detector_unchanged:
        inside = [change for change in difference.changes if change.in_detector]
        report = replace(difference, changes=inside) if inside else "The second model holds none"
        raise AssertionError(f"The detector is not the original's. {report}")


def assert_detections_close(
    actual: Detections,
    expected: Detections,
    *,
    pixels: float = PIXELS,
    score: float = SCORE,
    allow_empty: bool = False,
) -> None:
    """The same detections in any order, with boxes within `pixels` and scores within `score`.

    Each side is a `Result`, a list of them, or the outputs by name of a model in the padded layout.
    Two sides with no detection fail unless `allow_empty`, since they prove nothing.

    >>> detector = onnxpost.Detector("detector.onnx")
    >>> onnxpost.testing.assert_detections_close(detector("photo.jpg"), detector("photo.jpg"))
    """
    old, new = _results(expected), _results(actual)
    if len(old) != len(new):
        raise AssertionError(f"Expected the detections of {len(old)} images, not of {len(new)}")
    difference = DetectionDifference(pixels, score)
    for index, (before, after) in enumerate(zip(old, new, strict=True)):
        difference.add(f"image {index}" if len(old) > 1 else "", before, after)
    if difference.changes or difference.unlike:
        raise AssertionError(f"The detections differ (expected → actual). {difference}")
    if not (difference.kept or allow_empty):
        fix = "If that is right, pass allow_empty=True"
        raise AssertionError(f"Neither side has a detection. {fix}")


def assert_reproduces(
    model: ModelSource, expect: PathLike, images: ImageSource | Sequence[ImageSource] | None = None
) -> Reproduction:
    """A written model finds in `images` what the file `expect` lists, as `verify --expect` checks.

    The result has the counts and the largest differences, for stricter assertions.

    >>> onnxpost.testing.assert_reproduces("detector.onnx", "expected.csv").box_error < 2
    True
    """
    if not (found := check_expected(model, read_expected(expect, images))):
        raise AssertionError(f"The model does not give the detections in {expect}: {found}")
    return found


def assert_matches_snapshot(
    model: ModelSource,
    path: PathLike,
    *,
    update: bool = False,
    post_processing: bool = False,
    ignore: Sequence[str] = (),
    must_load: bool = True,
) -> None:
    """The model's `dump` is the text in `path`. With `update`, that text is written instead.

    `post_processing` and `ignore` are those of `dump`. A snapshot of an earlier release is compared
    in its own format, until it is updated.

    >>> onnxpost.testing.assert_matches_snapshot("detector.onnx", "snapshot.txt", update=True)
    >>> onnxpost.testing.assert_matches_snapshot("detector.onnx", "snapshot.txt")
    """
    path, model = Path(path), _loaded(model, must_load)
    stored, version = read_snapshot(path)
    canonical = CanonicalModel(model, None, ignore, FORMAT_VERSION if update else version)
    if post_processing:
        canonical.keep_post_processing()
    if stored == (lines := lines_of(canonical)):
        return
    if not update:
        changes = capped([*line_changes(stored, canonical)], _MOST_SNAPSHOT_LINES)
        report = "\n".join([f"The graph differs from the snapshot {path}", *changes])
        raise AssertionError(report if stored else f"There is no snapshot {path}")
    make_folder(path.parent)
    with replacing(path) as stream:
        stream.writelines(f"{line}\n".encode() for line in lines)


def assert_accuracy(
    model: ModelSource,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    *,
    baseline: ModelSource | None = None,
    min_ap: float | None = None,
    **options: Any,
) -> Evaluation:
    """The box AP is not below the `baseline` model's beyond noise, and is `min_ap` or more.

    The arguments and the result are those of `evaluate`.

    >>> result = onnxpost.testing.assert_accuracy("detector.onnx", "photos", min_ap=0.5)
    """
    if baseline is None and min_ap is None:
        raise OnnxpostError("there is nothing to assert: give a baseline, a min_ap or both")
    result = evaluate(model, images, labels, baseline=baseline, min_ap=min_ap, **options)
    if result.failures:
        moved = result.baseline.moved() if result.baseline else []
        raise AssertionError("\n".join([*result.failures, *moved]))
    return result


def _loaded(source: ModelSource, must_load: bool) -> onnx.ModelProto:
    model = load_model(source)
    if must_load and (refusal := refusal_of(model)):
        raise AssertionError(f"{refusal}\nIf it is for another runtime, pass must_load=False")
    return model


def _results(detections: Detections) -> list[Result]:
    if isinstance(detections, Result):
        return [detections]
    if isinstance(detections, Mapping):
        if detections.keys() >= _PADDED:
            return [Result.of(detections, index) for index in range(len(detections["count"]))]
    elif isinstance(detections, Sequence) and all(isinstance(each, Result) for each in detections):
        return list(detections)
    raise OnnxpostError(
        "these are no detections: give what a Detector returns, a list of those, or a dict of the "
        "outputs boxes, scores, labels and count"
    )
