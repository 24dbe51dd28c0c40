"""Test pictures. Each drawing or photo appears several times: moved, scaled and mirrored."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from onnxpost.heads.expected import KnownBoxes
from onnxpost.heads.facts import ImageSize
from onnxpost.heads.tuning import FLOOR, MANY_ROWS, MOST, MOST_PHOTOS, NEAR
from onnxpost.reference.arrays import Array
from onnxpost.utils.images import ImageSource, Pixels, named_images, read_image, readable_images

T = TypeVar("T")
Box = tuple[float, float, float, float]
_SIDE = 400  # pixels of a tile; shapes are given in hundredths of it
_SKIN, _SHADE, _HAIR = "#e0ac8c", "#b98264", "#3a2618"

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


def known_pictures(photos: Sequence[KnownBoxes]) -> Pictures:
    """At most `MOST_PHOTOS`. The first have the most boxes and are not square, so tell the most."""
    pictures = []
    for index, photo in enumerate(_evenly([each for each in photos if len(each.boxes)])):
        pixels = read_image(photo.image)
        view = View(f"photo {index}", np.r_[0, 0, pixels.shape[1::-1]], False)
        known = photo.clipped(pixels)
        sought = known.boxes if known.scores is None else known.boxes[:MANY_ROWS]
        pictures.append(Picture(pixels, (view,), sought, known))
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


class _Pen:
    """Draws into a square part of a tile, in hundredths of that part."""

    def __init__(self, tile: Image.Image, x: float = 0, y: float = 0, side: float = 100) -> None:
        self._draw, self._unit = ImageDraw.Draw(tile), side * _SIDE / 1e4
        self._origin = x * _SIDE / 100, y * _SIDE / 100

    def _at(self, *numbers: float) -> list[float]:
        return [self._origin[i % 2] + n * self._unit for i, n in enumerate(numbers)]

    def oval(self, colour: str, x: float, y: float, across: float, down: float) -> None:
        self._draw.ellipse(self._at(x - across, y - down, x + across, y + down), colour)

    def block(self, colour: str, *box: float, radius: float = 0) -> None:
        self._draw.rounded_rectangle(self._at(*box), round(radius * self._unit), colour)

    def shape(self, colour: str, *points: float) -> None:
        self._draw.polygon(self._at(*points), colour)

    def line(self, colour: str, width: float, *points: float) -> None:
        self._draw.line(self._at(*points), colour, max(round(width * self._unit), 1))
        for x, y in zip(points[::2], points[1::2], strict=True):
            self.oval(colour, x, y, width / 2, width / 2)

    def text(self, colour: str, x: float, y: float, size: float, text: str) -> None:
        font, bold = ImageFont.load_default(size * self._unit), round(size * self._unit / 36)
        left, top = self._at(x, y)
        self._draw.text((left, top), text, colour, font, "mm", stroke_width=bold)


def _head(pen: _Pen) -> None:
    pen.block(_SHADE, 39, 65, 61, 90)
    pen.oval(_HAIR, 50, 33, 28, 29)
    for x in (25.0, 75.0):
        pen.oval(_SHADE, x, 48, 3.5, 7)
    pen.oval(_SHADE, 50, 48, 24.5, 32)
    pen.oval(_SKIN, 49.5, 47, 22.5, 30)
    for x in (39.5, 60.5):
        pen.oval("#c69073", x, 41.5, 7.5, 5)
        pen.oval("#4a3028", x, 42, 5.4, 2.7)
        pen.oval("#e8e0da", x, 42.5, 4.8, 2)
        pen.oval("#2a1c14", x, 42.2, 2.3, 2.3)
        pen.line(_HAIR, 1.7, x - 6, 36.5, x, 35, x + 6, 36.5)
        pen.oval("#e2a088", 50 + 1.3 * (x - 50), 55, 5, 4)
    pen.shape("#cc9676", 51, 42, 56, 56, 44, 56, 49, 42)
    pen.line("#ecbfa2", 2.4, 49.8, 43, 49.8, 53)
    pen.line("#7c4c3a", 1.5, 45.5, 56.3, 50, 57.5, 54.5, 56.3)
    pen.oval("#b4625a", 50, 66, 8.5, 3)
    pen.line("#5c2824", 1, 41, 64.8, 46, 65.8, 54, 65.8, 59, 64.8)


def _face(tile: Image.Image) -> list[Box]:
    _Pen(tile).block("#34507c", 10, 84, 90, 100, radius=7)
    _head(_Pen(tile))
    return [(25, 18, 75, 80), (21, 4, 79, 80), (10, 4, 90, 100)]


def _figure(tile: Image.Image) -> list[Box]:
    pen = _Pen(tile)
    for side in (-1, 1):
        pen.line("#28344e", 8.5, 50 + 5 * side, 54, 50 + 7 * side, 73, 50 + 8 * side, 91)
        pen.oval("#181818", 50 + 9.5 * side, 96, 6, 3)
        pen.line(_SKIN, 4.2, 50 + 15 * side, 38, 50 + 17 * side, 53)
        pen.line("#8c2424", 6, 50 + 10 * side, 25, 50 + 15 * side, 39)
    pen.shape("#b03030", 39, 22, 50, 20, 61, 22, 59, 42, 60, 54, 40, 54, 41, 42)
    pen.line("#201814", 1.6, 41, 53, 59, 53)
    _head(_Pen(tile, 38, 0, 24))
    return [(31, 1, 69, 99), (44, 4.3, 56, 19.2)]


def _sign(tile: Image.Image) -> list[Box]:
    pen = _Pen(tile)
    pen.block("#606468", 47, 70, 53, 100)
    turns = [(2 * corner + 1) * math.pi / 8 for corner in range(8)]
    for colour, radius in (("#f0f0f0", 43.3), ("#c01820", 40)):
        corners = ((50 + radius * math.sin(turn), 42 + radius * math.cos(turn)) for turn in turns)
        pen.shape(colour, *(number for corner in corners for number in corner))
    pen.text("#f8f8f8", 50, 42, 26, "STOP")
    return [(10, 2, 90, 82)]


def _number_plate(pen: _Pen, ground: str, ink: str) -> None:
    pen.block(ink, 4, 36, 96, 64, radius=2)
    pen.block(ground, 5.5, 37.5, 94.5, 62.5, radius=2)
    pen.text(ink, 50, 50, 19, "KA·52738")


def _plate(tile: Image.Image) -> list[Box]:
    _Pen(tile).block("#383c40", 0, 24, 100, 76, radius=6)
    _number_plate(_Pen(tile, 10, 10, 80), "#1c44b0", "#f0f0f0")
    return [(13.2, 38.8, 86.8, 61.2)]


def _car(tile: Image.Image) -> list[Box]:
    pen = _Pen(tile)
    pen.oval("#303030", 50, 83, 46, 3)
    pen.shape("#a8b0b8", 26, 16, 74, 16, 86, 42, 14, 42)
    pen.shape("#202c38", 28, 20, 72, 20, 80, 39, 20, 39)
    pen.block("#b8c0c8", 6, 40, 94, 74, radius=8)
    pen.block("#585e64", 7, 68, 93, 76, radius=3)
    for x in (18, 82):
        pen.block("#141414", x - 8, 74, x + 8, 85, radius=2)
        pen.block("#b01818", x - 9, 47, x + 9, 54, radius=2)
        pen.oval("#303438", 50 + 1.25 * (x - 50), 36, 4, 2.5)
    _number_plate(_Pen(tile, 33, 42, 34), "#f0f0e8", "#181818")
    return [(6, 16, 94, 85), (34.4, 54.2, 65.6, 63.8)]


_OBJECTS = {"face": _face, "figure": _figure, "sign": _sign, "plate": _plate, "car": _car}


@cache
def drawing(name: str) -> tuple[Image.Image, list[Box]]:
    """An RGBA tile, and the boxes that a detector may find on it, in hundredths of its side.

    >>> drawing("sign")[1]
    [(10, 2, 90, 82)]
    """
    tile = Image.new("RGBA", (_SIDE, _SIDE), (128, 128, 128, 0))
    boxes = _OBJECTS[name](tile)
    return tile.filter(ImageFilter.BoxBlur(1)), boxes
