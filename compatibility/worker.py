"""python worker.py RUNTIME FOLDER...: answers the case in each folder.

It runs where only NumPy and that runtime are installed. worker.cjs is its twin for the web.
"""

import base64
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]
Runner = Callable[[Tensors], list[np.ndarray]]


class LeftToTheCpu(Exception):
    """An accelerator did not take nodes that it should have."""


def encode(tensors: Tensors) -> dict[str, Any]:
    return {
        name: {
            "type": x.dtype.name,
            "dims": x.shape,
            "data": base64.b64encode(x.tobytes()).decode(),
        }
        for name, x in tensors.items()
    }


def decode(tensors: dict[str, Any]) -> Tensors:
    return {
        name: np.frombuffer(base64.b64decode(x["data"]), x["type"]).reshape(x["dims"]).copy()
        for name, x in tensors.items()
    }


def in_onnxruntime(model: Path, outputs: list[str]) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(outputs, feeds)


def in_ort_format(model: Path, outputs: list[str]) -> Runner:
    from onnxruntime.tools import convert_onnx_models_to_ort as converter

    styles = [converter.OptimizationStyle.Fixed]
    converter.convert_onnx_models_to_ort(model, optimization_styles=styles)
    return in_onnxruntime(model.with_suffix(".ort"), outputs)


def in_openvino(model: Path, outputs: list[str]) -> Runner:
    import openvino

    # Where the CPU has bfloat16, OpenVINO would compute in that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(str(model), "CPU", settings)

    def run(feeds: Tensors) -> list[np.ndarray]:
        results = compiled(feeds)
        return [results[name] for name in outputs]

    return run


def in_opencv(model: Path, outputs: list[str]) -> Runner:
    import cv2

    cv2.setNumThreads(1)
    network = cv2.dnn.readNetFromONNX(str(model))

    def run(feeds: Tensors) -> list[np.ndarray]:
        for name, array in feeds.items():
            network.setInput(array, name)
        return list(network.forward(outputs))

    return run


def in_qnn(model: Path, outputs: list[str]) -> Runner:
    """Qualcomm's compiler for its NPU, with its emulation in float16."""
    import onnxruntime
    import onnxruntime_qnn as plugin

    def devices() -> list[Any]:
        return [d for d in onnxruntime.get_ep_devices() if d.ep_name == plugin.EP_NAME]

    if not devices():
        onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    chip = {"soc_model": "57", "htp_arch": "75", "enable_htp_fp16_precision": "1"}
    options.add_provider_for_devices(devices(), chip | {"backend_path": plugin.get_qnn_htp_path()})
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(str(model), options, enable_fallback=False)
    wanted = json.loads(model.with_name("case.json").read_text())["on_npu"]
    left = [
        f"{node.op_type} {node.name}"
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
        if part.ep_name != plugin.EP_NAME
        and (
            wanted == node.op_type
            or (wanted == "all" and node.op_type not in ("Cast", "Transpose"))
        )
    ]
    if left:
        raise LeftToTheCpu(f"{len(left)} nodes: {', '.join(left[:8])}")
    return lambda feeds: session.run(outputs, feeds)


def in_tract(model: Path, outputs: list[str]) -> Runner:
    import tract

    loaded = tract.onnx().load(str(model))
    inputs = [loaded.input_name(index) for index in range(loaded.input_count())]
    runnable = loaded.into_model().into_runnable()
    return lambda feeds: [each.to_numpy() for each in runnable.run([feeds[n] for n in inputs])]


def in_litert(model: Path, outputs: list[str]) -> Runner:
    import onnx
    from ai_edge_litert.interpreter import Interpreter

    # onnx2tf moves the channels of an input last, unless it is told to keep its axes.
    kept = [each.name for each in onnx.load(model).graph.input if each.name != "images"]
    command = [sys.executable, "-m", "onnx2tf", "-i", model, "-o", "lite"]
    command += ["-kat", *kept] if kept else []
    done = subprocess.run(command, cwd=model.parent, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr or done.stdout)
    interpreter = Interpreter(str(model.parent / "lite" / "model_float32.tflite"))
    interpreter.allocate_tensors()

    def run(feeds: Tensors) -> list[np.ndarray]:
        for port in interpreter.get_input_details():
            x = feeds[port["name"]]
            x = x if x.ndim < 4 or tuple(port["shape"]) == x.shape else np.moveaxis(x, 1, -1)
            interpreter.set_tensor(port["index"], x.reshape(port["shape"]).copy())
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]

    return run


def in_mnn(model: Path, outputs: list[str]) -> Runner:
    import _tools  # MNN's own command would upload a log of its use
    import MNN

    converted = str(model.with_suffix(".mnn"))
    _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", str(model), "--MNNModel", converted])
    inputs = list(json.loads(model.with_name("case.json").read_text())["frames"][0])
    module = MNN.nn.load_module_from_file(converted, inputs, outputs)

    def run(feeds: Tensors) -> list[np.ndarray]:
        given = [
            MNN.expr.const(x, list(x.shape), MNN.expr.NCHW, getattr(MNN.expr, types[x.dtype.name]))
            for x in map(feeds.get, inputs)
        ]
        return [np.array(each.read()).reshape(each.shape) for each in module.forward(given)]

    types = {"float32": "float", "uint8": "uint8", "int8": "int8", "int64": "int"}
    return run


def in_tensorrt(model: Path, outputs: list[str]) -> None:
    """Builds an engine for an RTX 40 card. Running it would need that card."""
    import tensorrt_rtx_libs  # noqa: F401, I001 (it loads the libraries for the bindings)
    import tensorrt_rtx_bindings as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.read_bytes()):
        raise RuntimeError(parser.get_error(0))
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    if builder.build_serialized_network(network, config) is None:
        raise RuntimeError("no engine was built")


LOADERS: dict[str, Callable[[Path, list[str]], Runner | None]] = {
    "onnxruntime": in_onnxruntime,
    "ort": in_ort_format,
    "openvino": in_openvino,
    "opencv": in_opencv,
    "qnn": in_qnn,
    "tract": in_tract,
    "litert": in_litert,
    "mnn": in_mnn,
    "tensorrt": in_tensorrt,
}


def answer(runtime: str, folder: Path) -> dict[str, Any]:
    case, failure = json.loads((folder / "case.json").read_text()), "does not load"
    try:
        if (run := LOADERS[runtime](folder / "model.onnx", case["outputs"])) is None:
            return {}
        failure = "does not run"
        frames = [dict(zip(case["outputs"], run(decode(f)), strict=True)) for f in case["frames"]]
    except LeftToTheCpu as error:
        return {"failure": "left to the CPU", "detail": str(error)}
    except Exception as error:
        return {"failure": failure, "detail": str(error)}
    return {"frames": list(map(encode, frames))}


if __name__ == "__main__":
    for each in map(Path, sys.argv[2:]):
        (each / "answer.json").write_text(json.dumps(answer(sys.argv[1], each)))
