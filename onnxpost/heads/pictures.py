"""Test pictures. Each subject appears several times: moved, scaled and mirrored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from onnxpost.errors import OnnxpostError
from onnxpost.heads.drawings import drawing
from onnxpost.model.interface import ImageInput
from onnxpost.reference.arrays import Array
from onnxpost.utils.images import ImageSource, Pixels, named_images, readable_images

ImageSize = tuple[int, int]  # height and width

# The objects of each picture fill a square grid, row by row. The first pictures tell the most.
_GRIDS = (
    "face figure sign car",
    "ball face hand plate figure page face sign car",
    "hand plate face ball",
    "face",
    "figure page car hand",
    "face plate ball figure sign car face hand " * 2,
    "figure",
    "face figure plate ball car " * 5,
    "car",
    "figure car face sign hand face plate ball figure",
    "face figure plate ball sign car face " * 7,
    "page",
    "face ball plate figure face " * 20,
    "plate",
)
DRAWN_PICTURES = len(_GRIDS)
MOST_PHOTOS = 40
_GREY = (114, 114, 114)


class View(NamedTuple):
    """One appearance of a subject, which is a drawing or a photo."""

    subject: str
    region: Array  # the corners of the whole subject, in the picture's pixels
    mirrored: bool


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: Pixels  # RGB, at the size of the detector's input
    views: tuple[View, ...]
    objects: Array  # [n, 4]: the known boxes. A photo has none


@lru_cache(2 * DRAWN_PICTURES)
def drawn_picture(index: int, size: ImageSize) -> Picture:
    """One of the `DRAWN_PICTURES`, at a height and width.

    >>> [view.subject for view in drawn_picture(0, (96, 128)).views]
    ['face', 'figure', 'sign', 'car']
    """
    names, rng = _GRIDS[index].split(), np.random.default_rng(index)
    across = round(len(names) ** 0.5)
    cell = np.array(size[::-1]) / across
    # As much light and shade as photos have, so that no preparation gains by adding contrast.
    ground = (rng.integers(10, 215, (5, 5, 1)) + rng.integers(0, 40, (5, 5, 3))).astype(np.uint8)
    canvas = Image.fromarray(ground).resize(size[::-1], Image.Resampling.BILINEAR)
    views, objects = [], []
    for at, name in enumerate(names):
        side = max(round(cell.min() * rng.uniform(0.72, 0.98)), 1)
        corner = (cell * divmod(at, across)[::-1] + (cell - side) * rng.random(2)).astype(int)
        tile, boxes = drawing(name)
        view = View(name, np.r_[corner, corner + side], bool((index + at // 4) % 2))
        tile = (ImageOps.mirror(tile) if view.mirrored else tile).resize((side, side))
        canvas.paste(tile, tuple(corner.tolist()), tile)
        placed = np.array(boxes)
        if view.mirrored:
            placed[:, [0, 2]] = 1 - placed[:, [2, 0]]
        views.append(view)
        objects.append(placed * side + np.tile(corner, 2))
    grain = rng.integers(-4, 5, (*size, 1), np.int16)  # no camera gives flat colours
    pixels = (np.asarray(canvas) + grain).clip(0, 255).astype(np.uint8)
    return Picture(pixels, tuple(views), np.concatenate(objects))


def read_photos(
    images: ImageSource | Iterable[ImageSource], image: ImageInput | None
) -> list[Pixels]:
    """At most `MOST_PHOTOS`, taken evenly from all, and no larger than the detector needs."""
    if image is None:
        raise OnnxpostError(
            "this model takes no image, so it cannot be tested on any: drop --images"
        )
    sources, photos = [each.source for each in named_images(images)], []
    places = np.unique(np.linspace(0, len(sources) - 1, MOST_PHOTOS).round()) if sources else ()
    for _, pixels in readable_images([sources[int(at)] for at in places]):
        photo = Image.fromarray(pixels)
        photo.thumbnail((2 * max(image.size),) * 2)
        photos.append(np.asarray(photo))
    return photos


def photo_pictures(photos: Sequence[Pixels], size: ImageSize) -> list[Picture]:
    """Each photo twice: as large as fits, then mirrored, smaller and elsewhere.

    >>> first, second = photo_pictures([np.zeros((50, 100, 3), np.uint8)], (100, 100))
    >>> first.views[0].region.tolist(), second.views[0].mirrored
    ([0, 25, 100, 75], True)
    """
    return [
        _photo_picture(photo, index, size, scales)
        for index, photo in enumerate(photos)
        for scales in ((1, 1), (0.6, 0.85))
    ]


def cropped_pictures(photos: Sequence[Pixels], size: ImageSize) -> list[Picture]:
    """Each photo so large that the picture's edges cut through it."""
    return [_photo_picture(photo, index, size, (1.6, 2.4)) for index, photo in enumerate(photos)]


def _photo_picture(
    photo: Pixels, index: int, size: ImageSize, scales: tuple[float, float]
) -> Picture:
    rng, room, shape = np.random.default_rng(index), np.array(size[::-1]), photo.shape[1::-1]
    fitted = (
        (np.array(shape) * (room / shape).min() * rng.uniform(*scales)).round().clip(1).astype(int)
    )
    mirrored = scales[0] < 1
    corner = ((room - fitted) * (0.5 if scales == (1, 1) else rng.uniform(0.1, 0.9, 2))).astype(int)
    image = Image.fromarray(photo).resize(tuple(fitted), Image.Resampling.BILINEAR)
    canvas = Image.new("RGB", size[::-1], _GREY)
    canvas.paste(ImageOps.mirror(image) if mirrored else image, tuple(corner.tolist()))
    view = View(f"photo {index}", np.r_[corner, corner + fitted], mirrored)
    return Picture(np.asarray(canvas), (view,), np.zeros((0, 4)))
