"""What a verification found."""

from dataclasses import dataclass, field

from onnxpost.wording import capped


@dataclass
class Verification:
    compared: int = 0  # detections
    compared_in_images: int = 0  # those of them that came from the user's images
    flips: int = 0  # images in which float32 rounding tipped a threshold or an order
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
        flips = f"; {self.flips} float32 flips at a threshold" if self.flips else ""
        return (
            f"Verified: {self.compared:,} detections{real} equal the reference's; largest error "
            f"{self.box_error:.1e} px, {self.score_error:.1e} in score{flips}"
        )
