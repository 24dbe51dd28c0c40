"""One record for each output layout: the names and shapes in which a model returns detections."""

from typing import Literal, NamedTuple

from onnxpost.spec.schema import Schema

LayoutName = Literal["padded", "ultralytics", "efficientnms", "flat", "original"]
# What a head may give for each detection, besides its box, score and label.
EXTRAS = ("keypoints", "angles", "masks")
# What a column of an old output holds: "box", "keypoints", "coefficients" or "angle" with an index
# into the head's columns; "label" with what was added to it; "constant" with its value; "score",
# "anchor", "image" or "count".
Content = tuple[str, int]


class OldOutput(Schema):
    """An output of a model whose NMS was replaced, as the `original` layout writes it again."""

    name: str
    dtype: str = ""
    shape: tuple[int, ...] = ()  # for one image, with -1 for the axis of the detections
    columns: tuple[Content, ...] = ()  # none if the output does not depend on the NMS
    padding: tuple[float, ...] | None = None  # the rows past the last detection, if it has such

    @property
    def row_axis(self) -> int | None:
        return self.shape.index(-1) if -1 in self.shape else None


class Layout(NamedTuple):
    """`graphs/layouts.py` writes each layout, and `inference/layouts.py` reads it back."""

    outputs: tuple[str, ...]  # those that every model has, in their order
    optional: tuple[str, ...] = EXTRAS  # those that depend on the head
    batched: bool = True  # False if the first axis counts the detections of all images
    # True if Ultralytics' predictor reads it. Masks then stay coefficients and prototypes.
    for_ultralytics: bool = False


LAYOUTS: dict[LayoutName, Layout] = {
    "padded": Layout(("boxes", "scores", "labels", "count")),
    "ultralytics": Layout(("output0",), ("output1",), for_ultralytics=True),
    "efficientnms": Layout(("num_dets", "det_boxes", "det_scores", "det_classes")),
    "flat": Layout(("output",), batched=False),
    "original": Layout((), ()),
}
# EfficientNMS's name for each output of the padded layout.
EFFICIENT_NAMES = {
    "boxes": "det_boxes",
    "scores": "det_scores",
    "labels": "det_classes",
    "count": "num_dets",
}
# The padded detections' name for what the columns of an old output can hold.
OLD_CONTENTS = {
    "box": "boxes",
    "score": "scores",
    "label": "labels",
    "anchor": "anchors",
    "angle": "angles",
    "keypoints": "keypoints",
    "coefficients": "coefficients",
}
