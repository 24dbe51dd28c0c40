"""A script such as a detector's owner has. It shares no code with the package's own decoding."""

import functools

import numpy as np
from PIL import Image

from onnxpost.heads.expected import KnownBoxes
from onnxpost.scenes import generate_scene
from tests.support.helpers import SHAPES, session


@functools.cache
def _network():
    return session(str(SHAPES))


def scene_photos(count):
    """Generated scenes that are not square, so that the fit shows."""
    return [generate_scene(seed).image[: 160 - 16 * (2 + seed % 2)] for seed in range(count)]


def _overlap(a, b):
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def shapes_script(
    photo,
    *,
    fit="letterbox",
    side=160,
    fill=114,
    bgr=False,
    mean=0,
    std=255,
    score=0.25,
    iou=0.7,
    agnostic=False,
):
    """What the bundled detector finds in a photo."""
    size = np.array(photo.shape[1::-1])
    fitted = np.array([side, side]) if fit == "stretch" else size * side // size.max()
    left, top = (side - fitted) // 2 * (fit == "letterbox")
    canvas = Image.new("RGB", (side, side), (fill,) * 3)
    canvas.paste(Image.fromarray(photo).resize(fitted, Image.Resampling.BILINEAR), (left, top))
    pixels = (np.asarray(canvas, np.float32)[..., :: -1 if bgr else 1] - mean) / std
    rows = _network()(images=pixels.transpose(2, 0, 1)[None].astype(np.float32))["output0"][0].T
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    scores, labels, kept = rows[:, 4:].max(1), rows[:, 4:].argmax(1), []
    for at in np.argsort(-scores)[: (scores > score).sum()]:
        rivals = [other for other in kept if agnostic or labels[other] == labels[at]]
        if all(_overlap(boxes[at], boxes[other]) <= iou for other in rivals):
            kept.append(at)
    in_photo = (boxes[kept] - [left, top] * 2) * np.tile(size / fitted, 2)
    return KnownBoxes(photo, in_photo, scores[kept], labels[kept].tolist())


def write_csv(path, photos):
    """Saves the photos beside `path`, and their detections in it."""
    lines = ["image,x1,y1,x2,y2,score,label"]
    for at, photo in enumerate(photos):
        Image.fromarray(photo.image).save(path.with_name(f"{at}.png"))
        for box, score, label in zip(photo.boxes, photo.scores, photo.labels, strict=True):
            lines.append(f"{at}.png,{','.join(f'{n:.2f}' for n in box)},{score:.4f},{label}")
    path.write_text("\n".join(lines))
    return path
