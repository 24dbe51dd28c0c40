"""Which class of the labels each of a model's classes is."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation.labels.dataset import Dataset
from onnxpost.errors import OnnxpostError
from onnxpost.rewrite.splicing.classes import names_by_label
from onnxpost.spec.names import Names, name_key
from onnxpost.spec.vocabularies import COCO_80, COCO_LAYOUTS, UNUSED, VOC_20
from onnxpost.utils.text import some

NAME_THEM = (
    "Name the model's classes in its own order, in the labels' words: --names A,B,... or FILE"
)


class ModelClasses(NamedTuple):
    width: int  # their number, a background included
    foreground: range
    reported: Sequence[int]
    names: Mapping[int, str]  # empty where the model has none
    is_exact: bool = True  # false for a model that gives labels, not a score for each class


class ClassMap(NamedTuple):
    categories: list[int]  # those that are measured; a position in this list is a class index
    names: list[str]  # by class index
    indices: NDArray[np.int64]  # the class index of each of the model's labels, or -1
    assumed: bool  # from the order or the number of classes, because names are missing
    notes: list[str]


def map_classes(model: ModelClasses, dataset: Dataset, names: Names | None = None) -> ClassMap:
    """By name where both sides have names. `names` takes the place of the model's own."""
    used = {each.category: dataset.classes[each.category] for each in dataset.objects()}
    called, assumption, numbered = model.names, "", not _are_names(dataset.classes)
    if names is not None:
        called = names_by_label(names, model.width, model.foreground, model.is_exact)
    # Digits are the real names of a digit detector's classes.
    elif (numbered or not _are_names(called)) and not {*used.values()} <= {*called.values()}:
        called, assumption = _assume_names(model, dataset)
    category_of = _categories_by_key(dataset, used)
    if numbered and dataset.format == "YOLO":  # a class without objects is a class all the same
        category_of |= {name: int(name) for name in called.values() if name.isdecimal()}
    keys = {label: name_key(called[label]) for label in model.foreground if label in called}
    known = {label: category_of[key] for label, key in keys.items() if key in category_of}
    pairs = {label: known[label] for label in model.reported if label in known}
    if not used.keys() & pairs.values():
        raise OnnxpostError(
            f"the model's classes ({some(called.get(k, k) for k in model.reported)}) are none of "
            f"those labelled in {dataset.source} ({some(used.values())}). {NAME_THEM}"
        )
    notes = [f"{assumption}; --names overrides that."] if assumption else []
    if unknown := some(used[category] for category in sorted(used.keys() - known.values())):
        notes.append(
            f"Not measured, because the model has no class of that name: {unknown} in "
            f"{dataset.source}. If it has other words for them, pass --names."
        )
    index_of = {category: index for index, category in enumerate(sorted(set(pairs.values())))}
    indices = [index_of[pairs[label]] if label in pairs else -1 for label in range(model.width)]
    shown = dataset.classes
    if numbered and _are_names(model.names):
        shown = shown | {pairs[k]: name for k, name in model.names.items() if k in pairs}
    titles = [shown.get(category, str(category)) for category in index_of]
    return ClassMap([*index_of], titles, np.array(indices), bool(assumption), notes)


def _are_names(names: Mapping[int, str]) -> bool:
    """Exporters fill in 0, class0 or LABEL_0 where they know no name."""
    return any(
        name_key(name) not in (f"{number}", f"class{number}", f"label{number}")
        for number, name in names.items()
    )


def _categories_by_key(dataset: Dataset, used: Mapping[int, str]) -> dict[str, int]:
    """Of two with one name, the one with objects: some exports list a parent category too."""
    found: dict[str, int] = {}
    for category, name in dataset.classes.items():
        other = found.setdefault(name_key(name), category)
        if other != category and category in used:
            if other in used:
                raise OnnxpostError(
                    f"{dataset.source} has objects of both {dataset.classes[other]!r} and "
                    f"{name!r}, which read as one class: merge them, or rename one"
                )
            found[name_key(name)] = category
    return found


def _assume_names(model: ModelClasses, dataset: Dataset) -> tuple[dict[int, str], str]:
    """The model's classes in the labels' words, where only one reading is usual, and which."""
    labels, classes = list(model.foreground), dataset.classes
    if dataset.has_parent and len(classes) > len(labels):
        classes = {category: name for category, name in classes.items() if category}
    keys, coco = set(map(name_key, classes.values())), COCO_LAYOUTS.get(len(labels), ())
    if _are_names(classes):
        for title, vocabulary in (("COCO", coco), ("Pascal VOC", VOC_20)):
            shared = keys.intersection(map(name_key, vocabulary))
            if len(vocabulary) == len(labels) and 2 * len(shared) > len(keys):
                note = f"The model has no names: its {len(labels)} classes are taken as {title}'s"
                return dict(zip(labels, vocabulary, strict=True)), note
    elif dataset.format == "YOLO":
        # YOLO numbers COCO's classes from 0 to 79, whichever way the model does.
        if coco and max(classes) < len(COCO_80):
            labels = [label for label, name in zip(labels, coco, strict=True) if name != UNUSED]
        if max(classes) < len(labels):
            called = {label: str(number) for number, label in enumerate(labels)}
            return called, f"{dataset.source} has no names: its numbers follow the model's classes"
    in_order = dataset.format != "Pascal VOC" or len(classes) == 1
    if len(classes) == len(labels) and in_order:
        called = dict(zip(labels, classes.values(), strict=True))
        return called, f"Without names, the model's classes are taken as {some(called.values())}"
    lacking = "the model has" if _are_names(classes) else "the labels have"
    raise OnnxpostError(
        f"cannot tell how the model's classes ({len(labels)}) match those of {dataset.source} "
        f"({some(classes.values())}), because {lacking} no class names. {NAME_THEM}"
    )
