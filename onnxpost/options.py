"""Every choice about the post-processing: the one source of keywords, flags and stored JSON."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat

from onnxpost.errors import OnnxpostError
from onnxpost.schema import Schema

MOST_DETECTIONS = 100_000
MOST_CANDIDATES = 10_000_000
# A static graph always works on `top_k` candidates, and Matrix NMS on their square.
STATIC_CANDIDATES = 1000
MOST_STATIC_CANDIDATES = 10_000
LONGEST_SIDE = 16_384

Side = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
NmsKind = Literal["hard", "soft-linear", "soft-gaussian", "matrix", "none"]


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
    layout: Literal["padded", "ultralytics", "efficientnms", "flat"] = Field(
        default="padded", description="The form of the outputs."
    )
    tunable: bool = Field(default=False, description="Make the thresholds optional inputs.")
    standalone: bool = Field(
        default=False, description="Write only the post-processing, without the detector."
    )
    fuse: bool = Field(default=False, description="Rewrite the detector's own tail for CPU speed.")
    static: bool = Field(default=False, description="No shape depends on the data.")

    preprocess: bool = Field(
        default=False, description="Take uint8 frames of any size, and answer in their pixels."
    )
    pixels: Literal["rgb", "bgr", "rgba"] = Field(
        default="rgb", description="The channels of the frames that --preprocess takes."
    )
    size: tuple[Side, Side] | None = Field(
        default=None, description="Height,width to fit images to, if the detector takes any."
    )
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

    @classmethod
    def choose(cls, choices: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        """The user's `choices` over a family's `defaults`, completed and checked as a whole."""
        options = cls.parse({**(defaults or {}), **choices})
        if options.static:
            options = options.replace(top_k=options.top_k or STATIC_CANDIDATES, top_k_per="image")
        if conflict := options._conflict():
            raise OnnxpostError(conflict)
        return options

    def _conflict(self) -> str | None:
        if self.static and (self.top_k or 0) > MOST_STATIC_CANDIDATES:
            return f"--static takes at most {MOST_STATIC_CANDIDATES:,} candidates: lower --top-k"
        if self.static and self.layout == "flat":
            return "the flat layout has a row for each detection, so it cannot be --static"
        if self.preprocess and self.standalone:
            return "--preprocess goes before the detector, which --standalone leaves out: drop one"
        if self.fuse and self.standalone:
            return "--fuse rewrites the detector, which --standalone leaves out: drop one"
        if self.fuse and self.static:
            return "--fuse works on the anchors that pass, whose number --static forbids: drop one"
        if self.pixels != "rgb" and not self.preprocess:
            return (
                "--pixels describes the frames that --preprocess takes: add it, or use --channels"
            )
        return None

    @property
    def thresholds(self) -> dict[str, float]:
        """The thresholds that this kind of suppression reads, by option name."""
        return {name: getattr(self, name) for name in _THRESHOLDS[self.nms]}


_THRESHOLDS = {
    "hard": ("score", "iou"),
    "soft-linear": ("score", "iou"),
    "soft-gaussian": ("score", "sigma"),
    "matrix": ("score", "sigma"),
    "none": ("score",),
}
# The inputs of a tunable model, by option name.
TUNABLE_INPUTS = {"score": "score_threshold", "iou": "iou_threshold", "sigma": "sigma"}
# The input, (height, width), of a standalone model whose detector takes any size.
SIZE_INPUT = "input_size"
# The input of a model with preprocessing.
FRAME_INPUT = "image"
