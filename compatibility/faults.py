"""python -m compatibility.faults: graphs of a few nodes that a runtime gets wrong by itself.

They use nothing of onnxpost. `ONNXPOST_RUNTIMES` names a folder that `.ci/runtimes` has filled.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

from compatibility.runtimes import installed
from compatibility.worker import decode, encode

_HEADER = '<ir_version: 8, opset_import: ["" : 17]>'
_JSEP = "WebGPU (JSEP)"
# The runtime, its fault, a graph with the input `x` and the output `y`, and that input.
FAULTS = [
    (
        _JSEP,
        "An upload from the CPU overwrites a buffer that queued work has yet to read",
        """g (float[8, 4] x) => (int32[16] y) {
            zero = Constant <value = int64 {0}> ()
            one = Constant <value = int64 {1}> ()
            half = Constant <value = float {0.5}> ()
            none = Constant <value = int32 {-1}> ()
            best = ArgMax <axis = 1, keepdims = 0> (x)
            first = Gather <axis = 1> (x, zero)
            passes = Greater (first, half)
            label = Cast <to = 6> (best)
            shown = Where (passes, label, none)
            next = Add (best, one)
            number = Cast <to = 6> (next)
            mask = Cast <to = 6> (passes)
            masked = Mul (number, mask)
            y = Concat <axis = 0> (shown, masked)
        }""",
        np.random.default_rng(0).random((8, 4), np.float32),
    ),
    (
        _JSEP,
        "DequantizeLinear misreads bytes",
        """g (uint8[1, 3, 2, 2] x) => (float[1, 3, 2, 2] y) {
            scale = Constant <value = float {0.5}> ()
            y = DequantizeLinear (x, scale)
        }""",
        np.arange(12, dtype=np.uint8).reshape(1, 3, 2, 2) * 20,
    ),
    (
        "QNN",
        "Mod of integers is computed in float16",
        """g (int32[3] x) => (int32[3] y) {
            classes = Constant <value = int32 {80}> ()
            y = Mod (x, classes)
        }""",
        np.array([81, 8001, 600_001], np.int32),
    ),
]


def main() -> None:
    runtimes = {each.name: each for each in installed(Path(os.environ["ONNXPOST_RUNTIMES"]))}
    for name, fault, graph, x in FAULTS:
        print(f"{name}: {fault}")
        for runtime in (runtimes["ORT"], runtimes[name]):
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(onnx.parser.parse_model(_HEADER + graph), Path(folder, "model.onnx"))
                task = {"outputs": ["y"], "frames": [encode({"x": x})], "on_npu": ""}
                Path(folder, "case.json").write_text(json.dumps(task))
                (answer,) = runtime.answers([Path(folder)])
            y = decode(answer["frames"][0])["y"].ravel().tolist() if "frames" in answer else answer
            print(f"  {runtime.name:14}{y}")


if __name__ == "__main__":
    main()
