"""Keeping to one of train, val and test, when given the root folder of a whole data set."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath

from onnxpost.check.evaluation.labels.yolo import holds_labels
from onnxpost.errors import OnnxpostError
from onnxpost.utils.files import read_text

_USUAL = {"train", "val", "test"}
_SPELLINGS = re.compile(r"(?:.*[_-]|e(?=val))?(train|val|test)(?:id|idation|ing|-dev)?[_-]?\d*")
_IMAGE_LIST = re.compile(r"(autosplit_)?[a-z]+\d*\.txt", re.IGNORECASE)


def split_name(word: str) -> str:
    """The same for val, Valid, eval and instances_val2017."""
    return match[1] if (match := _SPELLINGS.fullmatch(word.lower())) else word.lower()


def take_split(
    root: Path, images: list[Path], source: Path, labels: list[Path], split: str | None
) -> tuple[list[Path], list[Path], list[str]]:
    """The images below `root` and the label files below `source` that are in a split, and a note.

    A file's split is named by one of its folders, by its own name if it is a JSON file, or by a
    list such as val.txt. Without `split`, files that are not divided at all are all kept.
    """
    of_image = {path: _names(path.parent.relative_to(root).parts) for path in images}
    of_label = {file: _names(file.parent.relative_to(source).parts) for file in labels}
    of_label |= {f: of_label[f] | _names([f.stem]) for f in labels if f.suffix.lower() == ".json"}
    if not _usual_splits(of_image):
        for name, stems in _image_lists(labels, _USUAL | _names([split or "val"])).items():
            of_image |= {path: of_image[path] | {name} for path in images if path.stem in stems}
    sides = (root, _usual_splits(of_image)), (source, _usual_splits(of_label))
    if split is None and all(len(inside) < 2 for _, inside in sides):
        return images, labels, []
    present = sides[0][1] | sides[1][1]
    # With images/ and labels/test, the second says which split is meant.
    named = (_names(folder.absolute().parts[-2:]) for folder, inside in sides if not inside)
    wanted = split or min(present & set[str]().union(*named), default="val")
    kept_images, kept_labels = _members(of_image, wanted), _members(of_label, wanted)
    if not (kept_images or kept_labels):
        fix = f"choose one of {', '.join(sorted(present))} with" if present else "leave out"
        raise OnnxpostError(f"{source} has no split {wanted!r}: {fix} --split")
    note = f"Only the split {wanted!r} is used. --split chooses another."
    return (
        kept_images or _without_namesakes(images, labels, kept_labels),
        kept_labels or _without_namesakes(labels, images, kept_images),
        [] if split else [note],
    )


def _names(words: Iterable[str]) -> set[str]:
    return {name for word in words for name in (word.lower(), split_name(word))}


def _members(names: Mapping[Path, set[str]], split: str) -> list[Path]:
    """The exact name goes first, so that val2017 does not take in val2014."""
    exact = [path for path in names if split.lower() in names[path]]
    return exact or [path for path in names if split_name(split) in names[path]]


def _usual_splits(names: Mapping[Path, set[str]]) -> set[str]:
    return _USUAL & set[str]().union(*names.values())


def _image_lists(files: list[Path], splits: set[str]) -> dict[str, set[str]]:
    """The stems of the images that each split lists. Of Pascal VOC's lists, the longest counts."""
    lists = [f for f in files if _IMAGE_LIST.fullmatch(f.name) and split_name(f.stem) in splits]
    return {
        split_name(file.stem): {PureWindowsPath(line.strip()).stem for line in text.splitlines()}
        for file in sorted(lists, key=lambda file: file.stat().st_size)
        if not holds_labels(file) and (text := read_text(file).strip())
    }


def _without_namesakes(files: list[Path], others: list[Path], kept: list[Path]) -> list[Path]:
    """Undivided `files`, without those that belong to one of the `others` that is not `kept`."""
    elsewhere = {path.stem for path in others} - {path.stem for path in kept}
    return [file for file in files if file.stem not in elsewhere]
