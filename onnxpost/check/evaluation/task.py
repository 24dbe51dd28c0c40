"""What `evaluate` and `tune` both start from: the labels, tied to a model's classes."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from onnxpost.check.evaluation.classes import NAME_THEM, ModelClasses, map_classes
from onnxpost.check.evaluation.labels import LabelFiles
from onnxpost.check.evaluation.truth import IOU_THRESHOLDS, KeypointTruth, MaskTruth, Truth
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
# How far off each of COCO's 17 body points may be, as a share of the person's size.
_COCO_SIGMAS = (
    *(0.026, 0.025, 0.025, 0.035, 0.035, 0.079, 0.079, 0.072, 0.072),
    *(0.062, 0.062, 0.107, 0.107, 0.087, 0.087, 0.089, 0.089),
)


class Task:
    """`truth` has the labelled boxes, and `notes` what the user should know so far."""

    def __init__(
        self, recipe: Recipe, model_names: Mapping[int, str], files: LabelFiles, names: Names | None
    ) -> None:
        head = recipe.head
        if head.has("angle"):
            raise OnnxpostError(
                "this model's boxes are rotated, and COCO's AP is for upright ones: measure it "
                "with its training framework"
            )
        self.dataset, count = files.read(head.keypoints), head.width("classes")
        foreground = range(count)[head.foreground]
        if recipe.chain:
            foreground = recipe.chain.style.boxes.foreground(count)
        reported, exact = recipe.options.classes or foreground, not head.has("label")
        self.model = ModelClasses(count, foreground, reported, model_names, exact)
        self.classes = map_classes(self.model, self.dataset, names)
        self.truth = Truth(self.dataset.images, self.classes)
        self.notes = self.dataset.notes + self.classes.notes

    def masks(self) -> MaskTruth | None:
        """None, with a note, if masks cannot be measured."""
        lacking = self.truth.images[[not (o.outline or o.crowd) for o in self.truth.objects]]
        if not len(lacking):
            return MaskTruth(self.dataset.images, self.classes)
        self.notes.append(
            f"Masks are not measured: {self.dataset.source} has no outline for {len(lacking)} "
            f"objects, first in {self.dataset.images[lacking[0]].path.name}."
        )
        return None

    def keypoints(self, count: int, sigmas: Sequence[float] | None) -> KeypointTruth | None:
        """For a model with so many. None, with a note, if they cannot be measured."""
        labelled = {len(each.keypoints) // 3 for each in self.truth.objects if each.seen_keypoints}
        if labelled != {count}:
            theirs = " or ".join(map(str, sorted(labelled))) or "none"
            reason = f"the model has {count}, and {self.dataset.source} has {theirs}"
        elif sigmas is None and count != len(_COCO_SIGMAS):
            reason = "COCO's tolerances are for its 17. Give yours with --keypoint-sigmas, as 0.05"
        else:
            each = np.resize(_COCO_SIGMAS if sigmas is None else sigmas, count)
            return KeypointTruth(self.dataset.images, self.classes, each)
        self.notes.append(f"Keypoints are not measured: {reason}.")
        return None

    def check_classes(self, detections: Sequence[Result]) -> None:
        """Note a class that each image's detections confuse. Raise if they refute assumed ones."""
        truth, seen, wrong = self.truth, Counter[int](), Counter[tuple[int, int]]()
        for image, found in enumerate(detections):
            own = truth.in_image(image)
            own = own[~truth.crowd[own]]
            close = truth.compare(found, own)[0][found.scores > _CONFIDENT] >= IOU_THRESHOLDS[0]
            for column in np.flatnonzero(close.any(0)):  # each object goes by its best detection
                label, index = found.labels[close[:, column].argmax()], truth.classes[own[column]]
                seen[index] += 1
                wrong[label, index] += int(truth.indices[label] != index)
        refuted = seen.total() >= _FEWEST_CONFUSIONS and 2 * wrong.total() > seen.total()
        for (label, index), count in wrong.most_common():
            if refuted or count >= max(_FEWEST_CONFUSIONS, _NEARLY_ALWAYS * seen[index]):
                problem = (
                    f"the model gives its class {label} to {count} of the {seen[index]} objects "
                    f"that it finds and {self.dataset.source} calls {truth.names[index]!r}"
                )
                if refuted and self.classes.assumed:
                    raise OnnxpostError(
                        f"{problem}, and most others disagree too, so their classes are in "
                        f"different orders. {NAME_THEM}"
                    )
                self.notes.append(f"Check the class names: {problem}.")
                break
