"""How a photo becomes a detector's input, and what is known of that before any experiment."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxpost.heads.facts import Facts, trained_on_0_to_1
from onnxpost.heads.families import CAFFE_MEAN, HEADS, IMAGENET_MEAN, IMAGENET_STD, traits_of
from onnxpost.heads.pictures import ImageSize
from onnxpost.heads.readings import Reading
from onnxpost.heads.tuning import FILTER_NORM, NEAR
from onnxpost.heads.verdict import Basis
from onnxpost.model.probe import Probe
from onnxpost.reference.arrays import Array
from onnxpost.spec.options import Options

# The parts of a preparation that are reported, and their options.
PARTS = {"pixels": ("channels", "mean", "std"), "fit": ("fit", "fill", "stride"), "size": ("size",)}
_ODD_SIZE = (225, 161)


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
    size: ImageSize | None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Preparation":
        parsed = Options.parse({key: options[key] for key in cls._fields if key in options})
        return cls(*(getattr(parsed, key) for key in cls._fields))

    def part(self, name: str) -> dict[str, Any]:
        return {key: getattr(self, key) for key in PARTS[name]}

    def describe(self, part: str) -> str:
        if part != "pixels":
            return self.fit if part == "fit" else "{1}×{0}".format(*self.size or "??")
        mean, std = (
            ",".join(f"{n:g}" for n in (each[:1] if len({*each}) == 1 else each))
            for each in (self.mean, self.std)
        )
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

    def scaled_like(self, other: "Preparation") -> "Preparation":
        return self._replace(**other.in_order(self.channels).part("pixels"))

    def agrees_with(self, other: "Preparation", part: str) -> bool:
        """Whether the two are the same in a part, but for what hardly changes any detection."""
        if part == "pixels":
            return self.channels == other.channels and _alike(self.range, other.range)
        return bool(getattr(self, part) == getattr(other, part))


SCALINGS = [
    Preparation.of({"channels": channels, "mean": mean, "std": std})
    for channels, mean, std in [
        ("rgb", 0, 255),
        ("rgb", IMAGENET_MEAN, IMAGENET_STD),
        ("rgb", 127.5, 127.5),
        ("bgr", 0, 1),
        ("bgr", CAFFE_MEAN, 1),
    ]
]


def _alike(a: Array, b: Array) -> bool:
    return bool(abs(a - b).max() < NEAR / 2 * (b[1] - b[0]))


class Assumption(NamedTuple):
    """The likeliest preparation, and what each of its parts rests on."""

    preparation: Preparation
    bases: dict[str, Basis]
    rivals: list[Preparation]  # the other pixels that it may as well take


def assume(
    reading: Reading, probe: Probe, given: Mapping[str, Any], beside: Mapping[str, Any]
) -> Assumption:
    """The user's options rule over what the file and the files `beside` it state, and those rule
    over the convention of the detector's makers.
    """
    facts, image = reading.facts, probe.image
    assert image is not None
    makers = reading.makers or (HEADS["yolov8"] if facts.from_ultralytics else None)
    own = reading.head.defaults if reading.fixed else {}
    options = {"size": image.size, **(makers or reading.nearest).defaults, **own}
    usual = Basis("convention", f"as {makers.name} has it") if makers else Basis("guess", "")
    bases, traits = dict.fromkeys(PARTS, usual), traits_of(makers or reading.nearest)
    options |= (facts.has_wide_first_filters and traits.borrowed_scaling) or {}
    if traits.unpadded_size and not image.fixed_size:
        stride = 1 if probe.runs_at(_ODD_SIZE) else None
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
    elif beside:
        state(Basis("stated", "by preprocessor_config.json, beside the model"), beside)
    if image.fixed_size or facts.stated_size:
        source = "by its input" if image.fixed_size else "by the metadata key imgsz"
        state(Basis("stated", source), {"size": image.size})

    start, rivals = Preparation.of(options | image.scaling), []
    allowed, source = _allowed_scalings(start, probe, facts)
    if source and len(allowed) == 1:
        start, bases["pixels"] = allowed[0], Basis("stated", source)
    elif bases["pixels"].kind != "stated" and not (makers and start in allowed):
        (start, *rivals), bases["pixels"] = allowed, Basis("guess", "")
        if makers is not reading.nearest:  # its marks were a coincidence
            bases |= {part: Basis("guess", "") for part in PARTS if bases[part] is usual}
        rivals += [] if image.grey else [start.swapped()]

    options = start.in_order(given.get("channels", start.channels))._asdict()
    # The detector itself is rewritten for another size, and is examined at its own.
    keys = {key: value for key, value in given.items() if key != "size" or not image.fixed_size}
    state(Basis("given", ""), {key: keys[key] for key in Preparation._fields if key in keys})
    return Assumption(Preparation.of(options), bases, rivals)


def _allowed_scalings(
    own: Preparation, probe: Probe, facts: Facts
) -> tuple[list[Preparation], str]:
    """Those that the input's type, the first nodes and the first weights allow, and which did."""
    if probe.image and probe.image.scaling:
        return [own], "since the input takes integers"
    scalings = [
        own,
        *(own.scaled_like(each) for each in SCALINGS if not _alike(each.range, own.range)),
    ]
    gain, bias = facts.input_scaling
    completed = [
        p for p in scalings if any(_alike(p.range * gain + bias, u.range) for u in SCALINGS)
    ]
    if completed and max(abs(gain - 1), abs(bias)) > NEAR:
        return completed, "since the graph scales its input itself"
    norm = (facts.filter_norm or FILTER_NORM) * abs(gain)
    if norm < FILTER_NORM / 2 or norm > FILTER_NORM * 2:
        scalings = [each for each in scalings if (max(each.std) == 1) == (norm < FILTER_NORM)]
        if own not in scalings:  # unscaled pixels are mostly BGR, and scaled ones RGB
            scalings = [each.in_order("bgr" if norm < FILTER_NORM else "rgb") for each in scalings]
    if facts.is_network and not facts.from_ultralytics and trained_on_0_to_1(probe):
        scalings = [each for each in scalings if not any(each.mean)]
    return scalings, ""
