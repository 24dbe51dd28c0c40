"""Every choice about the post-processing: the one source of defaults, flags and stored JSON."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationInfo, field_validator

from onnxpost.errors import OnnxpostError
from onnxpost.spec.layouts import LAYOUTS, Layout, LayoutName
from onnxpost.spec.nms_kinds import NMS_KINDS, NmsKind, NmsName
from onnxpost.spec.schema import Schema

MOST_DETECTIONS = 100_000
MOST_CANDIDATES = 10_000_000
# Static Matrix NMS holds the IoU of every pair of its candidates.
MOST_STATIC_CANDIDATES = 10_000
LONGEST_SIDE = 16_384
LARGEST_BATCH = 1024
_LEAST_STD = 0.05  # of pixels from 0 to 1; ncnn and MNN state smaller numbers, as factors
_LARGEST_LEVEL = 65_535
# For these, pydantic would report a failure for each part or form.
_FORMS = {
    "fill": "a grey from 0 to 255, three such values, or mean",
    "size": f"the height and the width, each from 1 to {LONGEST_SIDE}, as in 384,640",
    "classes": "one or more names or numbers from 0, as in person,car or 0,2",
    "class_score": "classes with scores from 0 to below 1, as in person=0.5,car=0.3",
    "batch": f"a number from 1 to {LARGEST_BATCH}, or any",
}

Fraction = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
Grey = Annotated[int, Field(ge=0, le=255)]
Level = Annotated[float, Field(ge=0, le=255)]
PixelFormat = Literal["rgb", "bgr", "rgba", "nv12", "nv21", "grey"]
YUV_FORMATS = ("nv12", "nv21")
Fit = Literal["letterbox", "corner", "stretch", "tight"]


class Options(Schema):
    """Every option of `attach`, with its default, its range and its meaning.

    A head's family may have other defaults. `inspect` shows those that a model was built with.

    >>> onnxpost.Options(nms="soft-gaussian").thresholds
    {'score': 0.25, 'sigma': 0.5}
    """

    # Stored recipes hold every field, so a new one needs a default that changes nothing.
    nms: NmsName = Field(default="hard", description="The kind of suppression.")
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
        default=None, min_length=1, description="The classes to report, as 0,2 or person,car."
    )
    top_k: int | None = Field(
        default=None, ge=1, le=MOST_CANDIDATES, description="The most candidates to suppress among."
    )
    top_k_per: Literal["image", "level", "class"] = Field(
        default="image", description="What the cap on candidates counts within."
    )
    class_score: tuple[tuple[NonNegativeInt, Fraction], ...] = Field(
        default=(), description="Score thresholds of single classes, as person=0.5,car=0.3."
    )
    min_size: float = Field(
        default=0, ge=0, le=1e6, description="Drop boxes with a side shorter than so many pixels."
    )
    plus_one: bool = Field(default=False, description="Inclusive pixels: width = x2 - x1 + 1.")
    layout: LayoutName = Field(default="padded", description="The form of the outputs.")
    tunable: bool = Field(default=False, description="Make the thresholds optional inputs.")
    require_thresholds: bool = Field(
        default=False, description="Make the thresholds inputs that must be fed. Implies --tunable."
    )
    standalone: bool = Field(
        default=False, description="Write only the post-processing, without the detector."
    )
    fuse: bool = Field(
        default=False, description="Compute the detector's last layers only where a score passes."
    )
    static: bool = Field(default=False, description="No shape depends on the data.")

    preprocess: bool = Field(
        default=False, description="Take uint8 frames of any size, and answer in their pixels."
    )
    pixels: PixelFormat = Field(
        default="rgb", description="The channels of the frames that --preprocess takes."
    )
    size: tuple[Side, Side] | None = Field(
        default=None,
        description="The detector's height and width. A fixed export is rewritten for it.",
    )
    batch: Annotated[int, Field(ge=1, le=LARGEST_BATCH)] | Literal["any"] | None = Field(
        default=None, description="Rewrite the detector for this batch size, or for any."
    )
    tile: Annotated[int, Field(ge=32, le=LONGEST_SIDE)] | None = Field(
        default=None, description="Also detect in tiles of this side. Implies --preprocess."
    )
    overlap: float = Field(
        default=0.2, ge=0, le=0.9, description="The fraction by which neighbouring tiles overlap."
    )
    fit: Fit = Field(
        default="letterbox",
        description="Pad a frame on both sides, or right and below; stretch it; or pad it only to "
        "a multiple of the stride.",
    )
    stride: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        default=None, description="--fit tight pads to multiples of this. Default: measured."
    )
    fill: Grey | tuple[Level, Level, Level] | Literal["mean"] = Field(
        default=114, description="The padding: a grey, three values like --mean, or mean."
    )
    channels: Literal["rgb", "bgr"] = Field(
        default="rgb", description="The channel order that the detector takes."
    )
    mean: tuple[float, float, float] = Field(
        default=(0.0, 0.0, 0.0),
        description="Subtracted from pixels, in the detector's order: as 123.675 or as 0.485.",
    )
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = Field(
        default=(255.0, 255.0, 255.0), description="What those values are then divided by."
    )

    @field_validator("class_score", mode="before")
    @classmethod
    def _as_pairs(cls, scores: Any) -> Any:
        return tuple(scores.items()) if isinstance(scores, Mapping) else scores

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_for_all_channels(cls, values: Any) -> Any:
        values = [values] if isinstance(values, int | float) else values
        return values * 3 if isinstance(values, list | tuple) and len(values) == 1 else values

    @field_validator(*_FORMS, mode="wrap")
    @classmethod
    def _check_form(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        single = info.field_name == "fill" and isinstance(value, list | tuple) and len(value) == 1
        try:
            return validate(value[0] if single else value)
        except ValueError:
            raise ValueError(f"give {_FORMS[str(info.field_name)]}") from None

    @classmethod
    def choose(cls, choices: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        """The user's `choices` over a family's `defaults`, completed and checked as a whole."""
        options = cls.parse({**(defaults or {}), **in_pixel_units(choices)})
        options = options.replace(
            tunable=options.tunable or options.require_thresholds,
            preprocess=options.preprocess or options.tile is not None,
            class_score=sorted(options.class_score),
        )
        # Even a detector that needs no NMS finds an object again in the next tile.
        if options.tile and options.nms == "none" and "nms" not in choices:
            options = options.replace(nms="hard")
        if conflict := options._conflict():
            raise OnnxpostError(conflict)
        return options

    def _conflict(self) -> str | None:
        if self.static and self.nms_kind.algorithm == "matrix" and self.top_k is None:
            return (
                "--static Matrix NMS compares a fixed number of candidates, and loses any beyond "
                "it: choose that number, as in --top-k 1000, or use another kind of NMS"
            )
        for name, reason in self.output_layout.conflicts.items():
            if getattr(self, name):
                return reason
        if self.top_k is None and self.top_k_per != "image":
            return f"--top-k-per {self.top_k_per} says what --top-k counts within: add --top-k N"
        if len(dict(self.class_score)) < len(self.class_score):
            return "--class-score names a class twice: give each one threshold"
        if self.preprocess and self.standalone:
            return "--preprocess goes before the detector, which --standalone leaves out: drop one"
        if self.fuse and self.standalone:
            return "--fuse rewrites the detector, which --standalone leaves out: drop one"
        if self.fuse and self.static:
            return "--fuse works on the anchors that pass, whose number --static forbids: drop one"
        if self.tile and self.static:
            return "--tile runs a number of tiles that follows the frame, unlike --static: drop one"
        if self.tile and self.nms == "none":
            return "--tile finds objects in several tiles, and needs NMS to merge them: drop --nms"
        if self.tile and self.batch not in (None, 1):
            return "--tile takes one frame at a time: leave out --batch"
        if self.tile and self.tile % 2 and self.pixels in YUV_FORMATS:
            return f"{self.pixels} frames are cut at even pixels: give an even --tile"
        if self.pixels != "rgb" and not self.preprocess:
            return (
                "--pixels describes the frames that --preprocess takes: add it, or use --channels"
            )
        return None

    @property
    def fill_colour(self) -> tuple[float, float, float]:
        """The padding, from 0 to 255, in the detector's channel order."""
        if isinstance(self.fill, int):
            return self.fill, self.fill, self.fill
        return self.mean if self.fill == "mean" else self.fill

    @property
    def nms_kind(self) -> NmsKind:
        return NMS_KINDS[self.nms]

    @property
    def output_layout(self) -> Layout:
        return LAYOUTS[self.layout]

    @property
    def thresholds(self) -> dict[str, float]:
        """The thresholds that this kind of NMS reads, by option name."""
        return {name: getattr(self, name) for name in self.nms_kind.thresholds}

    @property
    def reserved_names(self) -> list[str]:
        """The names of our inputs and outputs, which no tensor of the detector may keep."""
        names = [*self.output_layout.outputs, *self.output_layout.optional]
        if self.preprocess:
            names.append(FRAME_INPUT)
        if self.tunable:
            names += TUNABLE_INPUTS.values()
        return names


