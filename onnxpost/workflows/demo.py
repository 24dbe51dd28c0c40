"""The whole job on the bundled detector, ending in a picture."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from onnxpost.check.verification.report import Verification
from onnxpost.drawing import font
from onnxpost.inference.detector import Detector
from onnxpost.inference.result import Result
from onnxpost.reference import iou
from onnxpost.reference.arrays import Array
from onnxpost.scenes import generate_scene
from onnxpost.spec.nms_kinds import NmsName
from onnxpost.utils.files import PathLike, check_destinations, replacing
from onnxpost.workflows.attach import attach_and_report

_SCENE = 1848
_IOU = 0.5
_TITLES: dict[NmsName, str] = {
    "none": "Candidates",
    "hard": f"NMS at IoU {_IOU}",
    "soft-gaussian": "Gaussian Soft-NMS",
}
_ZOOM, _GAP, _HEADER = 3, 12, 44
_INK, _RESCUED = "#14213d", "#e4003a"


@dataclass(frozen=True)
class Demo:
    picture: Path
    objects: int  # in the scene
    detections: dict[NmsName, int]
    verifications: dict[NmsName, Verification | None]


def bundled_detector() -> Path:
    """The shapes detector: inside the package in a wheel, under models/ in a checkout."""
    package = Path(__file__).parents[1]
    shipped = package / "shapes.onnx"
    return shipped if shipped.exists() else package.parent / "models" / shipped.name


def demo(output: PathLike = "demo.png") -> Demo:
    """Attach, verify and run three ways on a crowded scene, and draw them side by side.

    `output` is the PNG file to write.

    >>> onnxpost.demo("demo.png").detections["soft-gaussian"]
    5
    """
    check_destinations([output])
    scene = generate_scene(_SCENE)
    attached = {kind: attach_and_report(bundled_detector(), nms=kind, iou=_IOU) for kind in _TITLES}
    found = {kind: Detector(each.model)(scene.image) for kind, each in attached.items()}
    with replacing(output) as stream:
        _draw(scene.image, found).save(stream, "PNG")
    counts = {kind: len(each) for kind, each in found.items()}
    verifications = {kind: each.verification for kind, each in attached.items()}
    return Demo(Path(output), len(scene.boxes), counts, verifications)


def _draw(pixels: Array, found: dict[NmsName, Result]) -> Image.Image:
    side = len(pixels) * _ZOOM
    picture = Image.new("RGB", ((side + _GAP) * len(found) + _GAP, _HEADER + side + _GAP), "white")
    for column, (kind, result) in enumerate(found.items()):
        boxes, scores = result.boxes, result.scores
        panel = Image.fromarray(pixels).resize((side, side), Image.Resampling.LANCZOS)
        pen = ImageDraw.Draw(panel)
        lost_by_nms = iou(boxes, found["hard"].boxes).max(1) < 0.9
        for box, score, lost in zip(boxes * _ZOOM, scores, lost_by_nms, strict=True):
            if kind == "none":
                pen.rectangle(box.tolist(), outline=_INK)
                continue
            colour = _RESCUED if lost else _INK
            pen.rectangle(box.tolist(), outline=colour, width=3)
            corner, text = box[:2] + 4, f"{score:.2f}"
            pen.rectangle([*box[:2], *(corner + np.array([36, 19]))], fill=colour)
            pen.text(corner.tolist(), text, "white", font(16))
        left = _GAP + column * (side + _GAP)
        picture.paste(panel, (left, _HEADER))
        title = f"{_TITLES[kind]}: {len(boxes)} boxes"
        ImageDraw.Draw(picture).text((left, 10), title, _INK, font(22))
    return picture
