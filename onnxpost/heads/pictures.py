"""Test pictures. Each subject appears several times: moved, scaled and mirrored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps

from onnxpost.heads.drawings import drawing
from onnxpost.heads.expected import KnownBoxes
from onnxpost.heads.facts import ImageSize
from onnxpost.heads.tuning import FLOOR, MANY_ROWS, MOST, MOST_PHOTOS, NEAR
from onnxpost.reference.arrays import Array
from onnxpost.utils.images import ImageSource, Pixels, named_images, read_image, readable_images

T = TypeVar("T")

# The objects of each picture fill a square grid, row by row. The first pictures tell the most.
_GRIDS = (
    "face figure sign car",
    "sign face figure plate figure car face sign car",
    "figure plate face face",
    "face plate car figure sign car face plate " * 2,
    "face",
    "figure",
    "face figure plate sign car " * 5,
)
DRAWN_PICTURES = len(_GRIDS)  # the last two are for the largest priors and the smallest


class View(NamedTuple):
    """One appearance of a subject, which is a drawing or a photo."""

    subject: str
    region: Array  # the corners of the whole subject, in the picture's pixels
    mirrored: bool


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: Pixels  # RGB
    views: tuple[View, ...]
    objects: Array  # [n, 4]: the known boxes, which a detector of other things need not find
    # Of a photo as the user has it, whose objects are to be found. Others have the input's size.
    known: KnownBoxes | None = None
    pixel: float = 1  # the side of a pixel of the detector's input, or of its own if that is larger


Pictures = tuple[Picture, ...]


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
        placed = np.array(boxes) / 100
        if view.mirrored:
            placed[:, [0, 2]] = 1 - placed[:, [2, 0]]
        views.append(view)
        objects.append(placed * side + np.tile(corner, 2))
    grain = rng.integers(-4, 5, (*size, 1), np.int16)  # no camera gives flat colours
    pixels = (np.asarray(canvas) + grain).clip(0, 255).astype(np.uint8)
    return Picture(pixels, tuple(views), np.concatenate(objects))


def _evenly(items: Sequence[T]) -> list[T]:
    places = np.linspace(0, len(items) - 1, min(len(items), MOST_PHOTOS))
    return [items[round(at)] for at in places]


def known_pictures(photos: Sequence[KnownBoxes], size: ImageSize) -> Pictures:
    """At most `MOST_PHOTOS`. The first have the most boxes and are not square, so tell the most."""
    pictures = []
    for index, photo in enumerate(_evenly([each for each in photos if len(each.boxes)])):
        pixels = read_image(photo.image)
        view = View(f"photo {index}", np.r_[0, 0, pixels.shape[1::-1]], False)
        known = photo.clipped(pixels)
        sought = known.boxes if known.scores is None else known.boxes[:MANY_ROWS]
        pixel = max(max(pixels.shape) / max(size), 1)
        pictures.append(Picture(pixels, (view,), sought, known, pixel))
    return tuple(sorted(pictures, key=lambda p: (len({*p.pixels.shape[:2]}) == 1, -len(p.objects))))


def zoomed_pictures(pictures: Pictures) -> Pictures:
    """Each photo about its largest known box, which is small in some and fills others."""
    zoomed: list[Picture] = []
    for picture, share in zip(cycle(pictures), np.geomspace(NEAR / 2, 1 - NEAR, MOST_PHOTOS)):
        boxes, size = picture.objects, np.array(picture.pixels.shape[1::-1])
        start, end = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(1).argmax()].reshape(2, 2)
        scale = share / max(((end - start) / size).max(), 1 / size.max())
        corner = (size - (start + end) * scale) / 2
        pixels = _placed(picture.pixels, size, corner, scale)
        # A box that the photo's own edge cuts says nothing of a size.
        whole = boxes[((boxes > 1) & (boxes < np.tile(size, 2) - 1)).all(1)]
        known = KnownBoxes(pixels, whole * scale + np.tile(corner, 2), None).clipped(pixels)
        view = picture.views[0]._replace(subject=f"zoomed {len(zoomed)}")
        zoomed.append(Picture(pixels, (view,), known.boxes, known))
    return tuple(zoomed)


def photo_pictures(images: ImageSource | Iterable[ImageSource], size: ImageSize) -> Pictures:
    """At most `MOST_PHOTOS`, each twice: as large as fits, then mirrored, smaller and elsewhere."""
    sources, pictures = _evenly([each.source for each in named_images(images)]), []
    for index, (_, photo) in enumerate(readable_images(sources)):
        rng, (room, shape) = np.random.default_rng(index), np.fliplr([size, photo.shape[:2]])
        for mirrored in (False, True):
            share, place = (rng.uniform(FLOOR, MOST), rng.random(2)) if mirrored else (1, 0.5)
            scale = (room / shape).min() * share
            corner = (room - shape * scale) * place
            view = View(f"photo {index}", np.r_[corner, corner + shape * scale], mirrored)
            pixels = _placed(photo[:, ::-1] if mirrored else photo, room, corner, scale)
            pictures.append(Picture(pixels, (view,), np.zeros((0, 4))))
    return tuple(pictures)


def _placed(photo: Pixels, size: Array, corner: Array, scale: float) -> Pixels:
    """The photo on a grey ground of this width and height, scaled, with its corner at (x, y)."""
    window, smooth = np.r_[-corner, size - corner] / scale, Image.Resampling.BILINEAR
    image, extent = Image.fromarray(photo), Image.Transform.EXTENT
    return np.asarray(image.transform((*size,), extent, window, smooth, fillcolor=(114,) * 3))
