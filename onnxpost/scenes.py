"""Generated scenes of overlapping shapes: what the bundled detectors learn from and are shown."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

CLASS_NAMES = ("circle", "square", "triangle")
_OUTLINE = 1.5
_LEAST_VISIBLE_SHARE = 0.25


@dataclass(frozen=True)
class Scene:
    """A picture and its objects, back to front. Boxes and masks include the hidden parts."""

    image: NDArray[np.uint8]  # [H, W, 3], RGB
    boxes: NDArray[np.float32]  # [N, 4], corners
    labels: NDArray[np.int64]  # [N], into CLASS_NAMES
    masks: NDArray[np.bool_]  # [N, H, W]
    owners: NDArray[np.int64]  # [H, W], the object seen at each pixel, or -1


def generate_scene(seed: int, size: int = 160) -> Scene:
    """Draw a square scene in which about half of the shapes crowd one of their own class.

    The same `seed` gives the same scene, of `size` by `size` pixels.

    >>> generate_scene(0).image.shape
    (160, 160, 3)
    """
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:size, :size].astype(np.float32) + 0.5
    image = rng.uniform(170, 245, 3) + ((x - y) / size)[..., None] * rng.uniform(-20, 20, 3)
    owners = np.full((size, size), -1)
    boxes: list[NDArray[np.float64]] = []
    labels: list[int] = []
    masks: list[NDArray[np.bool_]] = []
    label, radius, centre = 0, 0.0, np.zeros(2)
    for _ in range(rng.integers(3, 9)):
        if labels and rng.random() < 0.5:
            angle = rng.uniform(0, 2 * np.pi)
            step = radius * rng.uniform(0.35, 0.9)
            centre = centre + step * np.array([np.cos(angle), np.sin(angle)])
            radius = min(radius * rng.uniform(0.9, 1.1), size / 4)
        else:
            label, radius = int(rng.integers(3)), min(rng.uniform(10, 32), size / 4)
            centre = rng.uniform(0, size, 2)
        centre = centre.clip(radius, size - radius)
        depth = _depth(label, x - centre[0], y - centre[1], radius)
        mask = depth > 0
        seen = np.bincount(owners[~mask] + 1, minlength=len(masks) + 1)[1:]
        if any(n < _LEAST_VISIBLE_SHARE * m.sum() for n, m in zip(seen, masks, strict=True)):
            continue
        colour = rng.uniform(40, 230, 3)
        for inset, paint in ((0.0, colour * 0.4), (_OUTLINE, colour)):
            image += (depth - inset + 0.5).clip(0, 1)[..., None] * (paint - image)
        owners[mask] = len(labels)
        boxes.append(np.concatenate([centre - radius, centre + radius]))
        labels.append(label)
        masks.append(mask)
    image += rng.normal(0, 2, image.shape)
    pixels = image.clip(0, 255).astype(np.uint8)
    return Scene(pixels, np.array(boxes, np.float32), np.array(labels), np.array(masks), owners)


def _depth(
    label: int, x: NDArray[np.floating], y: NDArray[np.floating], radius: float
) -> NDArray[np.floating]:
    """How far each point lies inside a shape centred on the origin; negative outside."""
    if CLASS_NAMES[label] == "circle":
        return radius - np.hypot(x, y)
    if CLASS_NAMES[label] == "square":
        return radius - np.maximum(abs(x), abs(y))
    return np.minimum(radius - y, (y + radius - 2 * abs(x)) / np.sqrt(5))
