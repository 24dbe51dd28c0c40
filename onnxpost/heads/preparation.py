"""The ways to scale and order an image's channels that are worth trying on a detector."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxpost.heads.facts import Facts
from onnxpost.heads.families import CAFFE_MEAN, IMAGENET_MEAN, IMAGENET_STD
from onnxpost.model.interface import ImageInput
from onnxpost.reference.arrays import Array
from onnxpost.spec.head import Head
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

    def in_order(self, channels: str) -> "Preparation":
        return self if channels == self.channels else self.swapped()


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
    stated: bool = False  # the file settles it, so that it needs no test
    given: bool = False  # the user has chosen the scaling, which stays whatever a test says
    channels: str | None = None  # likewise


def candidates(
    family: Head, choices: Mapping[str, Any], image: ImageInput, facts: Facts
) -> Candidates:
    """What to try on a detector of this family. The user's `choices` rule."""
    own = Preparation.of({**family.defaults, **image.scaling})
    found = _allowed_by_file(own, family.name, image, facts)
    preparations = found.preparations
    if channels := choices.get("channels"):
        preparations = [each.in_order(channels) for each in preparations]
    found = found._replace(stated=found.stated and preparations[0] == own, channels=channels)
    if "mean" in choices or "std" in choices:
        found = found._replace(source="as given", stated=False, given=True)
        preparations = [Preparation.of({**preparations[0]._asdict(), **choices}), *preparations]
    if not image.grey:
        preparations = preparations + [each.swapped() for each in preparations]
    return found._replace(preparations=[*dict.fromkeys(preparations)])


def _allowed_by_file(own: Preparation, family: str, image: ImageInput, facts: Facts) -> Candidates:
    """The scalings that the input's type, the first nodes, the metadata and the weights allow."""
    if image.scaling:
        return Candidates([own], "since the input takes integers")
    scalings = [own, *(each for each in _USUAL if not _alike(each.range, own.range))]
    source = "the likeliest" if family == "restored" else f"the default of {family}"
    channels, (gain, bias) = own.channels, facts.input_scaling
    completed = [p for p in scalings if any(_alike(p.range * gain + bias, u.range) for u in _USUAL)]
    norm = (facts.filter_norm or 0) * abs(gain)
    if completed and (abs(gain - 1) > 0.1 or abs(bias) > 0.1):
        scalings, source = completed, "since the graph scales its input itself"
    elif facts.from_ultralytics and own == _USUAL[0]:
        source = "as Ultralytics' exports take it"
        return Candidates([each.in_order(channels) for each in scalings], source, stated=True)
    elif 0 < norm < _SMALL_NORM or norm > _LARGE_NORM:
        up_to_255 = norm < _SMALL_NORM
        scalings = [each for each in scalings if (each.std == (1, 1, 1)) == up_to_255]
        if own not in scalings:
            source = "as its first weights suggest"
            # Unscaled pixels are BGR, apart from DAMO-YOLO's, which has a `boxes` head.
            channels = channels if up_to_255 and family == "boxes" else scalings[0].channels
    return Candidates([each.in_order(channels) for each in scalings], source)
