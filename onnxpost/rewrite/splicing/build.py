"""Building what a recipe describes, on a detector or standing alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph, Value, ops
from onnxpost.graphs.core.builder import OLDEST_OPSET
from onnxpost.graphs.core.value import Size
from onnxpost.graphs.decode.rows import InputSize
from onnxpost.graphs.decode.tables import DenseTable, Table
from onnxpost.graphs.detections import dense_tables, described, detect
from onnxpost.graphs.frames.formats import Frames, frame_input
from onnxpost.graphs.frames.preprocess import Placement, place
from onnxpost.graphs.frames.tiles import merge_tiles, tile_windows
from onnxpost.graphs.masks import prototype_masks
from onnxpost.graphs.suppression.candidates import NmsParams
from onnxpost.heads import Tensor
from onnxpost.model.interface import ImageInput, dtype_of, image_input
from onnxpost.model.structure import all_names, declared_shape, opset_of, required_inputs
from onnxpost.model.tiled import LOOP_SCOPE, in_loop, inner_name
from onnxpost.rewrite.splicing.append import append
from onnxpost.rewrite.splicing.bare_detector import BareDetector
from onnxpost.rewrite.splicing.frames import canvas_input, declare_frames
from onnxpost.rewrite.splicing.outputs import publish, publish_original, stamp
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.spec.options import FRAME_INPUT, SIZE_INPUT, TUNABLE_INPUTS, Options
from onnxpost.spec.recipe import Recipe, read_recipe
from onnxpost.spec.split import FRAME_SIZE_INPUT, Split, quantisation_inputs
from onnxpost.spec.tiles import RAW_SCORES


class Received(NamedTuple):
    stored: Value
    quantisation: tuple[Value, ...]  # the scale and the zero point, if it holds integers
    channels_last: bool
    dtype: np.dtype[Any]  # in the detector

    @property
    def whole(self) -> Value:
        """The tensor as the detector has it."""
        x = self.stored.transpose(0, 3, 1, 2) if self.channels_last else self.stored
        if self.quantisation:
            x = x.graph.op("DequantizeLinear", x, *self.quantisation)
        return x.astype(self.dtype)

    def cells(self, channels: int) -> DenseTable:
        """A feature map as a table, which converts only what is read from it."""
        axes: Any = "BHWC" if self.channels_last else "BCHW"
        return DenseTable(self.stored, axes, channels, self.quantisation)


TableReader = Callable[[Sequence[Value], Mapping[str, Received]], list[Table]]


def build(
    detector: BareDetector,
    recipe: Recipe,
    read: TableReader | None = None,
    decoding: onnx.ModelProto | None = None,
) -> onnx.ModelProto:
    """The finished model. `read` makes the tables of the tensors that the recipe names.

    With `--tile` this is the model for one tile, which `with_tiles` completes. For `split`, it is
    built on the detector's `decoding` alone. `--standalone` is the case in which that is empty.
    """
    options, head = recipe.options.of_a_tile, recipe.head
    graph = Graph(max(opset_of(decoding or detector.model), OLDEST_OPSET))
    named = described(head, recipe.outputs)
    shapes = {name: _shape(detector, name, tensor) for tensor, name in named}
    cut: dict[str, Any] = {name: (shapes[name], detector.probe.dtype(name)) for name in shapes}
    if not options.standalone:
        given = decoding.graph.input if decoding else ()
        cut = {v.name: cut.get(v.name, (declared_shape(v), dtype_of(v))) for v in given}
    received = {name: _receive(graph, recipe, name, *form) for name, form in cut.items()}
    tensors = [
        received[name].whole
        if name in received
        else graph.existing(recipe.spliced_name(name), shape, detector.probe.dtype(name))
        for name, shape in shapes.items()
    ]
    placement = None
    if options.preprocess:
        image = canvas_input(detector.model, options)
        if decoding:
            placement = _declare_frame_size(graph, image, options)
        else:
            pixels, placement = declare_frames(graph, image, options)
            graph.output(recipe.spliced_name(image.name), pixels)
        size: InputSize = placement.canvas
    else:
        by_level = head.priors and options.top_k and options.top_k_per == "level"
        size = _input_size(graph, detector, recipe) if head.needs_size or by_level else None
    params = declare_params(graph, options, placement)
    if placement and recipe.drops_empty:
        params = replace(params, region=placement.region)
    tables = read(tensors, received) if read else dense_tables(head, tensors)
    detections = detect(head, tables, params, size, placement)
    if size and head.has("coefficients"):
        canvas = placement or Placement.filling(graph, size)
        detections["prototypes"] = tensors[-1].astype(np.float32)
        detections["masks"] = prototype_masks(detections, tensors[-1], canvas, options.fixed_shapes)
    batch = shapes[recipe.outputs[0]][0] if "B" in head.tensors[0].axes else 1
    if options.layout == "original":
        publish_original(detections, recipe, detector.model, size, batch)
    else:
        publish(graph, detections, options, batch)
    if options.tile:
        graph.output(RAW_SCORES, detections["raw_scores"], [batch, options.max_det])
    if options.standalone:
        model = graph.to_model()
    else:
        model = append(decoding or upgrade(detector.model), graph, recipe.renamed)
    tagged = read or options.fuse
    stamp(model, detector.model, recipe.replace(tags=graph.tags) if tagged else recipe)
    return model


def with_tiles(per_tile: onnx.ModelProto) -> onnx.ModelProto:
    """The whole model, from what `build` or `fuse` made. Without `--tile` that is it already."""
    recipe = read_recipe(per_tile)
    if not (options := recipe.options).tile:
        return per_tile
    graph, outputs = Graph(opset_of(per_tile)), per_tile.graph.output

    def one_tile(tile: Value) -> list[Value]:
        left, top, right, bottom = (windows[tile][at : at + 1] for at in range(4))
        crop = frames.crop(top, left, bottom, right)
        crop.edge.name = inner_name(FRAME_INPUT)
        forms = ((inner_name(v.name), [1, *declared_shape(v)[1:]], dtype_of(v)) for v in outputs)
        results = [graph.existing(*form) for form in forms]
        return [*results, crop]  # a graph keeps only what is returned

    with graph.scope(LOOP_SCOPE):
        frames = Frames(frame_input(graph, options.camera, 1), options.camera)
        windows = tile_windows(graph, options.camera.turned(frames.size), options)
        stacks = graph.loop(one_tile, [], windows.size())
    found = {each.name: stack.squeeze(1) for each, stack in zip(outputs, stacks, strict=False)}
    found["scores"] = found.pop(RAW_SCORES)
    del found["count"]
    params, classes = declare_params(graph, options), recipe.head.width("classes")
    publish(graph, merge_tiles(windows, found, params, classes), options, 1)
    return in_loop(per_tile, graph.to_graph(taken=all_names(per_tile.graph)))


def _receive(
    graph: Graph, recipe: Recipe, name: str, shape: Sequence[int | str | None], dtype: np.dtype[Any]
) -> Received:
    """Declare the inputs for one of the detector's tensors."""
    split = recipe.split or Split()
    port = split.tensors.get(name, recipe.spliced_name(name))
    is_last, in_8_bits = split.is_channels_last(len(shape)), split.is_quantised(dtype.kind)
    shape = [shape[0], *shape[2:], shape[1]] if is_last else shape
    stored = graph.input(port, shape, split.inputs if in_8_bits else dtype)
    scalars = zip(quantisation_inputs(port), (np.dtype(np.float32), stored.dtype), strict=True)
    quantisation = tuple(graph.input(each, (), kind) for each, kind in scalars if in_8_bits)
    received = Received(stored, quantisation, is_last, dtype)
    if port != recipe.spliced_name(name):
        with graph.scope("receive"):
            graph.output(recipe.spliced_name(name), received.whole)
    return received


