"""The base of everything that users type or store: frozen, strict about keys, clear in errors."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from onnxpost.errors import OnnxpostError


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, data: Mapping[str, Any], source: str = "") -> Self:
        """Validate `data`. An error names each key that is wrong, after `source`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = "; ".join(cls._explain(problem) for problem in error.errors())
            raise OnnxpostError(f"{source}: {problems}" if source else problems) from None

    def replace(self, **changes: Any) -> Self:
        return self.parse({**dict(self), **changes})

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = f" (known: {', '.join(cls.model_fields)})" if len(problem["loc"]) == 1 else ""
            return f"{key} is not a known key{known}"
        if problem["type"] == "missing":
            return f"{key} is missing"
        if problem["type"] == "value_error":
            return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
        field = cls.model_fields.get(key)
        meaning = f". {field.description}" if field and field.description else ""
        demand = problem["msg"].replace("Input should", "should")
        return f"{key} is {problem['input']!r:.60} but {demand}{meaning}".rstrip(".")
