"""Pictures of detections."""

import colorsys
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from onnxpost.inference.result import Floats, Result
from onnxpost.spec.conventions import LUMA
from onnxpost.utils.images import ImageSource, read_image

Colour = tuple[int, int, int]

_GOLDEN_TURN = 0.381966  # keeps the hues of any few classes far apart
_MASK_OPACITY = 110
_LONGEST_NAME = 40
_SMALLEST_CAPTION = 10
_LEAST_KEYPOINT_SCORE = 0.5
# The limbs between COCO's 17 keypoints, as chains: face, arms and shoulders, legs and hips, sides.
_BODY_KEYPOINTS = 17
_BODY = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))

font = lru_cache(ImageFont.load_default)


def draw(image: ImageSource, found: Result, names: Mapping[int, str] | None = None) -> Image.Image:
    """A copy of an image with its masks, boxes, keypoints and captions, the best on top.

    Args:
        image: A path, a Pillow image or an RGB array.
        found: The detections in that image.
        names: The class names by label, such as `Detector.names`.

    >>> from onnxpost.drawing import draw
    >>> picture = draw("photo.jpg", onnxpost.Detector("detector.onnx")("photo.jpg"))
    >>> picture.mode
    'RGB'
    """
    picture = Image.fromarray(read_image(image))
    pen, width = ImageDraw.Draw(picture), max(picture.size) // 450 + 1
    rows = [(row, class_colour(int(found.labels[row]))) for row in reversed(range(len(found)))]
    outlines = _outlines(found)
    if found.masks is not None:
        for row, colour in rows:
            stencil = Image.fromarray(found.masks[row].view(np.uint8))
            if window := stencil.getbbox():
                opacity = stencil.crop(window).point(lambda on: on and _MASK_OPACITY)
                picture.paste(colour, window, opacity)
    for row, colour in rows:
        # The usual line would cover a small object in a large frame.
        line = int(np.fmin(width, np.ptp(outlines[row], axis=0).max() / 20 + 1))
        if found.angles is None:
            pen.rectangle(outlines[row, ::2].ravel().tolist(), outline=colour, width=line)
        else:
            pen.line(outlines[row, [0, 1, 2, 3, 0, 1]].ravel().tolist(), colour, line, "curve")
        if found.keypoints is not None:
            _draw_keypoints(pen, found.keypoints[row], colour, width)
    for row, colour in rows:
        label = int(found.labels[row])
        name = printable_name((names or {}).get(label, "")) or f"#{label}"
        _caption(picture, outlines[row], f"{name} {found.scores[row]:.2f}", colour, 5 * width + 5)
    return picture


def printable_name(name: str) -> str:
    """A name without its accents, or "" in other scripts: Pillow's own font has only ASCII."""
    letters = unicodedata.normalize("NFKD", " ".join(name.split())[:_LONGEST_NAME])
    bare = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return bare if bare.isascii() and bare.isprintable() else ""


def class_colour(label: int) -> Colour:
    """Dark enough for white text."""
    red, green, blue = colorsys.hsv_to_rgb((0.61 + label * _GOLDEN_TURN) % 1, 0.95, 1)
    scale = 255 * min(0.42 / float(np.dot(LUMA, (red, green, blue))), 0.95)
    return round(red * scale), round(green * scale), round(blue * scale)


def _caption(picture: Image.Image, outline: Floats, text: str, colour: Colour, usual: int) -> None:
    """White text on a coloured tab above a box, moved as far as it must to be in the picture."""
    # It is smaller than `usual` on a narrow box, so that captions do not bury a crowd.
    fitting = usual * float(np.ptp(outline[:, 0])) / font(usual).getlength(text)
    size = round(min(max(fitting, _SMALLEST_CAPTION), usual))
    corner = outline[outline[:, 1].argmin()].tolist()
    pen, margin = ImageDraw.Draw(picture), size / 5
    width, height = pen.textlength(text, font(size)) + 2 * margin, size + 2 * margin
    left = max(min(corner[0], picture.width - width), 0)
    top = max(min(corner[1], picture.height) - height, 0)
    pen.rectangle((left, top, left + width, top + height), colour)
    pen.text((left + margin, top + height / 2), text, "white", font(size), "lm")


def _outlines(found: Result) -> Floats:
    """The four corners [n, 4, 2] of each box, clockwise from its top left."""
    centres = (found.boxes[:, None, :2] + found.boxes[:, None, 2:]) / 2
    halves = abs(found.boxes[:, None, 2:] - found.boxes[:, None, :2]) / 2
    arms = halves * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)
    if found.angles is not None:
        cos, sin = np.cos(found.angles), np.sin(found.angles)
        arms = arms @ np.stack([cos, sin, -sin, cos], 1).reshape(-1, 2, 2)
    return centres + arms


def _draw_keypoints(pen: ImageDraw.ImageDraw, points: Floats, colour: Colour, width: int) -> None:
    seen = np.all(np.c_[np.isfinite(points), points[:, 2:] > _LEAST_KEYPOINT_SCORE], axis=1)
    for chain in _BODY if len(points) == _BODY_KEYPOINTS else ():
        for limb in map(list, pairwise(chain)):
            if seen[limb].all():
                pen.line(points[limb, :2].ravel().tolist(), "white", width)
    for x, y in points[seen, :2].tolist():
        radius = width * (1.5 if len(points) == _BODY_KEYPOINTS else 0.8)
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, "white")
