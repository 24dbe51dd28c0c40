"""What `evaluate` and `tune` both start from: the labels, tied to a model's classes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.evaluation.classes import NAME_THEM, ModelClasses, Names, map_classes
from onnxpost.evaluation.labels import LabelledImage, LabelledObject, read_labels
from onnxpost.evaluation.matching import Truth, close_pairs
from onnxpost.inference.result import Result
from onnxpost.spec.recipe import Recipe
from onnxpost.utils.files import PathLike

# What published figures use. COCO counts 100 detections of each class in an image.
FAIR_SCORE = 0.001
COCO_DETECTIONS = 100
CHECK_PREPARATION = (
    "Check the labels, and that --channels, --mean, --std and --fit prepare images as in training"
)
_FEWEST_WITNESSES = 10
_CONFIDENT = 0.25
_NEARLY_ALWAYS = 0.8


class Task:
    """Also watches the detections for signs that the classes are tied wrongly."""

    def __init__(
        self,
        recipe: Recipe,
        model_names: Mapping[int, str],
        images: PathLike,
        labels: PathLike,
        names: Names | None = None,
        skip_missing: bool = False,
    ) -> None:
        head = recipe.head
        if head.has("angle"):
            raise OnnxpostError(
                "this model's boxes are rotated, and COCO's AP is for upright ones: measure it "
                "with its training framework"
            )
        self.dataset = read_labels(
            images, labels, skip_missing=skip_missing, keypoints=head.keypoints
        )
        count = head.width("classes")
        place = recipe.chain.style.boxes.background if recipe.chain else head.background
        background = {"first": 0, "last": count - 1}.get(place)
        model = ModelClasses(count, background, model_names, recipe.options.classes)
        self.classes = map_classes(model, self.dataset, names)
        self._sightings = Counter[tuple[int, int]]()  # of the model's label and the class index

    def measured_objects(self) -> Iterator[tuple[LabelledImage, LabelledObject]]:
        measured = set(self.classes.categories)
        for image in self.dataset.images:
            yield from ((image, each) for each in image.objects if each.category in measured)

    @property
    def files(self) -> list[Path]:
        return [self.dataset.source, *(image.path for image in self.dataset.images)]

    def witness(self, image: LabelledImage, found: Result) -> None:
        """Count what the best confident detection on each object calls it."""
        truth = Truth.of(image, self.classes)
        rows, objects, _ = close_pairs(truth, found.boxes[found.scores > _CONFIDENT], None)
        for each, first in zip(*np.unique(objects, return_index=True), strict=True):
            if not truth.crowd[each]:
                self._sightings[int(found.labels[rows[first]]), int(truth.classes[each])] += 1

    def notes(self) -> list[str]:
        """What the user should know. Raises if the images refute classes that were assumed."""
        notes = self.dataset.notes + self.classes.notes
        seen, wrong = Counter[int](), Counter[tuple[int, int]]()
        for (label, index), count in self._sightings.items():
            seen[index] += count
            if self.classes.indices[label] != index:
                wrong[label, index] = count
        refuted = seen.total() >= _FEWEST_WITNESSES and 2 * wrong.total() > seen.total()
        for (label, index), count in wrong.most_common():
            if refuted or count >= max(_FEWEST_WITNESSES, _NEARLY_ALWAYS * seen[index]):
                problem = (
                    f"the model gives its class {label} to {count} of the {seen[index]} objects "
                    f"that it finds and {self.dataset.source} calls {self.classes.names[index]!r}"
                )
                if refuted and self.classes.assumed:
                    raise OnnxpostError(
                        f"{problem}, and most others disagree too, so their classes are in "
                        f"different orders. {NAME_THEM}"
                    )
                return [*notes, f"Check the class names: {problem}."]
        return notes
