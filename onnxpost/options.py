"""Every choice about the post-processing: the one source of keywords, flags and stored JSON."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from onnxpost.schema import Schema

MOST_DETECTIONS = 100_000
MOST_CANDIDATES = 10_000_000

NmsKind = Literal["hard", "soft-linear", "soft-gaussian", "none"]


class Options(Schema):
    """Stored recipes hold every field, so a new one needs a default that changes nothing."""

    nms: NmsKind = Field(default="hard", description="The kind of suppression.")
    score: float = Field(
        default=0.25, ge=0, lt=1, description="A detection scores above this fraction, as 0.25."
    )
    iou: float = Field(
        default=0.7, ge=0, le=1, description="Overlap above this fraction, as 0.45, suppresses."
    )
    sigma: float = Field(
        default=0.5, ge=1e-6, le=1e6, description="The Gaussian weight is exp(-IoU²/sigma)."
    )
    max_det: int = Field(
        default=300, ge=1, le=MOST_DETECTIONS, description="The most detections in an image."
    )
    multi_label: bool = Field(
        default=False, description="Every class above the threshold, or each anchor's best."
    )
    agnostic: bool = Field(
        default=False, description="Boxes suppress those of any class, or only of their own."
    )
    classes: tuple[NonNegativeInt, ...] | None = Field(
        default=None, min_length=1, description="The classes to report, as 0,2."
    )
    top_k: int | None = Field(
        default=None, ge=1, le=MOST_CANDIDATES, description="The most candidates to suppress among."
    )
    top_k_per: Literal["image", "level", "class"] = Field(
        default="image", description="What the cap on candidates counts within."
    )
    plus_one: bool = Field(default=False, description="Inclusive pixels: width = x2 - x1 + 1.")
    layout: Literal["padded"] = Field(default="padded", description="The form of the outputs.")
    tunable: bool = Field(default=False, description="Make the thresholds optional inputs.")
    standalone: bool = Field(
        default=False, description="Write only the post-processing, without the detector."
    )
    fuse: bool = Field(default=False, description="Rewrite the detector's own tail for CPU speed.")

    fit: Literal["letterbox", "corner", "stretch"] = Field(
        default="letterbox", description="Pad an image on both sides, right and below, or not."
    )
    fill: int = Field(default=114, ge=0, le=255, description="The grey of the padding.")
    channels: Literal["rgb", "bgr"] = Field(
        default="rgb", description="The channel order that the detector takes."
    )
    mean: tuple[float, float, float] = Field(
        default=(0.0, 0.0, 0.0),
        description="Subtracted from 0-255 values, in the detector's order.",
    )
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = Field(
        default=(255.0, 255.0, 255.0), description="What those values are then divided by."
    )

    @property
    def thresholds(self) -> dict[str, float]:
        """The thresholds that this kind of suppression reads, by option name."""
        return {name: getattr(self, name) for name in _THRESHOLDS[self.nms]}


_THRESHOLDS = {
    "hard": ("score", "iou"),
    "soft-linear": ("score", "iou"),
    "soft-gaussian": ("score", "sigma"),
    "none": ("score",),
}
# The inputs of a tunable model, by option name.
TUNABLE_INPUTS = {"score": "score_threshold", "iou": "iou_threshold", "sigma": "sigma"}
# The input, (height, width), of a standalone model whose detector takes any size.
SIZE_INPUT = "input_size"
