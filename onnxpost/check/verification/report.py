"""What a verification found."""

from dataclasses import dataclass, field

from onnxpost.heads.reproduction import Reproduction
from onnxpost.reference.arrays import Array
from onnxpost.utils.text import capped, counted


class Fault(Exception):
    """A difference from the reference that rounding does not explain."""


@dataclass(kw_only=True)
class _Agreement:
    compared: int = 0  # detections
    box_error: float = 0.0  # the largest, in pixels
    score_error: float = 0.0

    def add(self, box_errors: Array, score_errors: Array) -> None:
        """Count detections that agree, given by how much each differs."""
        self.compared += len(score_errors)
        self.box_error = float(abs(box_errors).max(initial=self.box_error))
        self.score_error = float(abs(score_errors).max(initial=self.score_error))

    def _errors(self) -> str:
        return f"largest error {self.box_error:.1e} px, {self.score_error:.1e} in score"


@dataclass
class OnProvider(_Agreement):
    """How a model did on an execution provider, beside the CPU."""

    name: str
    precision: str  # as measured
    detector_nodes: tuple[int, int]  # those that ran there, and all, once they are optimised
    our_nodes: tuple[int, int]

    def placement(self) -> str:
        if not self.our_nodes[1]:
            return f"Upgrade onnxruntime to see which nodes run on {self.name}"
        shares = "{} of {} nodes of the detector, and {} of {} of onnxpost"
        return f"{self.name} runs {shares.format(*self.detector_nodes, *self.our_nodes)}"

    def __str__(self) -> str:
        return (
            f"Verified on {self.name}: {self.compared:,} detections equal the CPU's within "
            f"{self.precision} rounding; {self._errors()}"
        )


@dataclass
class Verification(_Agreement):
    """The result of `verify`. It is true if detections were compared and none was wrong."""

    compared_in_images: int = 0  # the detections that came from the user's images
    compared_with_old: int = 0  # detections shared with the NMS that the original had
    rounding_differences: int = 0  # images where rounding tipped a threshold or an order
    faults: list[str] = field(default_factory=list)
    provider: OnProvider | None = None
    expected: Reproduction | None = None  # of the owner's own detections, where they were given

    @property
    def ok(self) -> bool:
        """Agreement on no detections proves nothing."""
        return self.compared > 0 and not self.faults and (self.expected is None or self.expected.ok)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [self._on_the_cpu()]
        if self.provider:
            lines += [*[str(self.provider)] * self.ok, self.provider.placement()]
        if self.expected is not None:
            verdict = "As expected" if self.expected else "Differs from the expected detections"
            lines.append(f"{verdict}: {self.expected}")
        return "\n".join(lines)

    def _on_the_cpu(self) -> str:
        if self.faults:
            return "\n".join(["Differs from the reference:", *capped(self.faults, 5)])
        if not self.compared:
            return "Not verified: there were no detections to compare"
        real = f" ({self.compared_in_images:,} from images)" if self.compared_in_images else ""
        differences = counted(self.rounding_differences, "rounding difference")
        rounding = f"; {differences}" if self.rounding_differences else ""
        old = f"\nSwap verified: {self.compared_with_old:,} detections equal those of the old NMS"
        agreed = f"{self.compared:,} detections{real} equal the reference's; {self._errors()}"
        return f"Verified: {agreed}{rounding}{old if self.compared_with_old else ''}"
