"""`attach` with --size, --fit tight and --batch on real exports of fixed shape."""

import numpy as np
import pytest

import onnxpost
from onnxpost.reference import iou
from onnxpost.utils.images import read_image
from tests.rewrite.restoring.forms import KNOWN, bare
from tests.support.helpers import session


def confident(model, frames):
    found = session(model)(image=frames)
    return [
        boxes[scores > 0.5] for boxes, scores in zip(found["boxes"], found["scores"], strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "photo", "options"),
    [
        ("ultraface", "faces.jpg", {"size": (480, 640)}),  # fractions, on priors that are spread
        ("nanodet_m", "bus.jpg", {"fit": "tight", "batch": "any"}),  # outputs without a batch axis
    ],
)
def test_the_same_objects_are_found(zoo, name, photo, options):
    path, frame = zoo / "models" / f"{name}.onnx", read_image(zoo / "images" / photo)[None]
    resized = onnxpost.attach(path, preprocess=True, verify=False, **options)
    assert onnxpost.verify(path, resized).ok
    (before,) = confident(onnxpost.attach(path, preprocess=True, verify=False), frame)
    frames = np.concatenate([frame[:, :, ::-1], frame]) if "batch" in options else frame
    assert len(before) > 2
    assert np.median(iou(before, confident(resized, frames)[-1]).max(1)) > 0.7


@pytest.mark.parametrize("first", [{"size": (128, 192), "fit": "letterbox"}, {"fit": "tight"}])
def test_a_resized_model_can_be_attached_to_again(first):
    once = onnxpost.attach(bare(), head="yolov8", preprocess=True, verify=False, **KNOWN, **first)
    twice = onnxpost.attach(once, size=(96, 160), batch=2, verify=False)
    assert onnxpost.verify(once, twice).ok
