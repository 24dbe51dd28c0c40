"""Keeping to one of train, val and test: by folders and lists, or as a data.yaml says."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path, PureWindowsPath

from onnxpost.check.evaluation.labels.dataset import fold
from onnxpost.check.evaluation.labels.yolo import holds_labels
from onnxpost.errors import OnnxpostError
from onnxpost.spec.names import read_yaml
from onnxpost.utils.files import natural_order, read_text
from onnxpost.utils.images import find_images
from onnxpost.utils.text import some

_NOT_SPLITS = {"path", "names", "nc", "kpt_shape", "flip_idx", "channels", "download", "roboflow"}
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
    notes = [] if split else [f"Only the split {wanted!r} is used. --split chooses another."]
    own_images = kept_images or _without_namesakes(images, labels, kept_labels)
    own_labels = kept_labels or _without_namesakes(labels, images, kept_images)
    return own_images, own_labels, notes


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


def split_images(file: Path, split: str) -> list[Path]:
    """Those of a split in the YAML file of Ultralytics or Roboflow: folders, or lists of images."""
    settings = {key.lower(): value for key, value in read_yaml(file).items() if value}
    splits = [key for key in settings if key not in _NOT_SPLITS]
    alike = [key for key in splits if split_name(key) == split_name(split)]
    if not alike:
        fix = f"choose one of {some(splits, 5)} with --split" if splits else "give --images"
        raise OnnxpostError(f"{file} has no images for the split {split!r}: {fix}")
    key = split.lower() if split.lower() in alike else alike[0]
    entries = settings[key] if isinstance(settings[key], list) else [settings[key]]
    root, here = settings.get("path", ""), file.parent
    if not all(isinstance(entry, str) and entry for entry in (root or ".", *entries)):
        raise OnnxpostError(f"{file}: write `path` as a folder, and `{key}` as one or more paths")
    root = root.replace("\\", "/")
    # Ultralytics starts `path` at the current folder or its own, and other tools at the file.
    starts = [Path(), *_ultralytics_datasets(), here, here / "datasets"]
    roots = [start / root for start in starts] if root else [here]
    images = []
    for entry in (each.replace("\\", "/") for each in entries):
        # Roboflow writes ../valid/images for a folder beside the file. A data set that was moved
        # or downloaded often keeps the `path` of another machine.
        names = entry, entry.removeprefix("../")
        tries = (_locate(name, folders) for folders in (roots, [here]) for name in names)
        if (place := next(filter(None, tries), None)) is None:
            raise OnnxpostError(
                f"{file} names {here / root / entry}, which is not there: correct `{key}` or `path`"
            )
        if place.is_dir():
            images += find_images(_beside_its_labels(place))
            continue
        for line in filter(None, map(str.strip, read_text(place).replace("\\", "/").splitlines())):
            others = [Path(), place.parent, *roots, here]
            found = _locate(line, [place.parent] if line.startswith("./") else [])
            images.append(found or _locate(line, others) or place.parent / line)
    return sorted(set(images), key=natural_order)


def label_files(images: Iterable[Path]) -> dict[Path, Path]:
    """The label file of each image that has one, in any letter case.

    It has the image's path with `labels` for the last folder `images`, or else lies beside it.
    """

    @cache
    def listing(folder: Path) -> dict[str, Path]:
        return {fold(path.name): path for path in sorted(folder.glob("*"))}

    def find(path: Path) -> Path | None:
        if path.exists():
            return path
        folder = find(path.parent)
        return folder and listing(folder).get(fold(path.name))

    found = {}
    for image in images:
        beside = image.absolute().with_suffix(".txt")
        apart = _labels_path(beside)
        if file := (apart and find(apart)) or find(beside):
            found[image] = file
    # Beside a.jpg, the labels in a.txt are not those of A.jpg.
    taken = {file for image, file in found.items() if file.stem == image.stem}
    return {i: file for i, file in found.items() if file.stem == i.stem or file not in taken}


def _labels_path(path: Path) -> Path | None:
    """`path` with `labels` for its last folder `images`."""
    folders = [each for each in (path, *path.parents) if fold(each.name) == "images"]
    folder = min(folders, key=lambda each: each.name != "images", default=None)
    return folder and folder.with_name("labels") / path.relative_to(folder)


def _beside_its_labels(split: Path) -> Path:
    """Ultralytics follows a linked split, and looks for the labels at the link's target."""
    sides = [(_labels_path(each), each) for each in (split.absolute(), split.resolve())]
    labelled = {labels: each for labels, each in sides if labels and labels.is_dir()}
    return labelled[found] if (found := _only(list(labelled), f"the labels of {split}")) else split


def _locate(name: str, folders: list[Path]) -> Path | None:
    """`name` in the one of the folders that has it."""
    paths = filter(os.path.exists, (folder / name for folder in folders))
    return _only([path.resolve() if ".." in path.parts else path for path in paths], name)


def _only(paths: list[Path], what: str) -> Path | None:
    if other := next((path for path in paths[1:] if not path.samefile(paths[0])), None):
        raise OnnxpostError(
            f"both {paths[0].absolute()} and {other.absolute()} could be {what}: write an absolute "
            "`path` in the data set's file, or give the folders with --images and --labels"
        )
    return paths[0] if paths else None


def _ultralytics_datasets() -> list[Path]:
    """The `datasets_dir` of Ultralytics' settings, if this user has any."""
    usual = {"win32": "~/AppData/Roaming", "darwin": "~/Library/Application Support"}
    linux = os.environ.get("XDG_CONFIG_HOME", "~/.config")
    folder = os.environ.get("YOLO_CONFIG_DIR") or usual.get(sys.platform, linux)
    try:
        settings = read_text(Path(folder, "Ultralytics", "settings.json").expanduser())
        return [Path(json.loads(settings)["datasets_dir"])]
    except (ValueError, KeyError, TypeError, RuntimeError):
        return []