def _declare_frame_size(graph: Graph, image: ImageInput, options: Options) -> Placement:
    """Where frames lie on the canvas, if the app has put them there."""
    with graph.scope("place"):
        sides: tuple[Size, Size] | None = options.frame
        if sides is None:
            given = ops.maximum(graph.input(FRAME_SIZE_INPUT, [2], np.int64), 1)  # 0 would divide
            sides = given[:1], given[1:]
        placement = place(graph, sides, image.size, options)
    return placement.stretched() if image.ignores_padding else placement


def _input_size(graph: Graph, detector: BareDetector, recipe: Recipe) -> InputSize:
    if (image := image_input(detector.model)) is None:
        if recipe.head.input_size:
            return recipe.head.input_size
        raise OnnxpostError(
            f"a {recipe.head.name} head is decoded by the size of the image, and this model takes "
            "none: set input_size in a head file, or attach to the whole detector"
        )
    if image.fixed_size:
        return image.size
    if recipe.options.standalone and recipe.options.size:
        return recipe.options.size
    if recipe.options.standalone:
        given = graph.input(SIZE_INPUT, [2], np.int64)
        return given[:1], given[1:]
    pixels = graph.existing(recipe.spliced_name(image.name), image.shape, image.dtype)
    return pixels.size(image.spatial_axes[0]), pixels.size(image.spatial_axes[1])


def declare_params(graph: Graph, options: Options, placement: Placement | None = None) -> NmsParams:
    """The thresholds as constants, or as optional inputs of a tunable model."""
    inputs: dict[str, Value] = {}
    for name, value in options.thresholds.items() if options.tunable else ():
        default = None if options.require_thresholds else value
        inputs[name] = graph.input(TUNABLE_INPUTS[name], (), default=default)
    params = NmsParams.of(graph, options, **inputs)
    return replace(params, to_output=placement.boxes_to_frame) if placement else params


def _shape(detector: BareDetector, name: str, tensor: Tensor) -> tuple[int | str, ...]:
    """A length is fixed only if nothing in the model's interface lets it vary."""
    graph = detector.model.graph
    inputs = [declared_shape(value) for value in required_inputs(graph)]
    batches = [shape[0] for shape in inputs if shape and not isinstance(shape[0], int)]
    if image := image_input(detector.model):  # the other inputs follow its batch
        batches = [image.batch] if isinstance(image.batch, str) else []
    own = [declared_shape(value) for value in graph.output if value.name == name]
    resizable = any(not isinstance(length, int) for shape in inputs + own for length in shape[1:])
    shape: list[int | str] = []
    for letter, length in zip(tensor.axes, detector.probe.shape(name), strict=True):
        if letter == "B" and (batches or length is None):
            shape.append(next(filter(None, batches), "batch"))
        elif not length or (resizable and letter in "NHW"):
            shape.append(f"{name}_{letter.lower()}")
        else:
            shape.append(length)
    return tuple(shape)
