"""The conventions of a two-stage detector, which its exported networks do not show."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import MOST_DETECTIONS, Options
from onnxpost.spec.schema import Schema, check_version, read_toml
from onnxpost.utils.files import PathLike

STYLE_VERSION = 1
# The most samples along a side of a bin, fixed or adaptive.
MOST_SAMPLES = 256
_INAPPLICABLE = {
    "fuse": "it rewrites the dense head of a one-stage detector",
    "int8": "it calibrates a one-stage detector",
    "standalone": "their post-processing lies between the networks",
    "tile": "it puts a one-stage detector in a Loop",
    "batch": "export the backbone with that batch instead",
    "static": "the number of regions, and the cells of each, depend on the image",
    "portable": "the number of regions, and the cells of each, depend on the image",
}

Positives = Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=64)]
Weights = tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]
Kernel = Literal["auto", "native", "matmul"]
Paste = Literal["torchvision", "detectron2"]
_FPN_SIZES = (32,), (64,), (128,), (256,), (512,)  # the root of the area, for each level
# The input of a Fast R-CNN.
PROPOSALS_INPUT = "proposals"


class AnchorStyle(Schema):
    sizes: tuple[Positives, ...] = Field(default=_FPN_SIZES, min_length=1, max_length=64)
    ratios: Positives = (0.5, 1, 2)  # height / width
    outermost: Literal["ratios", "sizes"] = "ratios"  # which changes last within a cell
    rounded: bool = True
    offset: float = Field(default=0, ge=0, le=1)  # of the centre within its cell
    # torchvision steps by input // map side, which is 61 and not 64 for 13 rows on 800 pixels.
    step: Literal["quotient", "stride"] = "quotient"


class ProposalStyle(Schema):
    top_k: int = Field(default=1000, ge=1, le=MOST_DETECTIONS)  # a level, before NMS
    count: int = Field(default=1000, ge=1, le=MOST_DETECTIONS)  # an image, after it
    iou: float = Field(default=0.7, ge=0, le=1)
    score: float = Field(default=0, ge=0, lt=1)
    min_side: NonNegativeFloat = 1e-3
    weights: Weights = (1, 1, 1, 1)
    # Which channels are the background's, where objectness has two for each anchor.
    background: Literal["first-half", "second-half", "even", "odd"] | None = None


class RegionStyle(Schema):
    pool: Literal["align", "max"] = "align"
    samples: int = Field(default=2, ge=0, le=MOST_SAMPLES)  # 0 adapts to the region
    aligned: bool = False
    canonical_size: PositiveFloat = 224  # the least that is pooled at `canonical_stride`
    canonical_stride: PositiveFloat = 16
    coarsest_stride: PositiveFloat = 32  # maps of a pyramid beyond it serve the RPN alone
    kernel: Kernel = "auto"


class BoxStyle(Schema):
    background: Literal["first", "last"] = "first"
    weights: Weights = (10, 10, 5, 5)
    min_side: NonNegativeFloat = 1e-2

    def foreground(self, classes: int) -> range:
        """The labels that can be reported, of `classes` logits."""
        return range(1, classes) if self.background == "first" else range(classes - 1)

    def channels(self, classes: int) -> int:
        """The boxes or masks that a head gives for `classes` logits: a last background has none."""
        return classes - (self.background == "last")


class MaskStyle(Schema):
    paste: Paste = "torchvision"
    threshold: float = Field(default=0.5, gt=0, lt=1)


class Style(Schema):
    """The defaults are torchvision's. Stored recipes hold every field."""

    version: Literal[1] = 1
    name: str = "torchvision"
    strides: Positives | None = None  # fine to coarse; None for the nearest powers of two
    anchors: AnchorStyle = AnchorStyle()
    proposals: ProposalStyle = ProposalStyle()
    regions: RegionStyle = RegionStyle()
    boxes: BoxStyle = BoxStyle()
    masks: MaskStyle = MaskStyle()
    defaults: dict[str, Any] = Field(default_factory=dict)  # the style's own options

    @field_validator("strides")
    @classmethod
    def _ascending(cls, strides: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if strides and list(strides) != sorted(set(strides)):
            raise ValueError("list them from fine to coarse, each once")
        return strides

    def options(self, choices: Mapping[str, Any]) -> Options:
        """The user's `choices` over the style's own."""
        options = Options.choose(choices, self.defaults)
        for name, reason in _INAPPLICABLE.items():
            if getattr(options, name):
                raise OnnxpostError(f"--{name} is not for two-stage detectors: {reason}. Drop it")
        if options.layout == "original":
            raise OnnxpostError("--layout original is for replacing an NMS: choose another layout")
        if options.top_k_per == "level":
            raise OnnxpostError(
                "--top-k caps the box head's candidates, which have no level. To cap the anchors "
                "of each level, set top_k in a style's [proposals]"
            )
        return options


class Chain(Schema):
    """What a recipe says of a chained model. Tensors are the backbone's, fine to coarse."""

    style: Style
    features: tuple[str, ...]
    feature_strides: tuple[float, ...]
    objectness: tuple[str, ...]  # none in Fast R-CNN
    deltas: tuple[str, ...]
    rpn_strides: tuple[float, ...]
    box_size: tuple[PositiveInt, PositiveInt]  # of the regions that the box head takes
    mask_size: tuple[PositiveInt, PositiveInt] | None = None
    clips_to_image: bool = False  # True: to the frame within the padded input. False: to that input

    def summary(self) -> list[tuple[str, str]]:
        """The stages, each with a line about it."""
        style, rpn = self.style, ", ".join(f"{stride:g}" for stride in self.rpn_strides)
        maps = ", ".join(f"{stride:g}" for stride in self.feature_strides)
        proposed = f"at most {style.proposals.count}, from strides {rpn}"
        pool = "RoIPool" if style.regions.pool == "max" else "RoIAlign"
        stages = [
            ("Proposals", proposed if rpn else f"the input {PROPOSALS_INPUT!r}, [B, P, 4]"),
            ("Regions", f"{pool} to {self.box_size[0]}×{self.box_size[1]}, from strides {maps}"),
        ]
        if self.mask_size:
            stages.append(("Masks", f"pasted as in {style.masks.paste}"))
        return stages


_SUPPRESSION = {"score": 0.05, "iou": 0.5, "max_det": 100, "multi_label": True}
_SHARED = _SUPPRESSION | {"fit": "corner", "fill": "mean"}
_IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
STYLES = {
    "torchvision": Style(defaults=_SHARED | _IMAGENET),
    "detectron2": Style(
        name="detectron2",
        anchors=AnchorStyle(outermost="sizes", rounded=False, step="stride"),
        proposals=ProposalStyle(min_side=0),
        regions=RegionStyle(samples=0, aligned=True),
        boxes=BoxStyle(background="last", min_side=0),
        masks=MaskStyle(paste="detectron2"),
        defaults=_SHARED | {"channels": "bgr", "mean": (103.53, 116.28, 123.675), "std": (1, 1, 1)},
    ),
}


def load_style(source: Style | PathLike) -> Style:
    """A built-in style by name, or a TOML file that says which it `extends` and what differs."""
    if isinstance(source, Style):
        return source
    if isinstance(source, str) and source in STYLES:
        return STYLES[source]
    path, names = Path(source), " or ".join(STYLES)
    data = read_toml(path, f"Give {names}, or a TOML file")
    check_version(data.get("version", STYLE_VERSION), STYLE_VERSION, path)
    if (base := str(data.pop("extends", None))) not in STYLES:
        raise OnnxpostError(f'{path} must begin with extends = "NAME", where NAME is {names}')
    style = STYLES[base].extended(data, str(path))
    Options.parse(style.defaults, f"{path}, [defaults]")
    return style
