"""One record for each kind of NMS."""

from typing import Literal, NamedTuple

NmsName = Literal["hard", "soft-linear", "soft-gaussian", "matrix", "none"]


class NmsKind(NamedTuple):
    """What the graphs, the reference, verification and `tune` need to know about a kind of NMS."""

    # "greedy" takes the best box, lowers the scores of those that overlap it, and repeats.
    # "matrix" lowers all scores at once. "none" keeps every candidate.
    algorithm: Literal["greedy", "matrix", "none"]
    # The option that it reads besides `score`. With "iou", lower overlaps must have no effect.
    parameter: Literal["iou", "sigma"] | None = None
    # Its function in graphs/suppression/greedy.py and reference/suppression.py.
    weighting: str = ""
    # The values of `parameter` that `tune` tries.
    search: tuple[float, ...] = ()
    # How many rounds of a greedy kind a portable graph unrolls.
    rounds: int = 0

    @property
    def thresholds(self) -> tuple[str, ...]:
        return ("score", self.parameter) if self.parameter else ("score",)

    @property
    def is_hard(self) -> bool:
        """Whether it only removes boxes, as the NonMaxSuppression operator does."""
        return self.weighting == "hard"


NMS_KINDS: dict[NmsName, NmsKind] = {
    "hard": NmsKind("greedy", "iou", "hard", (0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.8), 6),
    "soft-linear": NmsKind("greedy", "iou", "linear", (0.2, 0.3, 0.4, 0.5, 0.6, 0.7), 6),
    "soft-gaussian": NmsKind("greedy", "sigma", "gaussian", (0.05, 0.1, 0.2, 0.3, 0.5, 0.8), 12),
    "matrix": NmsKind("matrix", "sigma", search=(0.1, 0.3, 0.5, 1.0)),
    "none": NmsKind("none"),
}
