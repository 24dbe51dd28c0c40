"""Detectors to attach to, with frames that are full, empty, and full again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from benchmarks.harness import zoo
from onnxpost.check.verification.synthetic.cases import Objects, synthetic_cases
from onnxpost.graphs import Graph, ops
from onnxpost.inference.frames import from_rgb
from onnxpost.model.runtime import Tensors
from onnxpost.model.structure import metadata_of, opset_of
from onnxpost.rewrite.splicing.append import append
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import Options
from onnxpost.spec.pixels import Camera, PixelFormat
from onnxpost.utils.images import read_image
from onnxpost.workflows.demo import bundled_detector
from tests.rewrite.restoring import forms
from tests.support import parts

SIDE, _ANCHORS, _CLASSES = 160, 525, 3


class BareDetector(NamedTuple):
    model: onnx.ModelProto
    frames: list[Tensors]
    photos: Sequence[np.ndarray] = ()  # the frames, as `verify` takes them
    heads: Sequence[onnx.ModelProto] = ()  # where the model is a backbone to chain them to


def photos() -> list[np.ndarray]:
    crowded, other = generate_scene(1848).image, generate_scene(3).image
    return [crowded, np.full_like(crowded, 200), other]


def _batches(frames: Sequence[np.ndarray], batch: int) -> list[np.ndarray]:
    """The middle batch is empty throughout; the others mix full frames and empty ones."""
    first, empty, last = frames
    return [np.stack([frame, empty, frame][:batch]) for frame in (first, empty, last)]


def shapes_model(batch: int | None = 1, extra: str | None = None) -> onnx.ModelProto:
    """The bundled detector at a fixed size, or with `batch` None as it is."""
    model = onnx.load(bundled_detector())
    if batch is not None:
        shapes = [batch, 3, SIDE, SIDE], [batch, 4 + _CLASSES, _ANCHORS]
        for value, shape in zip((*model.graph.input, *model.graph.output), shapes, strict=True):
            value.CopyFrom(helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape))
    return model if extra is None else _with_extra(model, batch or 1, extra)


def _with_extra(model: onnx.ModelProto, batch: int, extra: str) -> onnx.ModelProto:
    """Keypoints at a box's centre; an angle from its place; or masks of what is dark in it."""
    graph = Graph(opset_of(model))
    rows = graph.existing("output0", [batch, 4 + _CLASSES, _ANCHORS], np.float32)
    x, y, score = rows[:, :1], rows[:, 1:2], rows[:, 4:5]
    columns, metadata = {
        "keypoints": ([x, y, score, x + 4, y, score], {"task": "pose", "kpt_shape": "[2, 3]"}),
        "angles": ([(x + y) / 200], {"task": "obb"}),
        "masks": ([x * 0 - 2] * 32, {"task": "segment"}),
    }[extra]
    graph.output("rows", ops.concat([rows, *columns], 1))
    if extra == "masks":
        image = graph.existing("images", [batch, 3, SIDE, SIDE], np.float32)
        weights, bias = np.full((32, 3, 4, 4), 1 / 48), np.full(32, -0.68)
        constants = (graph.constant(each.astype(np.float32)) for each in (weights, bias))
        light = graph.op("Conv", image, *constants, strides=[4, 4], kernel_shape=[4, 4])
        graph.output("prototypes", light.shaped(batch, 32, SIDE // 4, SIDE // 4))
    extended = append(model, graph, {})
    helper.set_model_props(extended, metadata_of(model) | metadata)
    return extended


def shapes(batch: int | None = 1, extra: str | None = None) -> BareDetector:
    planes = [photo.transpose(2, 0, 1) / np.float32(255) for photo in photos()]
    frames = [{"images": each} for each in _batches(planes, batch or 3)]
    return BareDetector(shapes_model(batch, extra), frames, photos())


def shapes_on_frames(
    pixels: PixelFormat = "rgb", extra: str | None = None, batch: int | None = 1
) -> BareDetector:
    """Frames that are only padded, that grow, and that shrink: each ratio takes its own path."""
    crowded, empty, other = photos()
    sized = [crowded[:122], empty[:50, :50], other[:130, :140]]
    sized += [other.repeat(times, 0).repeat(times, 1)[:, : 126 * times] for times in (2, 3, 6)]
    sized.append(other.repeat(5, 0).repeat(5, 1)[::2, :640:2])
    frames = [{"image": from_rgb(photo, Camera(pixels))[None]} for photo in sized]
    return BareDetector(shapes_model(batch, extra), frames, sized)


def shapes_on_mosaics() -> BareDetector:
    """Frames of several tiles, whose edges cut objects, and a frame of one."""
    crowded, empty, other = photos()
    sized = [np.hstack([crowded, other]), np.tile(empty, (2, 2, 1)), other]
    return BareDetector(shapes_model(), [{"image": each[None]} for each in sized], sized)


def shapes_resized() -> BareDetector:
    """A fixed export, with frames for a batch of 2 at 96 x 128."""
    frames = [{"images": frame["images"][:2, :, :96, :128].copy()} for frame in shapes(3).frames]
    return BareDetector(shapes_model(), frames, photos())


def shapes_with_nms() -> BareDetector:
    outputs, nodes, _ = forms.FORMS["filtered, with class offsets"]
    return shapes()._replace(model=forms.with_nms(outputs, nodes))


def real(name: str, photo: str) -> BareDetector:
    """A detector of the zoo on a photo and on a blank frame, for --preprocess."""
    pixels = read_image(zoo() / "images" / photo)
    frames = [pixels, np.full_like(pixels, 114)]
    model = onnx.load(zoo() / "models" / f"{name}.onnx")
    return BareDetector(model, [{"image": frame[None]} for frame in frames], frames)


def two_stage(opset: int, boxes: int) -> BareDetector:
    """Untrained networks of a Mask R-CNN, which find much in noise and nothing in zeros."""
    noise = np.random.default_rng(0).normal(size=(3, 3, 64, 96)).astype(np.float32)
    frames = [{"image": each} for each in _batches([noise[0], 0 * noise[1], noise[2]], 2)]
    heads = parts.box_head(opset, widths=(5, 4 * boxes)), parts.mask_head(opset, classes=boxes)
    return BareDetector(parts.backbone(opset), frames, heads=heads)


def synthetic(opset: int, batch: int = 1, ties: bool = False) -> BareDetector:
    """A detector that hands on its inputs: clusters of boxes, some with a second label."""
    crowd = synthetic_cases(Options(), _CLASSES, (SIDE, SIDE))["a crowd"]
    if not ties:
        crowd.scores[:] *= np.random.default_rng(0).uniform(0.9, 1, crowd.scores.shape)
    return _handing_on(crowd, opset, batch)


def crowd() -> BareDetector:
    """The clusters of `synthetic`, after 1,200 better anchors that all have the same box."""
    boxes, scores = synthetic_cases(Options(), _CLASSES, (SIDE, SIDE))["a crowd"]
    rng = np.random.default_rng(0)
    boxes = np.vstack([np.tile([10, 10, 50, 50], (1200, 1)), boxes])
    scores = np.vstack(
        [rng.uniform(0.9, 1, (1200, _CLASSES)), scores * rng.uniform(0.8, 0.9, scores.shape)]
    )
    return _handing_on(Objects(boxes, scores), 17, 1)


def _handing_on(objects: Objects, opset: int, batch: int) -> BareDetector:
    graph, stacks = Graph(opset), {}
    for name, table in objects._asdict().items():
        graph.output(f"all_{name}", graph.input(f"given_{name}", [batch, *table.shape]))
        frames = np.array([table, 0 * table, table[::-1]], np.float32)
        stacks[f"given_{name}"] = _batches(list(frames), batch)
    feeds = [dict(zip(stacks, each, strict=True)) for each in zip(*stacks.values(), strict=True)]
    return BareDetector(graph.to_model(), feeds)
