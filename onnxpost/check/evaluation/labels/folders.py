"""Finding the image that a label is for."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path, PurePath, PureWindowsPath

from PIL import ExifTags, Image

from onnxpost.check.evaluation.labels.dataset import LabelledImage, LabelledObject
from onnxpost.errors import OnnxpostError
from onnxpost.utils.images import read_image
from onnxpost.utils.text import some

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations


def _upright_size(path: Path) -> tuple[int, int]:
    """Height and width after EXIF rotation. Pillow decodes the pixels only of a PNG for that."""
    try:
        with Image.open(path) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            return image.size if turned else (image.height, image.width)
    except Exception:  # the reader has the message for each kind of damage
        return read_image(path).shape[:2]


class ImageFolder:
    """Finds the one image that each label is for, and remembers the labels that have none."""

    def __init__(self, root: Path, paths: list[Path], skip_missing: bool) -> None:
        self.root, self.paths = root, [path for path in paths if path.exists() or path.is_symlink()]
        if not self.paths:
            raise OnnxpostError(f"{root} holds no images: give the folder that does with --images")
        self._skip_missing, self.size_of = skip_missing, cache(_upright_size)
        if skip_missing:
            self.paths = list(filter(self._opens, self.paths))
        self._absent = sorted(map(str, set(paths) - set(self.paths)))
        self.forget_claims()
        self._by_ending = defaultdict[tuple[str, ...], list[Path]](list)
        for path in self.paths:
            parts = _parts(self._below_root(path))
            for start in range(len(parts)):
                self._by_ending[parts[start:]].append(path)

    def forget_claims(self) -> None:
        self._missing, self._owners = self._absent.copy(), dict[Path, str]()

    def _opens(self, path: Path) -> bool:
        try:
            return bool(self.size_of(path))
        except OnnxpostError:
            return False

    def find(self, name: str) -> list[Path]:
        """The images whose paths end most like `name`. A suffix only decides between equals."""
        wanted = PureWindowsPath(name.strip())  # which takes either kind of slash
        parts = _parts(wanted)
        endings = [parts[start:] for start in range(len(parts))] + [(fold(wanted.name),)]
        paths = next(filter(None, map(self._by_ending.get, endings)), [])
        likeness = [
            (-len(path.parts), path.stem == wanted.stem, fold(path.name) == fold(wanted.name))
            for path in paths
        ]
        best = max(likeness, default=None)
        return [path for path, each in zip(paths, likeness, strict=True) if each == best]

    def claim(self, name: str, label: str) -> Path | None:
        """The one image that `name` means. `label` says, for messages, who asks for it."""
        paths = self.find(name)
        if not paths:
            self._missing.append(label)
            return None
        if len(paths) > 1:
            raise OnnxpostError(f"{label} fits several images, {some(paths)}: rename or remove one")
        if paths[0] in self._owners:
            raise OnnxpostError(
                f"{self._owners[paths[0]]} and {label} are both for {paths[0]}: keep one, or give "
                "the folder that holds the images of both"
            )
        self._owners[paths[0]] = label
        return paths[0]

    def account_for_missing(self, source: Path, found: int) -> list[str]:
        """A note on the labels that found no image, if those may be left out."""
        if not self._missing:
            return []
        problem = f"{self.root} has no image for these labels of {source}: {some(self._missing)}"
        if not found:
            raise OnnxpostError(f"{problem}. Check that the images and the labels belong together")
        if not self._skip_missing:
            raise OnnxpostError(f"{problem}. Add them, or pass --skip-missing to leave them out")
        return [f"Left out, because {problem}."]

    def with_objects(
        self, source: Path, objects: Mapping[Path, Sequence[LabelledObject]]
    ) -> tuple[list[LabelledImage], list[str]]:
        """Every image, for formats with a file an image: one without a file has no objects."""
        notes = self.account_for_missing(source, len(objects))
        if empty := [path.name for path in self.paths if path not in objects]:
            notes.append(
                f"These have no label file, so they count as having no objects: {some(empty)}."
            )
        images = [
            LabelledImage(self._id(path), path, self.size_of(path), objects.get(path, ()))
            for path in self.paths
        ]
        return images, notes

    def _id(self, path: Path) -> int | str:
        """COCO names its files by their ids."""
        name = self._below_root(path).with_suffix("").as_posix()
        return int(name) if name.isdecimal() else name

    def _below_root(self, path: Path) -> Path:
        return path.absolute().relative_to(self.root.absolute())


def fold(name: str) -> str:
    """Windows ignores case, and macOS takes accents apart."""
    return unicodedata.normalize("NFC", name).casefold()


def _parts(path: PurePath) -> tuple[str, ...]:
    return tuple(map(fold, (*path.parent.parts, path.stem)))
