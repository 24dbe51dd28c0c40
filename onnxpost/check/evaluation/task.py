"""What `evaluate` and `tune` both start from: the labels, tied to a model's classes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation.classes import NAME_THEM, ModelClasses, map_classes
from onnxpost.check.evaluation.labels import LabelFiles, LabelledImage, LabelledObject
from onnxpost.check.evaluation.matching import Truth, close_pairs
from onnxpost.check.evaluation.outcomes import Instances, judge
from onnxpost.errors import OnnxpostError
from onnxpost.inference.result import Result
from onnxpost.spec.names import Names
from onnxpost.spec.recipe import Recipe

FAIR_SCORE = 0.001  # the threshold of published APs
CHECK_PREPARATION = (
    "Check the labels, and that --channels, --mean, --std and --fit prepare images as in training"
)
_FEWEST_CONFUSIONS = 10
_CONFIDENT = 0.25
_NEARLY_ALWAYS = 0.8


class Task:
    """Judges detections, and watches them for signs that the classes are tied wrongly."""

    def __init__(
        self, recipe: Recipe, model_names: Mapping[int, str], files: LabelFiles, names: Names | None
    ) -> None:
        head = recipe.head
        if head.has("angle"):
            raise OnnxpostError(
                "this model's boxes are rotated, and COCO's AP is for upright ones: measure it "
                "with its training framework"
            )
        self.dataset = files.read(head.keypoints)
        count = head.width("classes")
        column = recipe.chain.style.boxes.background if recipe.chain else head.background
        background = {"first": 0, "last": count - 1}.get(column)
        self._model = ModelClasses(
            count, background, model_names, recipe.options.classes, not head.has("label")
        )
        self.classes = map_classes(self._model, self.dataset, names)
        self._truths = [Truth.of(image, self.classes) for image in self.dataset.images]
        self.objects = Instances.of(self._truths, self.classes.indices)
        self._confusions = Counter[tuple[int, int]]()  # of the model's label and the class index

    def measured_objects(self) -> Iterator[tuple[LabelledImage, LabelledObject]]:
        measured = set(self.classes.categories)
        for image in self.dataset.images:
            yield from ((image, each) for each in image.objects if each.category in measured)

    def unlabelled_classes(self) -> list[str]:
        """The classes that the model reports and that have no labelled object."""
        model, labelled = self._model, set(self.objects.classes.tolist())
        labels = model.reported or model.foreground
        return [
            model.names.get(k, str(k)) for k in labels if self.classes.indices[k] not in labelled
        ]

    def judge(self, image: int, found: Sequence[Result]) -> list[NDArray[np.void]]:
        """The records for `Outcomes`, of each setting's detections in the image of this number."""
        truth, first = self._truths[image], found[0]
        # Count which class the best confident detection on each object gives it.
        rows, objects, _ = close_pairs(truth, first.boxes[first.scores > _CONFIDENT], None)
        for each, best in zip(*np.unique(objects, return_index=True), strict=True):
            if not truth.crowd[each]:
                self._confusions[int(first.labels[rows[best]]), int(truth.classes[each])] += 1
        return judge(truth, found, self.classes.indices)

    def notes(self) -> list[str]:
        """What the user should know. Raises if the images refute classes that were assumed."""
        notes = self.dataset.notes + self.classes.notes
        seen, wrong = Counter[int](), Counter[tuple[int, int]]()
        for (label, index), count in self._confusions.items():
            seen[index] += count
            if self.classes.indices[label] != index:
                wrong[label, index] = count
        refuted = seen.total() >= _FEWEST_CONFUSIONS and 2 * wrong.total() > seen.total()
        for (label, index), count in wrong.most_common():
            if refuted or count >= max(_FEWEST_CONFUSIONS, _NEARLY_ALWAYS * seen[index]):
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
