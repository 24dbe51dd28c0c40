"""What the graphs for devices cost, and whether they leave a detector on its accelerator.

python -m benchmarks.devices [complete] [partitions]: the tables named, or all.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.tools.mobile_helpers import usability_checker as mobile

import onnxpost
from benchmarks.harness import photos, print_table, runner, zoo
from onnxpost.model.interface import image_input
from onnxpost.model.structure import extract
from onnxpost.reference.frames.preprocess import prepare
from onnxpost.spec.recipe import read_recipe
from onnxpost.utils.images import read_image

_KINDS = ("hard", "soft-linear", "soft-gaussian", "matrix")


def _incomplete_and_unequal(path: Path) -> list[str]:
    """For each kind of NMS, on how many photos the portable graph is incomplete, and differs."""
    whole = onnxpost.attach(path, portable=True, top_k=512, verify=False)
    recipe, image = read_recipe(whole), image_input(whole)
    assert image is not None
    names = [*map(recipe.spliced_name, recipe.outputs)]
    detector = runner(extract(whole, names))
    described = {value.name: value for value in whole.graph.value_info}
    graphs = []
    for kind in _KINDS:
        for options in ({}, {"portable": True, "top_k": 512}):
            model = onnxpost.attach(
                path, head=recipe.head, outputs=recipe.outputs, nms=kind, verify=False, **options
            )
            outputs = ["boxes", "scores", "labels", *["complete"] * bool(options)]
            part = extract(model, outputs, [described[name] for name in names])
            graphs.append((runner(part), [value.name for value in part.graph.input]))
    counts = np.zeros((len(_KINDS), 2), int)
    for photo in [*photos(), *sorted((zoo() / "images").iterdir())]:
        feeds = image.feed(prepare(read_image(photo), image.size, recipe.options))
        feeds |= zip(names, detector(feeds), strict=True)
        results = [run({name: feeds[name] for name in inputs}) for run, inputs in graphs]
        for row, default, (*portable, complete) in zip(
            counts, results[::2], results[1::2], strict=True
        ):
            equal = all(
                np.allclose(a, b, 1e-4, 1e-5) for a, b in zip(default, portable, strict=True)
            )
            row += [not complete.all(), complete.all() and not equal]
    return ["{} / {}".format(*row) for row in counts]


def complete() -> None:
    paths = sorted((zoo() / "models").glob("*.onnx"))
    rows = ([path.stem, *_incomplete_and_unequal(path)] for path in paths)
    print_table(["Incomplete / complete but unequal", *_KINDS], rows)


def _partitions(model: onnx.ModelProto) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        shaped = mobile.ModelProtoWithShapeInfo(path).model_with_shape_info
    lists = (f"coreml_supported_{kind}_ops.md" for kind in ("neuralnetwork", "mlprogram"))
    reports = [mobile.check_nnapi_partitions(shaped, True)]
    reports += [mobile.check_coreml_partitions(shaped, True, each) for each in lists]
    return [report.num_partitions for report in reports]


def partitions() -> None:
    source = zoo() / "models" / "yolov8n.onnx"
    variants: dict[str, dict] = {
        "The default graph": {},
        **{
            f"`--frame {h},{w}`": {"frame": (h, w)}
            for h, w in ((1080, 1920), (720, 1280), (1080, 810))
        },
        "`--frame 1080,1920 --pixels nv21`": {"frame": (1080, 1920), "pixels": "nv21"},
        "`--nms soft-gaussian`": {"nms": "soft-gaussian"},
        "`--preprocess`": {"preprocess": True},
        "`--portable --top-k 256`": {"portable": True, "top_k": 256},
    }
    models = {
        "The bare detector": onnx.load(source),
        "Ultralytics' NMS export": onnx.load(zoo() / "peers" / "yolov8n_ultralytics_nms.onnx"),
        **{name: onnxpost.attach(source, verify=False, **each) for name, each in variants.items()},
    }
    header = ["Partitions", "NNAPI", "CoreML, NeuralNetwork", "CoreML, MLProgram"]
    print_table(header, ([name, *_partitions(model)] for name, model in models.items()))


if __name__ == "__main__":
    tables = {"complete": complete, "partitions": partitions}
    for table in sys.argv[1:] or tables:
        tables[table]()
