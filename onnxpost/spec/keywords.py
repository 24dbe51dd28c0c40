"""The options as typed keywords, for editors and type checkers.

`Options` alone holds each option's default, range and meaning. A test keeps these names and types
equal to its fields. None leaves an option at its default.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypedDict, TypeVar

from onnxpost.errors import OnnxpostError
from onnxpost.spec.layouts import LayoutName
from onnxpost.spec.nms_kinds import NmsName
from onnxpost.spec.options import Fit, Interpolation, Options
from onnxpost.spec.pixels import PixelFormat, YuvStandard
from onnxpost.spec.schema import given

Threshold = TypeVar("Threshold")  # a float; the graph functions also take a scalar Value


class SelectionKeywords(TypedDict, Generic[Threshold], total=False):
    """The options that every kind of NMS takes."""

    score: Threshold | None
    iou: Threshold | None
    sigma: Threshold | None
    max_det: int | None
    multi_label: bool | None
    agnostic: bool | None
    classes: Sequence[int | str] | None
    class_score: Mapping[Any, float] | None  # by class number or name
    min_size: float | None
    top_k: int | None
    top_k_per: Literal["image", "level", "class"] | None
    plus_one: bool | None
    static: bool | None
    portable: bool | None


class NmsKeywords(SelectionKeywords[Threshold], Generic[Threshold], total=False):
    """Those, and the kind of NMS."""

    nms: NmsName | None


class ImageKeywords(TypedDict, total=False):
    """The options that say how a picture is put on a canvas."""

    fit: Fit | None
    stride: int | None
    fill: int | Sequence[float] | Literal["mean"] | None
    rounding: Literal["nearest", "down"] | None
    interpolation: Interpolation | None
    channels: Literal["rgb", "bgr"] | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None


class OptionKeywords(NmsKeywords[float], ImageKeywords, total=False):
    """Every option of `attach`. `Options` describes each."""

    layout: LayoutName | None
    tunable: bool | None
    require_thresholds: bool | None
    standalone: bool | None
    fuse: bool | None
    int8: bool | None
    preprocess: bool | None
    frame: Sequence[int] | None
    pixels: PixelFormat | None
    yuv: YuvStandard | None
    pitch: int | None
    rotate: Literal[0, 90, 180, 270] | None
    size: Sequence[int] | None
    batch: int | Literal["any"] | None
    tile: int | None
    overlap: float | None


def nms_choices(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that were given to an NMS function. It refuses those that it cannot act on."""
    return _among(keywords, NmsKeywords.__annotations__, "the NMS functions, which take")


def letterbox_options(keywords: Mapping[str, Any]) -> Options:
    """Likewise for `letterbox`."""
    return Options.choose(_among(keywords, ImageKeywords.__annotations__, "letterbox, which takes"))


def _among(keywords: Mapping[str, Any], known: Mapping[str, Any], taker: str) -> dict[str, Any]:
    if unknown := [name for name in keywords if name not in known]:
        raise OnnxpostError(
            f"{unknown[0]} is not an option of {taker} {', '.join(known)}. "
            "Options that shape a whole model belong to onnxpost.attach"
        )
    return given(keywords)
