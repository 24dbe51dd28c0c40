"""How cameras and libraries lay out the bytes of a frame, and what their YUV values mean."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

PixelFormat = Literal["rgb", "bgr", "rgba", "grey", "nv12", "nv21", "i420", "yuyv"]
YuvStandard = Literal["bt601", "bt709", "jfif"]
T = TypeVar("T")


class Plane(NamedTuple):
    """Rows of samples, each of which stands for `down` by `across` pixels."""

    sample: str  # a letter for each of its bytes; "_" is one of another plane, or of none
    down: int = 1
    across: int = 1
    start: int = 0  # the bytes before it, in quarters of the first plane


PLANES: dict[PixelFormat, tuple[Plane, ...]] = {
    "rgb": (Plane("rgb"),),
    "bgr": (Plane("bgr"),),
    "rgba": (Plane("rgb_"),),
    "grey": (Plane("y"),),
    "nv12": (Plane("y"), Plane("uv", 2, 2, start=4)),
    "nv21": (Plane("y"), Plane("vu", 2, 2, start=4)),
    "i420": (Plane("y"), Plane("u", 2, 2, start=4), Plane("v", 2, 2, start=5)),
    "yuyv": (Plane("y_"), Plane("_u_v", 1, 2)),
}
YUV_FORMATS = tuple(name for name, planes in PLANES.items() if len(planes) > 1)


class YuvMatrix(NamedTuple):
    """RGB = rows @ (YUV - black)."""

    rows: tuple[tuple[float, float, float], ...]
    black: tuple[int, int, int] = (16, 128, 128)


YUV_MATRICES: dict[YuvStandard, YuvMatrix] = {
    "bt601": YuvMatrix(((1.164, 0, 1.596), (1.164, -0.391, -0.813), (1.164, 2.018, 0))),
    "bt709": YuvMatrix(((1.164, 0, 1.793), (1.164, -0.213, -0.533), (1.164, 2.112, 0))),
    "jfif": YuvMatrix(((1, 0, 1.402), (1, -0.344136, -0.714136), (1, 1.772, 0)), (0, 128, 128)),
}


class Camera(NamedTuple):
    """How frames come: the options `pixels`, `yuv`, `frame`, `pitch` and `rotate`."""

    pixels: PixelFormat = "rgb"
    yuv: YuvStandard = "bt601"
    size: tuple[int, int] | None = None
    pitch: int | None = None
    rotate: int = 0

    @property
    def planes(self) -> tuple[Plane, ...]:
        return PLANES[self.pixels]

    @property
    def is_yuv(self) -> bool:
        return self.pixels in YUV_FORMATS

    @property
    def is_stacked(self) -> bool:
        """Whether the chroma follows the luma, in half as many rows again."""
        return self.planes[-1].start > 0

    def shape(
        self, height: Any, width: Any, divide: Callable[[Any, int], Any] = operator.floordiv
    ) -> tuple[Any, ...]:
        """That of a frame's array. Sides may be ints, or graph Values with their `divide`."""
        rows = height + divide(height, 2) if self.is_stacked else height
        step = len(self.planes[0].sample)
        if self.pitch:
            return rows, self.pitch
        return (rows, width, step) if step > 1 else (rows, width)

    @property
    def declared_shape(self) -> list[int | str]:
        """That of a frame in a model's input, with names for the sides that may change."""
        if self.size:
            return [*self.shape(*self.size)]
        rows = "frame_height_times_1.5" if self.is_stacked else "frame_height"
        return [rows, "frame_width", *self.shape(2, 2)[2:]]

    def turned(self, size: tuple[T, T]) -> tuple[T, T]:
        """A frame's height and width once it is upright, or the other way."""
        return (size[1], size[0]) if self.rotate % 180 else size
