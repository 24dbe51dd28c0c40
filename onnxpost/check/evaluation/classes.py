"""Which class of the labels each of a model's classes is."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class ModelClasses:
    count: int  # a background included
    background: int | None
    names: Mapping[int, str]  # empty where the model has none
    reported: Sequence[int] | None = None  # None for all
    count_is_exact: bool = True  # false for a model that gives labels, not a score for each class

    @property
    def foreground(self) -> range:
        return range(1 if self.background == 0 else 0, self.background or self.count)


@dataclass(frozen=True)
class ClassMap:
    categories: list[int]  # those that are measured; a position in this list is a class index
    names: list[str]  # by class index
    indices: NDArray[np.int64]  # the class index of each of the model's labels, or -1
    assumed: bool  # from the order or the number of classes, because names are missing
    notes: list[str]


def map_classes(model: ModelClasses, dataset: Dataset, names: Names | None = None) -> ClassMap:
    """By name where both sides have names. `names` takes the place of the model's own."""
    used = Counter(each.category for each in dataset.objects())
    called, assumption = _names_to_match(model, dataset, used, names)
    notes = [f"{assumption}; --names overrides that."] if assumption else []
    category_of = _categories_by_key(dataset, used)
    numbered = not _are_names(dataset.classes)
    if numbered and dataset.format == "YOLO":  # a class without objects is a class all the same
        category_of |= {name: int(name) for name in called.values() if name.isdecimal()}
    known = {
        label: category_of[name_key(called[label])]
        for label in model.foreground
        if label in called and name_key(called[label]) in category_of
    }
    pairs = {k: v for k, v in known.items() if model.reported is None or k in model.reported}
    if not any(used[category] for category in pairs.values()):
        reported = (called.get(label, label) for label in model.reported or model.foreground)
        raise OnnxpostError(
            f"the model's classes ({some(reported)}) are none of those labelled in "
            f"{dataset.source} ({some(dataset.classes[category] for category in used)}). "
            f"{NAME_THEM}"
        )
    if unknown := sorted(used.keys() - known.values()):
        notes.append(
            f"Not measured, because the model has no class of that name: "
            f"{some(dataset.classes[category] for category in unknown)} in {dataset.source}. If "
            "it has other words for them, pass --names."
        )
    categories = sorted(set(pairs.values()))
    index_of = {category: index for index, category in enumerate(categories)}
    indices = [index_of[pairs[label]] if label in pairs else -1 for label in range(model.count)]
    shown = dataset.classes
    if numbered and _are_names(model.names):
        shown = shown | {pairs[k]: name for k, name in model.names.items() if k in pairs}
    titles = [shown.get(category, str(category)) for category in categories]
    return ClassMap(categories, titles, np.array(indices), bool(assumption), notes)


def _names_to_match(
    model: ModelClasses, dataset: Dataset, used: Counter[int], names: Names | None
) -> tuple[dict[int, str], str | None]:
    """The model's classes in the labels' words, and what was assumed to get them."""
    if names is not None:
        return names_by_label(names, model.count, model.foreground, model.count_is_exact), None
    # Digits are the real names of a digit detector's classes.
    all_named = {dataset.classes[category] for category in used} <= set(model.names.values())
    if all_named or (_are_names(model.names) and _are_names(dataset.classes)):
        return dict(model.names), None
    return _assume_names(model, dataset)


def _are_names(names: Mapping[int, str]) -> bool:
    """Exporters fill in 0, class0 or LABEL_0 where they know no name."""
    return any(
        name_key(name) not in (f"{number}", f"class{number}", f"label{number}")
        for number, name in names.items()
    )


def _categories_by_key(dataset: Dataset, used: Counter[int]) -> dict[str, int]:
    """Of two with one name, the one with objects: some exports list a parent category too."""
    found: dict[str, int] = {}
    for category, name in dataset.classes.items():
        other = found.setdefault(name_key(name), category)
        if other != category and used[category]:
            if used[other]:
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
    keys = {name_key(name) for name in classes.values()}
    if _are_names(classes):
        for title, vocabulary in (("COCO", COCO_LAYOUTS.get(len(labels))), ("Pascal VOC", VOC_20)):
            if vocabulary and len(vocabulary) == len(labels) and _mostly(keys, vocabulary):
                note = f"The model has no names: its {len(labels)} classes are taken as {title}'s"
                return dict(zip(labels, vocabulary, strict=True)), note
    elif dataset.format == "YOLO":
        # YOLO numbers COCO's classes from 0 to 79, whichever way the model does.
        if len(labels) in COCO_LAYOUTS and max(classes) < len(COCO_80):
            columns = zip(labels, COCO_LAYOUTS[len(labels)], strict=True)
            labels = [label for label, name in columns if name != UNUSED]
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


def _mostly(keys: set[str], vocabulary: Sequence[str]) -> bool:
    return 2 * len(keys.intersection(map(name_key, vocabulary))) > len(keys)
