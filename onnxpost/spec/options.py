"""Every choice about the post-processing: the one source of defaults, flags and stored JSON."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationInfo, field_validator

from onnxpost.errors import OnnxpostError
from onnxpost.spec.conflicts import conflicts
from onnxpost.spec.layouts import LAYOUTS, Layout, LayoutName
from onnxpost.spec.nms_kinds import NMS_KINDS, NmsKind, NmsName
from onnxpost.spec.pixels import Camera, PixelFormat, YuvStandard
from onnxpost.spec.schema import Schema, given, split_list

MOST_DETECTIONS = 100_000
MOST_CANDIDATES = 10_000_000
LONGEST_SIDE = 16_384
LARGEST_BATCH = 1024
_LEAST_STD = 0.05  # of pixels from 0 to 1; ncnn and MNN state smaller numbers, as factors
_LARGEST_LEVEL = 65_535
# For these, pydantic would report a failure for each part or form.
_FORMS = {
    "fill": "a grey from 0 to 255, three such values, or mean",
    "size": f"the height and the width, each from 1 to {LONGEST_SIDE}, as in 384,640",
    "frame": f"the height and the width, each from 1 to {LONGEST_SIDE}, as in 1080,1920",
    "rotate": "90, 180 or 270",
    "classes": "one or more names or numbers from 0, as in person,car or 0,2",
    "class_score": "classes with scores from 0 to below 1, as in person=0.5,car=0.3",
    "batch": f"a number from 1 to {LARGEST_BATCH}, or any",
}
_LISTS = ("size", "frame", "fill", "mean", "std")

Fraction = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
Batch = Annotated[int, Field(ge=1, le=LARGEST_BATCH)]
Grey = Annotated[int, Field(ge=0, le=255)]
Level = Annotated[float, Field(ge=0, le=255)]
Fit = Literal["letterbox", "corner", "stretch", "tight", "native"]
Interpolation = Literal[
    "bilinear", "area", "bicubic", "pillow-bilinear", "pillow-bicubic", "pillow-lanczos"
]
# What an option is about. "scaling" and "fit" together say how the detector takes an image.
Role = Literal[
    "threshold", "nms", "classes", "scaling", "fit", "frames", "device", "speed", "ports"
]


def _option(role: Role, default: Any, is_new: bool = False, **limits: Any) -> Any:
    exclude_if = (lambda value: value == default) if is_new else None
    return Field(default, json_schema_extra={"role": role}, exclude_if=exclude_if, **limits)


class Options(Schema, use_attribute_docstrings=True):
    """Every option of `attach`, with its default, its range and its meaning.

    A head's family may have other defaults. `inspect` shows those that a model was built with.

    >>> onnxpost.Options(nms="soft-gaussian").thresholds
    {'score': 0.25, 'sigma': 0.5}
    """

    # A new field needs a default that changes nothing, and `is_new`, which keeps this default
    # out of recipes, which users' snapshots show.
    score: Fraction = _option("threshold", 0.25)
    """A detection scores above this fraction, as 0.25."""
    iou: float = _option("threshold", 0.7, ge=0, le=1)
    """Overlap above this fraction, as 0.45, suppresses."""
    sigma: float = _option("threshold", 0.5, ge=1e-6, le=1e6)
    """The Gaussian weight is exp(-IoU²/sigma)."""
    max_det: int = _option("threshold", 300, ge=1, le=MOST_DETECTIONS)
    """The most detections in an image."""

    nms: NmsName = _option("nms", "hard")
    """The kind of suppression."""
    multi_label: bool = _option("nms", False)
    """Every class above the threshold, or each anchor's best."""
    agnostic: bool = _option("nms", False)
    """Boxes suppress those of any class, or only of their own."""
    top_k: int | None = _option("nms", None, ge=1, le=MOST_CANDIDATES)
    """The most candidates to suppress among."""
    top_k_per: Literal["image", "level", "class"] = _option("nms", "image")
    """What the cap on candidates counts within."""
    plus_one: bool = _option("nms", False)
    """Inclusive pixels: width = x2 - x1 + 1."""

    classes: tuple[NonNegativeInt, ...] | None = _option("classes", None, min_length=1)
    """The classes to report, as 0,2 or person,car."""
    class_score: tuple[tuple[NonNegativeInt, Fraction], ...] = _option("classes", ())
    """Score thresholds of single classes, as person=0.5,car=0.3."""
    min_size: float = _option("classes", 0, ge=0, le=1e6)
    """Drop boxes with a side shorter than so many pixels."""

    layout: LayoutName = _option("ports", "padded")
    """The form of the outputs."""
    tunable: bool = _option("ports", False)
    """Make the thresholds optional inputs."""
    require_thresholds: bool = _option("ports", False)
    """Make the thresholds inputs that must be fed. Implies --tunable."""
    standalone: bool = _option("ports", False)
    """Write only the post-processing, without the detector."""

    portable: bool = _option("device", False)
    """Fixed shapes and no control flow, for NPUs and converters. Needs --top-k."""
    static: bool = _option("device", False)
    """No shape depends on the data, for OpenCV."""
    batch: Batch | Literal["any"] | None = _option("device", None)
    """Rewrite the detector for this batch size, or for any."""
    fuse: bool = _option("speed", False)
    """Compute the detector's last layers only where a score passes."""
    int8: bool = _option("speed", False)
    """Quantise the detector, calibrated and checked on the photos of --images."""

    preprocess: bool = _option("frames", False)
    """Take uint8 frames of any size, and answer in their pixels."""
    frame: tuple[Side, Side] | None = _option("frames", None)
    """Take frames of this one height and width. Implies --preprocess."""
    pixels: PixelFormat = _option("frames", "rgb")
    """The format of the frames."""
    yuv: YuvStandard = _option("frames", "bt601")
    """The colours of YUV frames. Default: jfif for nv21, else bt601."""
    pitch: int | None = _option("frames", None, ge=1, le=8 * LONGEST_SIDE)
    """With --frame: the bytes in a padded row."""
    rotate: Annotated[int, Field(ge=0, le=270, multiple_of=90)] = _option("frames", 0)
    """Turn each frame clockwise by so many degrees, and answer upright."""
    tile: Annotated[int, Field(ge=32, le=LONGEST_SIDE)] | None = _option("frames", None)
    """Also detect in tiles of this side. Implies --preprocess."""
    overlap: float = _option("frames", 0.2, ge=0, le=0.9)
    """The fraction by which neighbouring tiles overlap."""

    size: tuple[Side, Side] | None = _option("fit", None)
    """The detector's height and width. A fixed export is rewritten for it."""
    fit: Fit = _option("fit", "letterbox")
    """Scale a frame and pad it on both sides, or right and below; or stretch it. tight pads only to
    a multiple of the stride, and native does that without scaling."""
    stride: Annotated[int, Field(ge=1, le=1024)] | None = _option("fit", None)
    """--fit tight and native pad to multiples of this. Default: measured."""
    fill: Grey | tuple[Level, Level, Level] | Literal["mean"] = _option("fit", 114)
    """The padding: a grey, three values like --mean, or mean."""
    rounding: Literal["nearest", "down"] = _option("fit", "nearest", is_new=True)
    """How the sides of a scaled frame become whole pixels: as by round() or by int()."""
    interpolation: Interpolation = _option("fit", "bilinear", is_new=True)
    """How a frame is resized: as by OpenCV's filter of that name, or by Pillow's."""

    channels: Literal["rgb", "bgr"] = _option("scaling", "rgb")
    """The channel order that the detector takes."""
    mean: tuple[float, float, float] = _option("scaling", (0.0, 0.0, 0.0))
    """Subtracted from pixels, in the detector's order: as 123.675 or as 0.485."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = _option("scaling", (255.0,) * 3)
    """What those values are then divided by."""

    @classmethod
    def with_role(cls, *roles: Role) -> tuple[str, ...]:
        """The names of the options that have one of these roles."""
        extras, fields = [{"role": role} for role in roles], cls.model_fields
        return tuple(name for name in fields if fields[name].json_schema_extra in extras)

    @field_validator("*", mode="wrap")
    @classmethod
    def _as_typed(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        """A value as a flag, a file or a keyword spells it."""
        name = str(info.field_name)
        if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
            raise ValueError("this is not a switch: give it a value")
        if name in _LISTS and isinstance(value, str | int | float):
            value = split_list(value) if isinstance(value, str) else [value]
        if name in _LISTS and isinstance(value, list | tuple) and len(value) == 1:
            value = value[0] if name == "fill" else value * 3 if name in ("mean", "std") else value
        value = tuple(value.items()) if isinstance(value, Mapping) else value
        try:
            return validate("grey" if name == "pixels" and value == "gray" else value)
        except ValueError:
            if name not in _FORMS:
                raise
            raise ValueError(f"give {_FORMS[name]}") from None

    @classmethod
    def choose(cls, choices: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        """The user's `choices` over a family's `defaults`, completed and checked as a whole."""
        options = cls.parse({**(defaults or {}), **in_pixel_units(choices)})
        options = options.replace(
            tunable=options.tunable or options.require_thresholds,
            preprocess=options.preprocess or bool(options.tile or options.frame),
            class_score=sorted(options.class_score),
        )
        if options.fit == "native" and "size" not in choices:
            options = options.replace(size=None)
        if options.pixels == "nv21" and "yuv" not in choices:  # as Android delivers it
            options = options.replace(yuv="jfif")
        # Even a detector that needs no NMS finds an object again in the next tile.
        if options.tile and options.nms == "none" and "nms" not in choices:
            options = options.replace(nms="hard")
        if conflict := next(conflicts(options), None):
            raise OnnxpostError(conflict)
        return options

    @property
    def fixed_shapes(self) -> bool:
        """Whether no shape may depend on the data."""
        return self.static or self.portable

    @property
    def follows_frame(self) -> bool:
        """Whether the size of the detector's input changes with that of the frame."""
        return self.fit in ("tight", "native")

    @property
    def feeds_bytes(self) -> bool:
        """Whether resized frames are rounded to bytes, which an int8 detector reads as they are."""
        same_for_all = isinstance(self.fill, int) and len({*self.std}) == 1
        return self.int8 and self.fuse and same_for_all and not any(self.mean)

    @property
    def for_photos(self) -> Self:
        """Only the options that say how the detector takes an image."""
        return self.parse({name: getattr(self, name) for name in self.with_role("scaling", "fit")})

    @property
    def of_a_tile(self) -> Self:
        """The options of the model that `--tile` runs on each window of a frame."""
        return self.replace(layout="padded", frame=None, pitch=None) if self.tile else self

    @property
    def camera(self) -> Camera:
        return Camera(self.pixels, self.yuv, self.frame, self.pitch, self.rotate)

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
        if self.portable:
            names.append(COMPLETE_OUTPUT)
        if self.preprocess:
            names.append(FRAME_INPUT)
        if self.tunable:
            names += TUNABLE_INPUTS.values()
        return names


