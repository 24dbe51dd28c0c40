"""What every reader gives, and the checks that hold for every format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from onnxpost.errors import OnnxpostError

# Labelling tools let a box stick out of its image. This far out, it is in another convention.
_LEAST_SHARE_INSIDE = 0.5
_MOST_SHARE_ASTRAY = 0.2


@dataclass(frozen=True, slots=True)
class LabelledObject:
    category: int
    box: tuple[float, float, float, float]  # left, top, width and height, in pixels
    area: float | None = None  # of the outline, where the labels state it
    crowd: bool = False  # neither to be found, nor wrong to find
    outline: Any = None  # COCO's polygons or run lengths
    keypoints: Sequence[float] | None = None  # x, y and visibility of each


@dataclass(frozen=True, slots=True)
class LabelledImage:
    id: int | str  # as saved results name it
    path: Path
    size: tuple[int, int]  # height and width, upright
    objects: Sequence[LabelledObject]


@dataclass(frozen=True)
class Dataset:
    source: Path
    format: Literal["COCO", "YOLO", "Pascal VOC"]
    images: list[LabelledImage]
    classes: dict[int, str]  # by category; a class without a name is called by its number
    notes: list[str]
    has_parent: bool = False  # an unused category 0, which a model may or may not have a class for

    def objects(self) -> Iterable[LabelledObject]:
        return (each for image in self.images for each in image.objects)


def check_size(where: object, stated: tuple[float, float], image: LabelledImage) -> None:
    """Refuse labels that were drawn on a picture of another size. A stated 0 means unknown."""
    if all(side in (0, actual) for side, actual in zip(stated, image.size, strict=True)):
        return
    fix = "Use the images that were labelled, or scale the labels"
    if stated == image.size[::-1]:
        fix = "If the labels ignore the image's EXIF rotation, remove that tag from the image"
    raise OnnxpostError(
        f"{where} is for an image of {stated[1]:g}×{stated[0]:g}, but {image.path} is "
        f"{image.size[1]}×{image.size[0]}. {fix}"
    )


def check_pixels(source: Path, images: Sequence[LabelledImage], convention: str) -> None:
    """Refuse boxes that, taken together, cannot be pixels in the format's `convention`."""
    boxes = [(image, each.box) for image in images for each in image.objects]
    if boxes and all(max(box) <= 1 for _, box in boxes):
        raise OnnxpostError(
            f"every box in {source} lies between 0 and 1: multiply by the image's size, to give "
            f"{convention} in pixels"
        )
    astray = [image for image, box in boxes if _is_astray(box, image.size)]
    if len(astray) > _MOST_SHARE_ASTRAY * len(boxes):
        raise OnnxpostError(
            f"{len(astray)} of the {len(boxes)} boxes in {source} lie mostly outside their image, "
            f"first in {astray[0].path.name}: give {convention} in pixels"
        )


def _is_astray(box: Sequence[float], size: tuple[int, int]) -> bool:
    left, top, width, height = box
    across = max(min(left + width, size[1]) - max(left, 0), 0)
    down = max(min(top + height, size[0]) - max(top, 0), 0)
    return across * down < _LEAST_SHARE_INSIDE * width * height
