"""Declaring a model's outputs, and the metadata that readers of a layout look for."""

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph
from onnxpost.graphs.detections import Detections
from onnxpost.graphs.layouts import WRITERS
from onnxpost.model.interface import class_names, image_input
from onnxpost.model.structure import metadata_of
from onnxpost.spec.options import COMPLETE_OUTPUT, Options
from onnxpost.spec.recipe import Recipe

_AXIS_NAMES = {
    "masks": ("detections", "frame_height", "frame_width"),
    "output1": ("prototypes", "prototype_height", "prototype_width"),
}
_USUAL_STRIDE = 32


def publish(graph: Graph, detections: Detections, options: Options, batch: int | str) -> None:
    """Declare padded detections as the model's outputs, in the layout that the options name."""
    layout = options.output_layout
    if layout.for_ultralytics and "masks" in detections and "prototypes" not in detections:
        raise OnnxpostError("the ultralytics layout has no place for these masks: choose another")
    with graph.scope("layout"):
        outputs = WRITERS[options.layout](detections)
    for name, value in outputs.items():
        flat = not layout.batched
        axes = ("detections" if flat else batch, *_AXIS_NAMES.get(name, ())[flat:])
        named = [length or axis for length, axis in zip(value.shape, axes, strict=False)]
        graph.output(name, value, [axes[0], *named[1:], *value.shape[len(named) :]])
    if options.portable:
        graph.output(COMPLETE_OUTPUT, detections[COMPLETE_OUTPUT])


def layout_metadata(detector: onnx.ModelProto, recipe: Recipe) -> dict[str, str]:
    """What Ultralytics' predictor needs to be told, as Python literals. Other layouts need none."""
    if not recipe.options.output_layout.for_ultralytics:
        return {}
    head, names = recipe.head, recipe.names or class_names(detector)
    tasks = {"obb": head.has("angle"), "pose": head.keypoints, "segment": head.has("coefficients")}
    usual: dict[str, object] = {"stride": _USUAL_STRIDE}
    if image := image_input(detector, recipe.options.size):
        channels = 1 if image.grey else 3
        usual |= {"imgsz": list(image.size), "batch": image.least_batch, "channels": channels}
    needed = {
        "end2end": True,
        "task": next((task for task, present in tasks.items() if present), "detect"),
        "names": {label: names.get(label, str(label)) for label in range(head.width("classes"))},
        **({"kpt_shape": list(head.keypoints)} if head.keypoints else {}),
    }
    return {key: str(value) for key, value in (usual | metadata_of(detector) | needed).items()}
