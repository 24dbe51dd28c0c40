"""Names and numbers that the graphs and the reference must agree on."""

import math
from typing import Literal, get_args

from onnxpost.errors import OnnxpostError

# Corners; top left and size; centre and size.
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Decay = Literal["linear", "gaussian"]

# The least and the most of each threshold. A graph clamps the values that it is fed to these.
THRESHOLD_RANGES = {"score": (0, 1), "iou": (0, 1), "sigma": (1e-6, 1e6)}

# R-CNN deltas grow a box by at most 1000 / 16, so that exp cannot overflow.
DELTA_CLAMP = math.log(1000 / 16)
# Overlaps are measured within ±this, where no float32 area overflows.
FARTHEST = 1e18
# The least area that a union counts, so that empty boxes give 0 and not NaN.
TINY = 1e-30
# The share of red, green and blue in grey, from ITU-R BT.601.
LUMA = (0.299, 0.587, 0.114)
# Rotated boxes are measured within ±this, where the fourth power of a side fits float32.
FARTHEST_ROTATED = 1e8


def check_box_formats(*formats: str) -> None:
    for name in formats:
        if name not in get_args(BoxFormat):
            known = ", ".join(get_args(BoxFormat))
            raise OnnxpostError(f"there is no box format {name!r}: use one of {known}")