def in_pixel_units(choices: Mapping[str, Any]) -> dict[str, Any]:
    """The choices, with a `mean`, `std` or `fill` for pixels from 0 to 1 restated for 0 to 255."""
    given = Options.parse(
        {name: choices[name] for name in ("mean", "std", "fill") if name in choices}
    )
    largest_mean, largest_std = max(map(abs, given.mean)), max(given.std)
    if largest_std < _LEAST_STD:
        divisors = ",".join(f"{1 / factor:.4g}" for factor in given.std)
        raise OnnxpostError(f"--std divides, and yours looks like a factor: give --std {divisors}")
    if min(given.std) < _LEAST_STD or max(largest_mean, largest_std) > _LARGEST_LEVEL:
        raise OnnxpostError(
            f"--mean and --std are pixel values: give at most {_LARGEST_LEVEL:,}, and a --std of "
            f"at least {_LEAST_STD}"
        )
    if largest_std < 1 < largest_mean:
        divisors = ",".join(f"{255 * value:.5g}" for value in given.std)
        raise OnnxpostError(
            f"--mean is for pixels from 0 to 255, and --std for 0 to 1: give --std {divisors}"
        )
    small_mean = 0 < largest_mean < 1
    fractions = {
        "mean": small_mean,
        "std": largest_std < 1 or (small_mean and largest_std == 1),
        "fill": isinstance(given.fill, tuple) and 0 < max(given.fill) < 1,
    }
    return dict(choices) | {
        name: [round(255 * value, 6) for value in getattr(given, name)]
        for name, is_fraction in fractions.items()
        if is_fraction
    }


def flag_of(name: str) -> str:
    """An option as the command line spells it."""
    return f"--{name.replace('_', '-')}"


# The flags that turn a switch off.
OPPOSITES = {"multi_label": "--best-class", "agnostic": "--per-class"}
# The inputs of a tunable model, by option name.
TUNABLE_INPUTS = {"score": "score_threshold", "iou": "iou_threshold", "sigma": "sigma"}
# The input, (height, width), of a standalone model whose detector takes any size.
SIZE_INPUT = "input_size"
# The input of a model with preprocessing.
FRAME_INPUT = "image"
