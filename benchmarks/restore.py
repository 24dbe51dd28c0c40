"""Replacing the NMS of Ultralytics' export, and the AP of int8 detectors.

python -m benchmarks.restore [swap] [int8]
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

import onnxpost
from benchmarks.harness import in_turns, photo_feeds, photos, print_table, runner, zoo
from onnxpost.model.structure import extract
from onnxpost.rewrite.restoring import restore
from onnxpost.spec.options import Options

TIMED_PHOTOS = 16
CALIBRATION_PHOTOS = 32
FORMATS = {
    "QDQ": {},
    "QDQ, per_channel=True": {"per_channel": True},
    "QOperator": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
    },
}


def swap(scratch: Path) -> None:
    old = onnx.load(zoo() / "peers" / "yolov8n_ultralytics_nms.onnx")
    restored = restore(old)
    models = {
        "as exported, nms=True": old,
        "attach": onnxpost.attach(old, verify=False),
        "attach --nms soft-gaussian": onnxpost.attach(old, verify=False, nms="soft-gaussian"),
        "attach --fuse": onnxpost.attach(old, verify=False, fuse=True),
    }
    feeds = list(photo_feeds(old, Options(), photos()[:TIMED_PHOTOS]))
    whole = in_turns({name: runner(model) for name, model in models.items()}, feeds)
    # The network's own time hides that of the post-processing, so that is also timed alone.
    network, cuts = runner(restored.model), restored.model.graph.output
    tensors = [dict(zip(restored.outputs, network(each), strict=True)) for each in feeds]
    parts = {
        name: runner(extract(model, [value.name for value in model.graph.output], cuts))
        for name, model in models.items()
        if "fuse" not in name
    }
    alone = in_turns(parts, tensors, repeats=9)
    first = next(iter(models))
    rows = [
        [name, whole[name].mean(), np.median(whole[name] / whole[first])]
        + (
            [alone[name].mean(), np.median(alone[name] / alone[first])]
            if name in parts
            else ["", ""]
        )
        for name in models
    ]
    print_table(["", "whole model, ms", "ratio", "post-processing, ms", "ratio"], rows)


class Photos(quantization.CalibrationDataReader):
    def __init__(self, model: Path) -> None:
        self.feeds = photo_feeds(onnx.load(model), Options(), photos()[:CALIBRATION_PHOTOS])

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def int8(scratch: Path) -> None:
    logging.disable(logging.WARNING)
    models = {"float32": zoo() / "models" / "yolov8n.onnx"}
    for name, settings in FORMATS.items():
        models[name] = scratch / f"{name}.onnx"
        quantization.quantize_static(
            models["float32"], models[name], Photos(models["float32"]), **settings
        )
    labelled = zoo() / "coco" / "images", zoo() / "coco" / "instances.json"
    results = ((name, onnxpost.evaluate(path, *labelled)) for name, path in models.items())
    print_table(["yolov8n", "AP"], ([name, f"{result.AP:.4f}"] for name, result in results))


if __name__ == "__main__":
    for part in (swap, int8):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))
