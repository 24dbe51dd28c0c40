"""The two exceptions that onnxpost raises."""

from collections.abc import Iterable


class OnnxpostError(ValueError):
    """Bad input. The message names the cause and the fix."""


class VerificationError(AssertionError):
    """A model does not compute what its recipe says."""


def shape_text(shape: Iterable[int | str | None]) -> str:
    """A shape as messages show it: [batch, 84, ?]."""
    return f"[{', '.join('?' if length is None else str(length) for length in shape)}]"