def in_pixel_units(choices: Mapping[str, Any]) -> dict[str, Any]:
    """The choices, with a `mean`, `std` or `fill` for pixels from 0 to 1 restated for 0 to 255."""
    stated = {name: choices[name] for name in ("mean", "std", "fill") if name in choices}
    typed = Options.parse(stated)
    largest_mean, largest_std = max(map(abs, typed.mean)), max(typed.std)
    if largest_std < _LEAST_STD:
        divisors = ",".join(f"{1 / factor:.4g}" for factor in typed.std)
        raise OnnxpostError(f"--std divides, and yours looks like a factor: give --std {divisors}")
    if min(typed.std) < _LEAST_STD or max(largest_mean, largest_std) > _LARGEST_LEVEL:
        raise OnnxpostError(
            f"--mean and --std are pixel values: give at most {_LARGEST_LEVEL:,}, and a --std of "
            f"at least {_LEAST_STD}"
        )
    if largest_std < 1 < largest_mean:
        divisors = ",".join(f"{255 * value:.5g}" for value in typed.std)
        cause = "--mean is for pixels from 0 to 255, and --std for 0 to 1"
        raise OnnxpostError(f"{cause}: give --std {divisors}")
    small_mean = 0 < largest_mean < 1
    fractions = {
        "mean": small_mean,
        "std": largest_std < 1 or (small_mean and largest_std == 1),
        "fill": isinstance(typed.fill, tuple) and 0 < max(typed.fill) < 1,
    }
    small = {name: getattr(typed, name) for name, is_fraction in fractions.items() if is_fraction}
    return dict(choices) | {name: [round(255 * x, 6) for x in small[name]] for name in small}


