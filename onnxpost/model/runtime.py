"""Running a model in onnxruntime. Nothing else in the package imports it."""

import importlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.save import fits_one_file, write_weights

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read as onnxruntime loads

import onnxruntime

Tensors = dict[str, NDArray[Any]]
Provider = str | tuple[str, Mapping[str, Any]]  # a name, or a name with its options
SessionOptions: TypeAlias = onnxruntime.SessionOptions
_CPU = "CPUExecutionProvider"
_PACKAGES = {"qnn": "onnxruntime-qnn", "webgpu": "onnxruntime-ep-webgpu"}
_PACKAGES |= {"openvino": "onnxruntime-openvino", "dml": "onnxruntime-directml"}
_PACKAGES |= dict.fromkeys(["cuda", "tensorrt"], "onnxruntime-gpu")
_FATAL_ONLY = 4
_MOST_THREADS = 1024
# Some warnings about a model bypass the session's logger, and would break into our messages.
onnxruntime.set_default_logger_severity(_FATAL_ONLY - 1)


class RuntimeRefusal(OnnxpostError):
    """onnxruntime could not load or run a model."""


class RunFailure(RuntimeRefusal):
    """A model loaded, but does not run on the inputs that it was given."""


class IdleProvider(OnnxpostError):
    """A provider took none of a model's nodes."""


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
        providers = [providers] if isinstance(providers, str) else providers
        chosen = dict(map(_provider, providers or ["cpu"]))
        self.provider = next(iter(chosen))
        options = options or _usual_options()
        options.intra_op_num_threads = threads or options.intra_op_num_threads
        if providers:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with _loadable(model) as source:
            try:
                listed = _as_arguments(chosen, options)
                self._session = onnxruntime.InferenceSession(source, options, listed)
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
        if self.provider != _CPU and (used := self.nodes().values()) and self.provider not in used:
            raise IdleProvider(
                f"{self.provider} took none of this model's nodes, so all would run on the CPU: "
                "choose another provider. Most NPUs need fixed shapes, which --portable gives"
            )
        self._inputs = {value.name for value in model.graph.input}
        self._outputs = [value.name for value in model.graph.output]

    def nodes(self) -> dict[str, str]:
        """The provider of each node that is left after optimising. Older releases do not tell."""
        parts: list[Any] = getattr(self._session, "get_provider_graph_assignment_info", list)()
        return {node.name: part.ep_name for part in parts for node in part.get_nodes()}

    def __call__(self, feeds: Mapping[str, NDArray[Any]]) -> Tensors:
        """The outputs by name. Feeds that the model has no input for are left out."""
        used = {name: array for name, array in feeds.items() if name in self._inputs}
        try:
            return dict(zip(self._outputs, self._session.run(None, used), strict=True))
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in used.items())
            raise RunFailure(f"the model does not run on {shapes}: {error}") from None


def _usual_options(optimisation: str = "ENABLE_ALL") -> SessionOptions:
    options, levels = SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = getattr(levels, f"ORT_{optimisation}")
    options.log_severity_level = _FATAL_ONLY
    # Idle threads that spin would take the cores from the next session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _provider(provider: Provider) -> tuple[str, dict[str, Any]]:
    """The full name and the options of a provider, given as cuda or as qnn:soc_model=57,..."""
    text, options = (provider, {}) if isinstance(provider, str) else provider
    name, colon, settings = text.partition(":")
    pairs = [setting.partition("=") for setting in settings.split(",") if colon]
    if not all(key and value for key, _, value in pairs):
        example = "qnn:soc_model=57"
        raise OnnxpostError(f"give a provider's options as in {example}, not as {text!r:.60}")
    options = {key: value for key, _, value in pairs} | dict(options)
    short = name.lower().removesuffix("executionprovider")
    known = onnxruntime.get_available_providers()
    full = {each.lower(): each for each in known}.get(f"{short}executionprovider") or _plugin(short)
    if full is None:
        raise OnnxpostError(
            f"this onnxruntime has no provider {name!r:.60}: choose from {', '.join(known)}, or "
            f"install {_PACKAGES.get(short, 'a build or a plugin that has it')}"
        )
    return full, options


@cache
def _plugin(short: str) -> str | None:
    """Register a package such as onnxruntime-qnn or onnxruntime-ep-webgpu, and give its name."""
    packages = (f"onnxruntime_ep_{short}", f"onnxruntime_{short}") if short.isidentifier() else ()
    for plugin in map(importlib.import_module, filter(importlib.util.find_spec, packages)):
        if hasattr(plugin, "get_ep_name"):
            name: str = plugin.get_ep_name()
            onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
            return name
    return None


def _as_arguments(chosen: dict[str, dict[str, Any]], options: SessionOptions) -> list[Any] | None:
    """The providers as a session takes them. A plugin can be chosen only through its devices."""
    name, settings = next(iter(chosen.items()))
    known: list[Any] = [] if name == _CPU else getattr(onnxruntime, "get_ep_devices", list)()
    if not (devices := [d for d in known if d.ep_name == name and "library_path" in d.ep_metadata]):
        return [*chosen.items()]
    if name == "QNNExecutionProvider":
        # It runs on the NPU unless told otherwise. Without one, it emulates a Snapdragon 8 Gen 3.
        npus = [each for each in devices if each.device.type.name == "NPU"]
        backend = {} if "backend_path" in settings else {"backend_type": "htp"}
        settings = backend | ({} if npus else {"soc_model": 57}) | settings
        devices = npus or devices
    options.add_provider_for_devices(devices[:1], {key: str(v) for key, v in settings.items()})
    return None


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


def output_types(model: onnx.ModelProto) -> dict[str, np.dtype[Any]]:
    """The types that onnxruntime infers, without running anything."""
    outputs = Session(model, options=_usual_options("DISABLE_ALL"))._session.get_outputs()
    names = {each.name: each.type.rpartition("(")[2].strip(")").upper() for each in outputs}
    return {k: helper.tensor_dtype_to_np_dtype(getattr(TensorProto, v)) for k, v in names.items()}


def folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants and batch normalisation folded into weights, in standard operators."""
    options = _usual_options("ENABLE_BASIC")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        Session(model, options=options)
        return onnx.load(options.optimized_model_filepath)


def quantisation_tools() -> Any:
    """`onnxruntime.quantization`, which is slow to load and seldom needed."""
    from onnxruntime import quantization

    return quantization
