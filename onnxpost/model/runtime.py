"""Running a model in onnxruntime. Nothing else in the package imports it."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.errors import OnnxpostError
from onnxpost.model.save import fits_one_file, write_weights

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read as onnxruntime loads

import onnxruntime

Tensors = dict[str, NDArray[Any]]
Provider = str | tuple[str, Mapping[str, Any]]  # a name, or a name with its options
SessionOptions: TypeAlias = onnxruntime.SessionOptions
_FATAL_ONLY = 4
_MOST_THREADS = 1024


class RuntimeRefusal(OnnxpostError):
    """onnxruntime could not load or run a model."""


class RunFailure(RuntimeRefusal):
    """A model loaded, but does not run on the inputs that it was given."""


class Session:
    """A loaded model.

    `threads` = 0 leaves their number to onnxruntime. `providers` default to the CPU. `options` are
    an `onnxruntime.SessionOptions` to use in place of ours.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        threads: int = 0,
        providers: str | Sequence[Provider] | None = None,
        options: SessionOptions | None = None,
    ) -> None:
        if not 0 <= threads <= _MOST_THREADS:
            raise OnnxpostError(f"threads is {threads}: give 1 to {_MOST_THREADS}, or 0 for any")
        chosen = _available([providers] if isinstance(providers, str) else providers or ["cpu"])
        if options is None:
            options = SessionOptions()
            options.log_severity_level = _FATAL_ONLY
            # Idle threads that spin would take the cores from the next session.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        options.intra_op_num_threads = threads or options.intra_op_num_threads
        with _loadable(model) as source:
            try:
                self._session = onnxruntime.InferenceSession(source, options, [*chosen.items()])
            except Exception as error:  # its exceptions share no narrower base
                raise RuntimeRefusal(
                    f"onnxruntime {onnxruntime.__version__} cannot load the model: {error}\n"
                    "Export it with standard operators, at an opset that this onnxruntime knows"
                ) from None
        # onnxruntime goes on with the CPU if a provider fails, when it loads and when it runs.
        self._session.disable_fallback()
        if failed := [name for name in chosen if name not in self._session.get_providers()]:
            raise OnnxpostError(
                f"onnxruntime could not start {failed[0]}: check that its driver and libraries are "
                "installed, or choose another provider"
            )
        self._inputs = {value.name for value in model.graph.input}
        self._outputs = [value.name for value in model.graph.output]

    def __call__(self, feeds: Mapping[str, NDArray[Any]]) -> Tensors:
        """The outputs by name. Feeds that the model has no input for are left out."""
        used = {name: array for name, array in feeds.items() if name in self._inputs}
        try:
            return dict(zip(self._outputs, self._session.run(None, used), strict=True))
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in used.items())
            raise RunFailure(f"the model does not run on {shapes}: {error}") from None


def _available(providers: Sequence[Provider]) -> dict[str, dict[str, Any]]:
    """Each provider's full name, as CUDAExecutionProvider for cuda, and its options."""
    names = {name.lower(): name for name in onnxruntime.get_available_providers()}
    chosen = {}
    for provider in providers:
        name, options = (provider, {}) if isinstance(provider, str) else provider
        if (
            full := names.get(name.lower()) or names.get(f"{name.lower()}executionprovider")
        ) is None:
            raise OnnxpostError(
                f"this onnxruntime has no provider {name!r:.60}: choose from "
                f"{', '.join(names.values())}, or install a build that has it"
            )
        chosen[full] = dict(options)
    return chosen


@contextmanager
def _loadable(model: onnx.ModelProto) -> Iterator[bytes | Path]:
    if fits_one_file(model):
        yield model.SerializeToString()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        try:
            with path.with_name("weights").open("wb") as stream:
                path.write_bytes(write_weights(model, stream, "weights").SerializeToString())
        except OSError as error:
            raise OnnxpostError(
                f"cannot write a temporary copy of the model in {path.parents[1]}: "
                f"{error.strerror}. Free some space, or set TMPDIR"
            ) from None
        yield path


def same_but_for_rounding(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Whether two runs of one network agree. onnxruntime may have folded it differently."""
    if actual.shape != expected.shape:
        return False
    scale = np.abs(expected, dtype=float)[np.isfinite(expected)].max(initial=0)
    return np.allclose(actual, expected, 1e-4, np.clip(1e-5 * scale, 1e-6, 1e-4), equal_nan=True)
