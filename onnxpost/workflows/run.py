"""Detect in many images, and draw what was found."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from onnxpost import drawing
from onnxpost.errors import OnnxpostError
from onnxpost.inference.detector import Detector
from onnxpost.inference.result import Result, run_lengths
from onnxpost.model.load import ModelSource
from onnxpost.utils.files import PathLike, make_folder, replacing
from onnxpost.utils.images import ImageSource, NamedImage, named_images, read_image
from onnxpost.utils.progress import tracked

_JPEG_SUFFIXES = (".jpg", ".jpeg")


@dataclass(frozen=True)
class ImageReport:
    """Plain data, small enough to keep for any number of images.

    A detection has `label`, `name`, `score` and `box`, and where the model gives them
    `keypoints`, `angle`, and `mask` as COCO's uncompressed RLE.
    """

    image: str
    width: int | None = None
    height: int | None = None
    detections: Sequence[dict[str, Any]] = ()
    drawn: Path | None = None
    error: str | None = None  # why the image could not be read


def run(
    model: ModelSource,
    images: ImageSource | Iterable[ImageSource],
    *,
    draw: PathLike | None = None,
    progress: bool = False,
    **thresholds: Any,
) -> list[ImageReport]:
    """Detect in files, folders, arrays or Pillow images, and draw into the folder `draw`.

    `thresholds` are those of `Detector`. An image that cannot be read gets an `error`, and the
    rest go on.
    """
    detector = Detector(model, **thresholds)
    folder = None if draw is None else Path(draw)
    jobs = list(named_images(images, skip=folder))
    targets = [None] * len(jobs) if folder is None else _targets(jobs, folder)
    work = list(zip(jobs, targets, strict=True))
    return [_report(detector, *each) for each in tracked(work, "Detecting", progress)]


def _report(detector: Detector, job: NamedImage, target: Path | None) -> ImageReport:
    try:
        pixels = read_image(job.source)
    except OnnxpostError as error:
        return ImageReport(job.title, error=str(error))
    found = detector(pixels)
    if target is not None:
        _save(drawing.draw(pixels, found, detector.names), target)
    height, width = pixels.shape[:2]
    return ImageReport(job.title, width, height, list(_records(found, detector.names)), target)


def _records(found: Result, names: Mapping[int, str]) -> Iterator[dict[str, Any]]:
    numbers = {
        "score": found.scores,
        "box": found.boxes,
        "keypoints": found.keypoints,
        "angle": found.angles,
    }
    columns = {k: v.astype(float).round(6).tolist() for k, v in numbers.items() if v is not None}
    if found.masks is not None:
        columns["mask"] = [run_lengths(mask) for mask in found.masks]
    for row, label in enumerate(found.labels.tolist()):
        yield {"label": label, "name": names.get(label)} | {k: v[row] for k, v in columns.items()}


def _targets(jobs: Sequence[NamedImage], folder: Path) -> Sequence[Path | None]:
    """A file of its own for each drawing, none of which is an input."""
    inputs = {_identity(job.source) for job in jobs if isinstance(job.source, str | os.PathLike)}
    targets, uses = [], Counter[str]()
    for job in jobs:
        suffix = job.name.suffix if job.name.suffix.lower() in _JPEG_SUFFIXES else ".png"
        target = first = folder / job.name.parent / f"{job.name.stem}{suffix}"
        while uses[str(target).casefold()]:  # some disks do not tell cases apart
            uses[str(first).casefold()] += 1
            target = first.with_stem(f"{first.stem}-{uses[str(first).casefold()]}")
        uses[str(target).casefold()] += 1
        if (identity := _identity(target)) and identity in inputs:
            raise OnnxpostError(f"{target} is an input and would be drawn over: draw elsewhere")
        targets.append(target)
    return targets


def _identity(path: PathLike) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _save(picture: Image.Image, target: Path) -> None:
    make_folder(target.parent)
    with replacing(target) as stream:
        kind = "PNG" if target.suffix == ".png" else "JPEG"
        picture.save(stream, kind, quality=92, subsampling=0, compress_level=1)
