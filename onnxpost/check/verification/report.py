"""What a verification found."""

from dataclasses import dataclass, field

from onnxpost.utils.text import capped, counted


class Fault(Exception):
    """A difference from the reference that rounding does not explain."""


@dataclass
class Verification:
    """The result of `verify`. It is true if detections were compared and none was wrong."""

    compared: int = 0  # detections
    compared_in_images: int = 0  # those of them that came from the user's images
    compared_with_old: int = 0  # detections shared with the NMS that the original had
    rounding_differences: int = 0  # images where rounding tipped a threshold or an order
    box_error: float = 0.0  # the largest, in pixels
    score_error: float = 0.0
    faults: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Agreement on no detections proves nothing."""
        return self.compared > 0 and not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.faults:
            return "\n".join(["Differs from the reference:", *capped(self.faults, 5)])
        if not self.compared:
            return "Not verified: there were no detections to compare"
        real = f" ({self.compared_in_images:,} from images)" if self.compared_in_images else ""
        differences = counted(self.rounding_differences, "rounding difference")
        rounding = f"; {differences}" if self.rounding_differences else ""
        old = f"\nSwap verified: {self.compared_with_old:,} detections equal those of the old NMS"
        return (
            f"Verified: {self.compared:,} detections{real} equal the reference's; largest error "
            f"{self.box_error:.1e} px, {self.score_error:.1e} in score{rounding}"
        ) + (old if self.compared_with_old else "")
