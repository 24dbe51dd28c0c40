"""How a photo becomes a detector's input, and what is known of that before any experiment."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.heads.facts import Facts, ImageSize
from onnxpost.heads.families import CAFFE_MEAN, HEADS, IMAGENET_MEAN, IMAGENET_STD, traits_of
from onnxpost.heads.parts import Part
from onnxpost.heads.readings import Reading
from onnxpost.heads.tuning import FILTER_NORM, NEAR
from onnxpost.heads.verdict import Basis
from onnxpost.model.probe import Probe
from onnxpost.reference.arrays import Array
from onnxpost.spec.options import Options
from onnxpost.utils.files import files_among, read_text

# The parts of a preparation that are reported, and their options.
PARTS = {
    "pixels": ("channels", "mean", "std"),
    "fit": ("fit", "fill", "stride", "interpolation", "rounding"),
    "size": ("size",),
}
_PILLOW_FILTERS = {1: "pillow-lanczos", 2: "pillow-bilinear", 3: "pillow-bicubic"}


class Preparation(NamedTuple):
    """The options that turn a photo into the input.

    >>> Preparation.of({"channels": "bgr"}).describe("pixels")
    'BGR / 255'
    """

    channels: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fit: str
    fill: Any
    stride: int | None
    interpolation: str
    rounding: str
    size: ImageSize | None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Preparation":
        parsed = Options.parse({key: options[key] for key in cls._fields if key in options})
        return cls(*(getattr(parsed, key) for key in cls._fields))

    def part(self, name: str) -> dict[str, Any]:
        return {key: getattr(self, key) for key in PARTS[name]}

    def describe(self, part: str) -> str:
        if part == "size":
            height, width = self.size or "??"
            return f"{width}×{height}" if width == height else f"{height} high and {width} wide"
        if part == "fit":
            text = f"{self.fit} with {self.interpolation}".removesuffix(" with bilinear")
            return text + ", rounded down" * (self.rounding == "down")
        numbers = (each[:1] if len({*each}) == 1 else each for each in (self.mean, self.std))
        mean, std = (",".join(f"{n:g}" for n in each) for each in numbers)
        text = self.channels.upper() if mean == "0" else f"{self.channels.upper()} - {mean}"
        if std == "1":
            return f"{text} from 0 to 255" if mean == "0" else text
        return f"{text} / {std}" if mean == "0" else f"({text}) / {std}"

    @property
    def range(self) -> Array:
        """What black and white become, averaged over the channels."""
        return np.asarray(((np.array([[0], [255]]) - self.mean) / self.std).mean(1))

    def in_order(self, channels: str) -> "Preparation":
        """With this channel order. Each colour keeps its mean and its std."""
        step = 1 if channels == self.channels else -1
        return self._replace(channels=channels, mean=self.mean[::step], std=self.std[::step])

    def swapped(self) -> "Preparation":
        return self.in_order("bgr" if self.channels == "rgb" else "rgb")

    def rescaled(self, others: Iterable["Preparation"]) -> list["Preparation"]:
        """With the mean and the std of each of the others, where those are really different."""
        scaled = (self._replace(**each.in_order(self.channels).part("pixels")) for each in others)
        return [each for each in dict.fromkeys(scaled) if not _alike(each.range, self.range)]

    def agrees_with(self, other: "Preparation", part: str) -> bool:
        """Whether the two are the same in a part, but for what hardly changes any detection."""
        if part == "pixels":
            return self.channels == other.channels and _alike(self.range, other.range)
        return bool(getattr(self, part) == getattr(other, part))


_RGB = [(0, 255), (IMAGENET_MEAN, IMAGENET_STD), (127.5, 127.5)]
_USUAL = [Preparation.of({"mean": mean, "std": std}) for mean, std in _RGB]
_USUAL += [Preparation.of({"channels": "bgr", "mean": m, "std": 1}) for m in (0, CAFFE_MEAN)]
SCALINGS = [*_USUAL, Preparation.of({"mean": 128})]  # only photos can show the last


def _alike(a: Array, b: Array) -> bool:
    return bool(abs(a - b).max() < NEAR / 2 * (b[1] - b[0]))


class Assumption(NamedTuple):
    """The likeliest preparation, and what each of its parts rests on."""

    preparation: Preparation
    bases: dict[str, Basis]
    rivals: list[Preparation]  # the other pixels that it may as well take
    given: dict[str, Any]  # the options that the user chose, and which no evidence changes

    def shares(self, other: Preparation) -> int:
        """The number of options in which the other is as was assumed."""
        return sum(a == b for a, b in zip(self.preparation, other, strict=True))


def assume(reading: Reading, probe: Probe, given: Part, stated: dict[str, Part]) -> Assumption:
    """The user's options rule over those `stated` by each source, and those over the makers'."""
    facts, image = reading.facts, probe.image
    if image is None or not facts.image_sizes:
        return Assumption(SCALINGS[0], {}, [], {})
    makers = reading.makers or (HEADS["yolov8"] if facts.from_ultralytics else None)
    own = reading.head.defaults if reading.fixed else {}
    options = {"size": image.size, **(makers or reading.nearest).defaults, **own}
    usual = Basis("convention", f"as {makers.name} has it") if makers else Basis("guess", "")
    bases, traits = dict.fromkeys(PARTS, usual), traits_of(makers or reading.nearest)
    options |= (facts.has_wide_first_filters and traits.borrowed_scaling) or {}
    if traits.unpadded_size and not image.fixed_size:
        stride = 1 if probe.least_stride == 1 else None
        options |= {"fit": "tight", "fill": "mean", "stride": stride, "size": traits.unpadded_size}
    elif traits.unpadded_size and image.ignores_padding:
        options |= {"fit": "corner", "fill": "mean"}

    def state(basis: Basis, keys: Mapping[str, Any]) -> None:
        options.update(keys)
        leading = {"pixels": {"mean", "std"}, "fit": {"fit"}, "size": {"size"}}
        bases.update({part: basis for part in PARTS if leading[part] & keys.keys()})

    if facts.from_ultralytics and not any(Preparation.of(options).mean):
        keys = {"std": 255, "fit": Preparation.of(options).fit}
        state(Basis("stated", "by Ultralytics' metadata"), keys)
        stated = {}
    for source, keys in stated.items():
        state(Basis("stated", f"by {source}"), keys)
    if image.fixed_size or facts.stated_size:
        source = "by its input" if image.fixed_size else "by the metadata key imgsz"
        state(Basis("stated", source), {"size": image.size})

    start, rivals = Preparation.of(options | image.scaling), []
    integers = [start], "since the input takes integers"
    allowed, source = integers if image.scaling else _allowed_scalings(start, facts)
    if source and len(allowed) == 1:
        start, bases["pixels"] = allowed[0], Basis("stated", source)
    elif bases["pixels"].kind != "stated" and not (makers and start in allowed):
        (start, *rivals), bases["pixels"] = allowed, Basis("guess", "")
        if makers is not reading.nearest:  # its marks were a coincidence
            bases |= {part: Basis("guess", "") for part in PARTS if bases[part] is usual}
        rivals += [] if image.grey else [start.swapped()]

    options = start.in_order(given.get("channels", start.channels))._asdict()
    keys = {key: given[key] for key in Preparation._fields if key in given}
    state(Basis("given", ""), keys)
    chosen = Preparation.of(options)
    ruling = {*keys, *PARTS["pixels"] * (bases["pixels"].kind == "given")}
    # The detector itself is rewritten for another size, and is examined at its own.
    start = chosen._replace(size=image.size) if image.fixed_size else chosen
    return Assumption(start, bases, rivals, {key: getattr(chosen, key) for key in ruling})


def _allowed_scalings(own: Preparation, facts: Facts) -> tuple[list[Preparation], str]:
    """Those that the first nodes and the first weights allow, and what states them, if any does."""
    scalings, (gain, bias) = [own, *own.rescaled(_USUAL)], facts.input_scaling
    usual = [each.range for each in _USUAL]
    completed = [p for p in scalings if any(_alike(p.range * gain + bias, each) for each in usual)]
    if completed and max(abs(gain - 1), abs(bias)) > NEAR:
        return completed, "since the graph scales its input itself"
    norm = (facts.filter_norm or FILTER_NORM) * abs(gain)
    if norm < FILTER_NORM / 2 or norm > FILTER_NORM * 2:
        scalings = [each for each in scalings if (max(each.std) == 1) == (norm < FILTER_NORM)]
        if own not in scalings:  # unscaled pixels are mostly BGR, and scaled ones RGB
            scalings = [each.in_order("bgr" if norm < FILTER_NORM else "rgb") for each in scalings]
    return scalings, ""


def options_beside(model: object) -> dict[str, Any]:
    """What Hugging Face's preprocessor_config.json states, beside the model or above `onnx/`."""
    if not isinstance(model, str | os.PathLike):
        return {}
    folder = Path(model).absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    if not (paths := files_among(*(each / "preprocessor_config.json" for each in folders))):
        return {}
    try:
        options = _hugging_face_options(json.loads(read_text(paths[0])))
        return {key: value for key, value in Options.parse(options) if key in options}
    except (ValueError, TypeError, AttributeError, KeyError, ArithmeticError) as error:
        raise OnnxpostError(f"cannot read {paths[0]} ({error}): correct it, or move it") from None


def _hugging_face_options(config: dict[str, Any]) -> dict[str, Any]:
    unit = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    scaling = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0, 1)
    mean, std = (np.round(np.multiply(each, unit), 3).tolist() for each in scaling)
    options, size = {"channels": "rgb", "mean": mean, "std": std}, config.get("size") or {}
    if interpolation := _PILLOW_FILTERS.get(config.get("resample", 0)):
        options["interpolation"] = interpolation
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if "height" in size:
        # OWLv2 pads to a square first, with half of white. Others pad only to a batch's size.
        pads = config.get("do_pad") and config.get("image_processor_type", "").startswith("Owlv2")
        fit = {"fit": "corner", "fill": 128} if pads else {"fit": "stretch"}
        return options | fit | {"size": (size["height"], size["width"])}
    if "max_height" in size:
        return options | {"size": (size["max_height"], size["max_width"])}
    if longest := size.get("longest_edge"):
        return options | {"size": (size.get("shortest_edge", longest), longest)}
    return options
