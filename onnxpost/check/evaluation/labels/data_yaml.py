"""The data set file of Ultralytics and Roboflow, which says where each split's images are."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from onnxpost.check.evaluation.labels.folders import fold
from onnxpost.check.evaluation.labels.splits import split_name
from onnxpost.errors import OnnxpostError
from onnxpost.spec.names import read_yaml
from onnxpost.utils.files import read_text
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
    # A data set that was moved or downloaded often keeps the `path` of another machine.
    roots = [here / root, Path(root or here), here / "datasets" / root, here]
    images = []
    for entry in entries:
        # Roboflow writes ../valid/images for a folder beside the file.
        place = _locate(entry, roots, entry.removeprefix("../"))
        if os.path.isdir(place):  # noqa: PTH112, since Path.is_dir raises on some names
            images += find_images(place)
        elif os.path.isfile(place):  # noqa: PTH113
            lines = filter(None, map(str.strip, read_text(place).splitlines()))
            images += [_locate(line, [place.parent, *roots, Path()]) for line in lines]
        else:
            raise OnnxpostError(
                f"{file} names {place}, which is not there: correct `{key}` or `path`"
            )
    return sorted(set(images))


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
        folders = [each for each in beside.parents if fold(each.name) == "images"]
        folder = min(folders, key=lambda each: each.name != "images", default=None)
        apart = folder and find(folder.with_name("labels") / beside.relative_to(folder))
        if file := apart or find(beside):
            found[image] = file
    # Beside a.jpg, the labels in a.txt are not those of A.jpg.
    taken = {file for image, file in found.items() if file.stem == image.stem}
    return {i: file for i, file in found.items() if file.stem == i.stem or file not in taken}


def _locate(name: str, folders: list[Path], *other_names: str) -> Path:
    """`name` in the first of the folders that has it, or else in the first."""
    paths = [
        folder / each.replace("\\", "/") for folder in folders for each in (name, *other_names)
    ]
    return Path(os.path.normpath(next(filter(os.path.exists, paths), paths[0])))
