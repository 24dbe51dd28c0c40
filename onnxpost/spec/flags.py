"""Options as the command line spells them."""

from collections.abc import Mapping
from typing import Any

from onnxpost.spec.options import OPPOSITES, flag_of
from onnxpost.spec.schema import given


def as_flags(choices: Mapping[str, Any]) -> list[str]:
    """The words that make these choices on the command line."""
    words = []
    for name, value in given(choices).items():
        if value is True:
            words.append(flag_of(name))
        elif value is not False:
            words += [flag_of(name), spelled_value(value)]
        elif name in OPPOSITES:
            words.append(OPPOSITES[name])
    return words


def spelled_value(value: Any, separator: str = ",") -> str:
    """A number, a list such as `1,2`, or pairs such as `0=0.5,2=0.3`."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return separator.join(spelled_value(each, "=") for each in value)
    return f"{value:.10g}" if isinstance(value, float) else str(value)
