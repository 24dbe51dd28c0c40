"""The options that speak of classes: from the user's names to the model's own numbers."""

from collections.abc import Mapping
from typing import Any

from onnxpost.errors import OnnxpostError
from onnxpost.spec.head import ROOM_FOR_LABELS
from onnxpost.spec.names import Names, labels_of, load_names
from onnxpost.spec.options import Options
from onnxpost.spec.vocabularies import UNUSED
from onnxpost.utils.text import counted


def without_class_options(choices: Mapping[str, Any]) -> dict[str, Any]:
    """The choices that can be checked before the model's class names are known."""
    return {name: each for name, each in choices.items() if name not in ("classes", "class_score")}


def names_by_label(
    source: Names, count: int, foreground: range, exact: bool = True
) -> dict[int, str]:
    """The user's names for a model of `count` classes. They may leave out its background.

    Unless `exact`, the model gives labels and not a score for each class, and may not show their
    number.
    """
    names = load_names(source)
    given = max(names) + 1
    exact = exact or count != ROOM_FOR_LABELS
    if exact and given == len(foreground):
        names = {foreground[number]: name for number, name in names.items()}
    elif given > count or (exact and given < count):
        has = f"the model has {counted(len(foreground), 'class')}"
        if not exact:
            has = f"at most {count:,} are taken where a model does not show its number of classes"
        listed = f"the numbers {min(names)} to {given - 1}"
        listed = counted(given, "name") if 0 in names else listed
        raise OnnxpostError(
            f"--names has {listed}, but {has}: give a name for each class, in the "
            f"model's order from 0, and {UNUSED} for a class that has none"
        )
    return {label: name for label, name in names.items() if name != UNUSED}


def with_class_numbers(choices: Mapping[str, Any], names: Mapping[int, str]) -> dict[str, Any]:
    """The choices, with each class name in `classes` and `class_score` replaced by its number."""
    result, classes, scores = dict(choices), choices.get("classes"), choices.get("class_score")
    if isinstance(classes, str | int):
        classes = str(classes).split(",")
    if isinstance(classes, list | tuple):
        result["classes"] = [label for name in classes for label in labels_of(name, names)]
    if isinstance(scores, Mapping):
        named = [(labels_of(name, names), score) for name, score in scores.items()]
        result["class_score"] = [(label, score) for labels, score in named for label in labels]
    return result


def check_classes(options: Options, foreground: range) -> None:
    for label in (*(options.classes or ()), *dict(options.class_score)):
        if label not in foreground:
            missing = f"there is no class {label} to report"
            problem = f"class {label} is the background" if label < foreground.start else missing
            fix = f"choose classes from {foreground[0]} to {foreground[-1]}"
            raise OnnxpostError(f"{problem}: {fix}")
