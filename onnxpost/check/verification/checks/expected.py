"""Running a written model on the photos for which its owner's detections are known."""

from PIL import Image

from onnxpost.heads.expected import Expected, KnownBoxes
from onnxpost.heads.reproduction import Reproduction, compare
from onnxpost.inference.detector import Detector
from onnxpost.model.load import ModelSource
from onnxpost.utils.images import read_image
from onnxpost.utils.progress import tracked


def check_expected(model: ModelSource, expected: Expected) -> Reproduction:
    """Whether any model that we wrote reproduces the detections that `read_expected` gave."""
    detector, theirs, ours = Detector(model), [], []
    for photo in tracked(expected.photos, "Comparing with the expected detections"):
        pixels = read_image(photo.image)
        found = detector(Image.fromarray(pixels))  # an array would be taken for a frame
        own = KnownBoxes(photo.image, found.boxes, found.scores, found.labels.tolist())
        theirs.append(photo.clipped(pixels))
        ours.append(own.clipped(pixels))
    recipe, clipped = detector.recipe, expected._replace(photos=theirs)
    return compare(clipped, ours, recipe.head, detector.names, recipe.options.score)
