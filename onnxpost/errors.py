"""The exceptions and the warning that onnxpost raises."""

from collections.abc import Iterable

INCOMPLETE = (
    "this image has more candidates or overlaps than this portable model has room for, so its "
    "detections may be wrong. Attach with a higher --top-k or --score"
)


class OnnxpostError(ValueError):
    """Bad input. The message names the cause and the fix."""


class VerificationError(AssertionError):
    """A model does not compute what its recipe says."""


class IncompleteWarning(UserWarning):
    """An image had more candidates, or needed more rounds, than a portable model has room for."""


def shape_text(shape: Iterable[int | str | None]) -> str:
    """A shape as messages show it: [batch, 84, ?]."""
    return f"[{', '.join('?' if length is None else str(length) for length in shape)}]"
