"""python worker.py RUNTIME FOLDER...: answers the case in each folder.

It runs where only NumPy and that runtime are installed. worker.cjs is its twin for the web.
"""

import base64
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]
Runner = Callable[[Tensors], list[np.ndarray]]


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


LOADERS = {
    "onnxruntime": in_onnxruntime,
    "ort": in_ort_format,
    "openvino": in_openvino,
    "opencv": in_opencv,
}


def answer(runtime: str, folder: Path) -> dict[str, Any]:
    case, failure = json.loads((folder / "case.json").read_text()), "does not load"
    try:
        run = LOADERS[runtime](folder / "model.onnx", case["outputs"])
        failure = "does not run"
        frames = [dict(zip(case["outputs"], run(decode(f)), strict=True)) for f in case["frames"]]
    except Exception as error:
        return {"failure": failure, "detail": str(error)}
    return {"frames": list(map(encode, frames))}


if __name__ == "__main__":
    for each in map(Path, sys.argv[2:]):
        (each / "answer.json").write_text(json.dumps(answer(sys.argv[1], each)))
