"""The ways to scale and order an image's channels that are worth trying on a detector."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxpost.heads.facts import Facts
from onnxpost.heads.families import CAFFE_MEAN, IMAGENET_MEAN, IMAGENET_STD
from onnxpost.model.interface import ImageInput
from onnxpost.reference.arrays import Array
from onnxpost.spec.options import Options
from onnxpost.utils.images import Pixels

# First filters with a smaller norm were trained on values up to 255, and with a larger one not.
_SMALL_NORM, _LARGE_NORM = 0.06, 0.2
KEYS = ("channels", "mean", "std")


class Preparation(NamedTuple):
    """The options `channels`, `mean` and `std`.

    >>> str(Preparation("bgr", (0, 0, 0), (255, 255, 255)))
    'BGR / 255'
    """

    channels: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Preparation":
        parsed = Options.parse({key: options[key] for key in KEYS if key in options})
        return cls(parsed.channels, parsed.mean, parsed.std)

    def __call__(self, pixels: Pixels) -> Array:
        ordered = pixels[..., ::-1] if self.channels == "bgr" else pixels
        return (ordered - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def __str__(self) -> str:
        mean, std = (
            ",".join(f"{n:g}" for n in (each[:1] if len({*each}) == 1 else each))
            for each in self[1:]
        )
        text = self.channels.upper() if mean == "0" else f"{self.channels.upper()} - {mean}"
        if std == "1":
            return f"{text} from 0 to 255" if mean == "0" else text
        return f"{text} / {std}" if mean == "0" else f"({text}) / {std}"

    @property
    def range(self) -> Array:
        """What black and white become, averaged over the channels."""
        return np.asarray(((np.array([[0], [255]]) - self.mean) / self.std).mean(1))

    def swapped(self) -> "Preparation":
        """With the other channel order."""
        return Preparation(
            "rgb" if self.channels == "bgr" else "bgr", self.mean[::-1], self.std[::-1]
        )

    def scales_like(self, other: "Preparation") -> bool:
        return _alike(self.range, other.range)


_USUAL = [
    Preparation("rgb", (0,) * 3, (255,) * 3),
    Preparation("rgb", IMAGENET_MEAN, IMAGENET_STD),
    Preparation("rgb", (127.5,) * 3, (127.5,) * 3),
    Preparation("bgr", (0,) * 3, (1,) * 3),
    Preparation("bgr", CAFFE_MEAN, (1,) * 3),
]


def _alike(a: Array, b: Array) -> bool:
    return bool(abs(a - b).max() < 0.06 * (b[1] - b[0]))


class Candidates(NamedTuple):
    preparations: list[Preparation]  # the likeliest first
    source: str  # where the first one comes from
    stated: bool  # the file or the user settles the scaling, so that it needs no test


def candidates(
    name: str,
    defaults: Mapping[str, Any],
    choices: Mapping[str, Any],
    image: ImageInput,
    facts: Facts,
) -> Candidates:
    """What to try on a detector whose head has these `defaults`. The user's `choices` rule."""
    own = Preparation.of({**defaults, **image.scaling})
    usual = [each if each.channels == own.channels else each.swapped() for each in _USUAL]
    scalings = [own, *(each for each in usual if not each.scales_like(own))]
    source, stated = f"the default of {name}", False
    gain, bias = facts.input_scaling
    inside = [p for p in scalings if any(_alike(p.range * gain + bias, u.range) for u in _USUAL)]
    if {"mean", "std"} & choices.keys():
        scalings, source, stated = [own], "as given", True
    elif image.scaling:
        scalings, source, stated = [own], "the input takes integers", True
    elif inside and (abs(gain - 1) > 0.1 or abs(bias) > 0.1):
        scalings, source, stated = inside, "the graph scales its input itself", len(inside) == 1
    elif facts.from_ultralytics and name.startswith(("yolo", "rtdetr")):
        source, stated = "as Ultralytics' exports take it", True
    elif facts.filter_norm and facts.filter_norm * abs(gain) < _SMALL_NORM:
        scalings = [each for each in scalings if each.std == (1, 1, 1)]
        if own not in scalings:
            # Of the detectors that take such values, only DAMO-YOLO, a `boxes` head, takes RGB.
            own, source = (
                _USUAL[3] if name != "boxes" else scalings[0],
                "as its first weights suggest",
            )
            scalings = [p if p.channels == own.channels else p.swapped() for p in scalings]
    elif facts.filter_norm and facts.filter_norm * abs(gain) > _LARGE_NORM:
        scalings = [each for each in scalings if each is own or each.std != (1, 1, 1)]
    chosen = {key: choices[key] for key in KEYS if key in choices}
    both = scalings if image.grey else [*scalings, *(each.swapped() for each in scalings)]
    both.sort(key=lambda each: each.channels != chosen.get("channels", own.channels))
    preparations = [Preparation.of(each._asdict() | chosen) for each in both]
    return Candidates(list(dict.fromkeys(preparations)), source, stated)
