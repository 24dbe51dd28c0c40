"""What every reader gives, and how it gets there: by finding the image that each label is for."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, Literal

from PIL import ExifTags, Image

from onnxpost.errors import OnnxpostError
from onnxpost.utils.images import read_image
from onnxpost.utils.text import some

Format = Literal["COCO", "YOLO", "Pascal VOC"]

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations
_EXIF_IN_PNG = (b"eXIf", b"type exif", b"adobe.xmp")
_IN_PIXELS = {"COCO": "each bbox as left, top, width, height", "Pascal VOC": "xmin to ymax"}
# Labelling tools let a box stick out of its image. This far out, it is in another convention.
_LEAST_SHARE_INSIDE = 0.5
_MOST_SHARE_OUTSIDE = 0.2


@dataclass(frozen=True, slots=True)
class LabelledObject:
    category: int
    box: tuple[float, float, float, float]  # left, top, width and height, in pixels
    area: float | None = None  # of the outline, where the labels state it
    crowd: bool = False  # neither to be found, nor wrong to find
    outline: Any = None  # COCO's polygons or run lengths
    keypoints: Sequence[float] = ()  # x, y and visibility of each

    @property
    def seen_keypoints(self) -> bool:
        return any(self.keypoints[2::3])


@dataclass(frozen=True, slots=True)
class LabelledImage:
    id: int | str  # as saved results name it
    path: Path
    size: tuple[int, int]  # height and width, upright
    objects: list[LabelledObject]


@dataclass(frozen=True)
class Dataset:
    source: Path
    format: Format
    images: list[LabelledImage]
    classes: dict[int, str]  # by category; a class without a name is called by its number
    notes: list[str]
    has_parent: bool = False  # an unused category 0, which a model may or may not have a class for

    def objects(self) -> Iterable[LabelledObject]:
        return (each for image in self.images for each in image.objects)


class Collector:
    """Gives the labels in `source` their images among `paths`, and makes a data set of them."""

    def __init__(self, source: Path, root: Path, paths: list[Path], skip_missing: bool) -> None:
        self.source, self._root, self._skip_missing = source, root, skip_missing
        self._names = {path: path.absolute().relative_to(root.absolute()) for path in paths}
        self._images, self._owners = dict[Path, LabelledImage](), dict[Path, str]()
        self._missing: list[str] = []  # the labels that have no image
        self._by_ending = defaultdict[tuple[str, ...], list[Path]](list)
        for path, name in self._names.items():
            for ending in _endings(name):
                self._by_ending[ending].append(path)

    def find(self, name: str) -> list[Path]:
        """The images whose paths end most like `name`. A suffix only decides between equals."""
        wanted = PureWindowsPath(name)  # which takes either kind of slash
        endings = [*_endings(wanted), (fold(wanted.name),)]
        likeness = {
            path: (-len(path.parts), path.stem == wanted.stem, fold(path.name) == fold(wanted.name))
            for path in next(filter(None, map(self._by_ending.get, endings)), [])
        }
        best = max(likeness.values(), default=None)
        return [path for path, each in likeness.items() if each == best]

    def claim(
        self,
        label: str,
        paths: list[Path],
        stated: Sequence[float] = (0, 0),
        own_id: int | str | None = None,
    ) -> LabelledImage | None:
        """The one of the `paths` that `label` is for, to add its objects to. None if it has none.

        `stated` is the height and width that the label gives, with 0 for unknown.
        """
        if len(paths) > 1:
            raise OnnxpostError(f"{label} fits several images, {some(paths)}: rename or remove one")
        if paths and paths[0] in self._owners:
            raise OnnxpostError(
                f"{self._owners[paths[0]]} and {label} are both for {paths[0]}: keep one, or give "
                "the folder that holds the images of both"
            )
        self._owners |= dict.fromkeys(paths, label)
        if not (paths and (size := self._upright_size(path := paths[0]))):
            self._missing.append(label)
            return None
        if any(side not in (0, actual) for side, actual in zip(stated, size, strict=True)):
            fix = "Use the images that were labelled, or scale the labels"
            if tuple(stated) == size[::-1]:
                fix = "If the labels ignore the image's EXIF rotation, remove that tag from it"
            raise OnnxpostError(
                f"{self.source}: {label} is for an image of {stated[1]:g}×{stated[0]:g}, but "
                f"{path} is {size[1]}×{size[0]}. {fix}"
            )
        if own_id is None:  # COCO names its files by their ids
            name = self._names[path].with_suffix("").as_posix()
            own_id = int(name) if name.isdecimal() else name
        return self._images.setdefault(path, LabelledImage(own_id, path, size, []))

    def _upright_size(self, path: Path) -> tuple[int, int] | None:
        """Height and width after EXIF rotation."""
        with suppress(Exception), Image.open(path) as image:
            # The header is enough for most photos, but does not show that a file is cut short.
            if image.format in ("JPEG", "MPO", "PNG") and not self._skip_missing:
                # Pillow decodes a whole PNG to look for its EXIF, which few have.
                has_exif = image.format != "PNG" or any(map(path.read_bytes().count, _EXIF_IN_PNG))
                turn = has_exif and image.getexif().get(ExifTags.Base.Orientation)
                return image.size if turn in _QUARTER_TURNS else (image.height, image.width)
        try:
            return read_image(path).shape[:2]  # which has the message for each kind of damage
        except OnnxpostError as error:
            if self._skip_missing:
                return None
            raise OnnxpostError(f"{error}. With --skip-missing, it is left out") from None

    def dataset(self, kind: Format, classes: dict[int, str], notes: list[str]) -> Dataset:
        """Once each label has its image. In a format with a file an image, one without is empty."""
        others = [path for path in self._names if path not in self._owners]
        fate = f"Left out, because {self.source.name} does not list them"
        if kind != "COCO" and self._images:
            fate = "These have no label file, so they count as having no objects"
            others = [path for path in others if self.claim(path.name, [path])]
        if others:
            notes = [f"{fate}: {some(path.name for path in others)}.", *notes]
        if missing := some(self._missing):
            problem = f"{self._root} has no image for these labels of {self.source}: {missing}"
            if not self._images:
                raise OnnxpostError(f"{problem}. Check that the images and labels belong together")
            if not self._skip_missing:
                raise OnnxpostError(f"{problem}. Add them, or leave them out with --skip-missing")
            notes = [f"Left out, because {problem}.", *notes]
        images = [self._images[path] for path in self._names if path in self._images]
        if kind in _IN_PIXELS:
            _check_pixels(self.source, images, _IN_PIXELS[kind])
        return Dataset(self.source, kind, images, classes, notes)


def fold(name: str) -> str:
    """Windows ignores case, and macOS takes accents apart."""
    return unicodedata.normalize("NFC", name).casefold()


def _endings(path: PurePath) -> list[tuple[str, ...]]:
    """Its last parts without the suffix, from all of them to one."""
    parts = tuple(map(fold, (*path.parent.parts, path.stem)))
    return [parts[start:] for start in range(len(parts))]


def _check_pixels(source: Path, images: Sequence[LabelledImage], convention: str) -> None:
    """Refuse boxes that, taken together, cannot be pixels in the format's `convention`."""
    boxes = [(image, each.box) for image in images for each in image.objects]
    if boxes and all(max(box) <= 1 for _, box in boxes):
        raise OnnxpostError(
            f"every box in {source} lies between 0 and 1: multiply by the image's size, to give "
            f"{convention} in pixels"
        )
    outside = []
    for image, (left, top, width, height) in boxes:
        across = max(min(left + width, image.size[1]) - max(left, 0), 0)
        down = max(min(top + height, image.size[0]) - max(top, 0), 0)
        if across * down < _LEAST_SHARE_INSIDE * width * height:
            outside.append(image.path.name)
    if len(outside) > _MOST_SHARE_OUTSIDE * len(boxes):
        raise OnnxpostError(
            f"{len(outside)} of the {len(boxes)} boxes in {source} lie mostly outside their image, "
            f"first in {outside[0]}: give {convention} in pixels"
        )