def flag_of(name: str) -> str:
    """An option as the command line spells it."""
    return f"--{name.replace('_', '-')}"


def as_flags(choices: Mapping[str, Any]) -> list[str]:
    """The words that make these choices on the command line."""
    words = []
    for name, value in given(choices).items():
        if value is True:
            words.append(flag_of(name))
        elif value is not False:
            words += [flag_of(name), spelled_value(value)]
        elif name in OPPOSITES:
            words.append(OPPOSITES[name])
    return words


def spelled_value(value: Any, separator: str = ",") -> str:
    """A number, a list such as `1,2`, or pairs such as `0=0.5,2=0.3`."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return separator.join(spelled_value(each, "=") for each in value)
    return f"{value:.10g}" if isinstance(value, float) else str(value)


# The flags that turn a switch off.
OPPOSITES = {"multi_label": "--best-class", "agnostic": "--per-class"}
# The inputs of a tunable model, by option name.
TUNABLE_INPUTS = {"score": "score_threshold", "iou": "iou_threshold", "sigma": "sigma"}
# The input, (height, width), of a standalone model whose detector takes any size.
SIZE_INPUT = "input_size"
# The input of a model with preprocessing.
FRAME_INPUT = "image"
# The last output of a portable model.
COMPLETE_OUTPUT = "complete"
