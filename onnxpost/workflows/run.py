"""Detect in many images, and draw what was found."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onnxpost import drawing
from onnxpost.errors import OnnxpostError
from onnxpost.inference.detector import Detector
from onnxpost.inference.frames import checked_frame, to_rgb
from onnxpost.model.load import ModelSource
from onnxpost.model.runtime import Provider
from onnxpost.utils.files import PathLike, make_folder, refuse_inputs, replacing
from onnxpost.utils.images import ImageSource, NamedImage, named_images, read_image
from onnxpost.utils.progress import tracked

_JPEG_SUFFIXES = (".jpg", ".jpeg")


@dataclass(frozen=True)
class ImageReport:
    """What `run` found in one image, as plain data. `Result.to_dicts` describes a detection."""

    image: str
    width: int | None = None
    height: int | None = None
    detections: Sequence[dict[str, Any]] = ()
    drawn: Path | None = None
    complete: bool = True  # see `Result`
    error: str | None = None  # why the image could not be read


def run(
    model: ModelSource,
    images: ImageSource | Iterable[ImageSource],
    *,
    network: ModelSource | None = None,
    draw: PathLike | None = None,
    progress: bool = False,
    score: float | None = None,
    iou: float | None = None,
    sigma: float | None = None,
    threads: int = 0,
    providers: str | Sequence[Provider] | None = None,
) -> list[ImageReport]:
    """Detect in many images. One that cannot be read gets an `error`, and the rest go on.

    Args:
        model: A model that `attach`, `chain` or `split` wrote.
        images: Files, folders, Pillow images, or arrays in the format that the model takes.
        draw: A folder in which to save each image with its detections drawn on it.
        progress: Whether to show a progress bar.
        network: This and the other keywords are those of `Detector`.

    >>> (report,) = onnxpost.run("detector.onnx", "photo.jpg")
    >>> report.image, report.error
    ('photo.jpg', None)
    """
    thresholds: dict[str, Any] = {"score": score, "iou": iou, "sigma": sigma}
    detector = Detector(model, network=network, threads=threads, providers=providers, **thresholds)
    folder = None if draw is None else Path(draw)
    jobs = list(named_images(images, skip=folder))
    targets = [None] * len(jobs) if folder is None else _targets(jobs, folder)
    work = list(zip(jobs, targets, strict=True))
    return [_report(detector, *each) for each in tracked(work, "Detecting", progress)]


def _report(detector: Detector, job: NamedImage, target: Path | None) -> ImageReport:
    source, camera = job.source, detector.prepare.camera
    try:
        if isinstance(source, np.ndarray):
            rgb = to_rgb(checked_frame(source, camera), camera)
        else:
            source = Image.fromarray(rgb := read_image(source))
    except OnnxpostError as error:
        return ImageReport(job.title, error=str(error))
    found = detector(source)
    if target is not None:
        picture = drawing.draw(rgb, found, detector.names)
        make_folder(target.parent)
        with replacing(target) as stream:
            kind = "PNG" if target.suffix == ".png" else "JPEG"
            picture.save(stream, kind, quality=92, subsampling=0, compress_level=1)
    (height, width), detections = rgb.shape[:2], found.to_dicts(detector.names)
    return ImageReport(job.title, width, height, detections, target, found.complete)


def _targets(jobs: Sequence[NamedImage], folder: Path) -> Sequence[Path | None]:
    """A file of its own for each drawing, none of which is an input."""
    targets, uses = [], Counter[str]()
    for job in jobs:
        suffix = job.name.suffix if job.name.suffix.lower() in _JPEG_SUFFIXES else ".png"
        target = first = folder / job.name.parent / f"{job.name.stem}{suffix}"
        while uses[str(target).casefold()]:  # some disks do not tell cases apart
            uses[str(first).casefold()] += 1
            target = first.with_stem(f"{first.stem}-{uses[str(first).casefold()]}")
        uses[str(target).casefold()] += 1
        targets.append(target)
    refuse_inputs(targets, [job.source for job in jobs])
    return targets
