"""The data set file of Ultralytics and Roboflow, which says where each split's images are."""

import json
import os
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from onnxpost.check.evaluation.labels.dataset import fold
from onnxpost.check.evaluation.labels.splits import split_name
from onnxpost.errors import OnnxpostError
from onnxpost.spec.names import read_yaml
from onnxpost.utils.files import natural_order, read_text
from onnxpost.utils.images import find_images
from onnxpost.utils.text import some

_NOT_SPLITS = {"path", "names", "nc", "kpt_shape", "flip_idx", "channels", "download", "roboflow"}


def split_images(file: Path, split: str) -> list[Path]:
    """The images of a split, which is one or more folders or text files that list images."""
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
