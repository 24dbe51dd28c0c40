"""The checks of the nodes around the per-tile model, which is checked like any other model."""

import numpy as np
import onnx
from onnx import helper

from onnxpost.check.verification.compare.detections import compare
from onnxpost.check.verification.compare.outputs import compare_extras
from onnxpost.check.verification.driver import Driver
from onnxpost.check.verification.report import Fault
from onnxpost.check.verification.synthetic.post_processor import PostProcessor
from onnxpost.inference.frames import frame_size, from_rgb
from onnxpost.inference.layouts import to_padded
from onnxpost.model.interface import dtype_of
from onnxpost.model.prune import prune
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import copy_of, extract
from onnxpost.model.tiled import inner_name, tile_loop
from onnxpost.reference.arrays import Array
from onnxpost.reference.frames.tiles import join_fragments, join_pairs, tile_windows
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import FRAME_INPUT, Options
from onnxpost.spec.tiles import RAW_SCORES, tile_step
from onnxpost.utils.images import readable_images

_OBJECTS = 60
# These keep the frames small where tiles are huge.
_SHORT_SIDE, _LARGEST_GRID_SIDE = 320, 1280


def check_crops(driver: Driver) -> None:
    """The per-tile model is given the right windows of noise, as their sums show."""
    model, options = copy_of(driver.model), driver.recipe.options
    body = (loop := tile_loop(model)).attribute[0].g
    tile, wide, total = (inner_name(name) for name in (FRAME_INPUT, "wide", "sum"))
    body.node.append(helper.make_node("Cast", [tile], [wide], wide, to=onnx.TensorProto.DOUBLE))
    body.node.append(helper.make_node("ReduceSum", [wide], [total], total, keepdims=0))
    del body.output[1:], loop.output[1:]
    body.output.append(helper.make_tensor_value_info(total, onnx.TensorProto.DOUBLE, []))
    prune(body)
    session, rng = Session(extract(model, loop.output)), np.random.default_rng(0)
    for size in _frame_sizes(options):
        rgb = rng.integers(0, 256, (*size, 3), np.uint8)
        (sums,) = session({FRAME_INPUT: driver.frames_of(rgb, options.camera)}).values()
        crops = [
            rgb[top:bottom, left:right] for left, top, right, bottom in tile_windows(size, options)
        ]
        if sums.tolist() != [from_rgb(each, options.of_a_tile.camera).sum() for each in crops]:
            raise Fault(f"a frame of {size[1]}x{size[0]} is not cut into tiles as the recipe says")


def check_merge(driver: Driver) -> None:
    """The nodes after the Loop merge objects that we cut along the tiles ourselves."""
    stacks, rng = _stacks(driver.model), np.random.default_rng(0)
    session = PostProcessor(driver.model, {name: dtype_of(each) for name, each in stacks.items()})
    for options, thresholds in driver.settings():
        for size in _frame_sizes(options):
            feeds = {FRAME_INPUT: _blank_frame(size, options)[None]} | thresholds
            found = _cut_objects(driver, tile_windows(size, options), options, rng)
            feeds |= {name: found[_own_name(value)] for name, value in stacks.items()}
            with driver.case(f"objects in the tiles of a frame of {size[1]}x{size[0]}"):
                _compare(driver, session(feeds), found, size, options)


def check_whole_model(driver: Driver) -> None:
    """On a scene of two tiles and on the user's images, the model merges what its Loop finds."""
    model, (options, thresholds) = copy_of(driver.model), next(driver.settings())
    stacks = _stacks(model)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, stacks))
    session, others = Session(model), driver.renamed(driver.original.samples[0].feeds) | thresholds

    def check(title: str, rgb: Array) -> None:
        (frame,) = driver.frames_of(rgb, options.camera)
        with driver.case(title):
            outputs = session(others | {FRAME_INPUT: frame[None]})
            found = {_own_name(value): outputs.pop(name) for name, value in stacks.items()}
            _compare(driver, outputs, found, frame_size(frame, options.camera), options)

    height, width = _frame_sizes(options)[:2][-1]
    scene = generate_scene(0).image
    check(
        "a generated image", scene[np.arange(height) % len(scene)][:, np.arange(width) % len(scene)]
    )
    before = driver.report.compared
    for title, rgb in readable_images(driver.images):
        check(title, rgb)
    driver.report.compared_in_images += driver.report.compared - before


def _compare(
    driver: Driver, outputs: Tensors, found: Tensors, size: tuple[int, int], options: Options
) -> None:
    """Compare `outputs` with the reference's merge of the detections [T, 1, K, ...] of tiles."""
    windows, places = tile_windows(size, options), np.nonzero(found[RAW_SCORES] > 0)
    rows = {name: values[places] for name, values in found.items() if name != "count"}
    origins = windows[places[0], :2].astype(np.float32)
    boxes, extras = rows["boxes"] + np.tile(origins, 2), {}
    if "angles" in rows:
        boxes = np.c_[boxes, rows["angles"]]
    if "keypoints" in rows:
        extras["keypoints"] = rows["keypoints"][None]
        extras["keypoints"][..., :2] += origins[:, None]
    labels, join = rows["labels"], join_fragments if driver.recipe.version > 1 else join_pairs
    boxes, scores = join(boxes, rows[RAW_SCORES], labels, places[0], windows, options)
    table = np.zeros((1, len(boxes), driver.recipe.head.width("classes")), np.float32)
    table[0, np.arange(len(boxes)), labels] = scores
    # Each tile has chosen its candidates already.
    merging = options.replace(top_k=None, top_k_per="image", classes=None, min_size=0)
    padded = to_padded(outputs, driver.recipe)
    matched = compare(padded, boxes[None], table, merging, driver.report, exact=True)
    compare_extras(padded, extras, matched, options.max_det)


def _cut_objects(
    driver: Driver, windows: Array, options: Options, rng: np.random.Generator
) -> Tensors:
    """Objects of all sizes, as a detector that misses some would report them in each window."""
    head, side = driver.recipe.head, options.tile or 0
    centres = rng.random((_OBJECTS, 2)) * windows[0, 2:]
    halves = side * rng.uniform(0.1, 0.6, (_OBJECTS, 1)) ** 2 * rng.uniform(1, 2, (_OBJECTS, 2))
    labels = rng.choice(range(head.width("classes"))[head.foreground][-2:], _OBJECTS)
    angles = rng.uniform(-0.3, 0.3, _OBJECTS)
    lowest = max([options.score, *dict(options.class_score).values()])
    found = {}
    for value in _stacks(driver.model).values():
        lengths = [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]]
        found[_own_name(value)] = np.zeros((len(windows), 1, *lengths), dtype_of(value))
    for tile, window in enumerate(windows):
        boxes = np.c_[centres - halves, centres + halves] + rng.normal(0, side / 400, (_OBJECTS, 4))
        boxes = (boxes - np.tile(window[:2], 2)).clip(0, np.tile(window[2:] - window[:2], 2))
        # Boxes of the whole frame overrule those of tiles, so many would leave little to join.
        found_share = 0.1 if tile == 0 < len(windows) - 1 else 0.7
        visible = (boxes[:, 2:] > boxes[:, :2] + 1).all(1) & (rng.random(_OBJECTS) < found_share)
        seen = np.flatnonzero(visible)[: options.max_det]
        columns = {
            "boxes": boxes[seen],
            "labels": labels[seen],
            "angles": angles[seen],
            RAW_SCORES: lowest + (1 - lowest) * rng.integers(1, 9, len(seen)) / 8,
            "keypoints": rng.random((len(seen), *(head.keypoints or ()))) * side,
        }
        for name in columns.keys() & found.keys():
            found[name][tile, 0, : len(seen)] = columns[name]
    return found


def _stacks(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Each output of the Loop, with the output of the per-tile model that it stacks."""
    loop = tile_loop(model)
    return dict(zip(loop.output, loop.attribute[0].g.output[1:], strict=True))


def _own_name(value: onnx.ValueInfoProto) -> str:
    return value.name.removeprefix(inner_name(""))


def _frame_sizes(options: Options) -> list[tuple[int, int]]:
    """Frames of one tile, of two in a row, and of a grid or a column. Sides are even."""
    if options.frame:
        return [options.camera.turned(options.frame)]
    side, step = options.tile or 0, tile_step(options)
    short = min(side // 2, _SHORT_SIDE)
    grid = side + step // 2, side + step + 4 if side <= _LARGEST_GRID_SIDE else short
    sizes = (short, side), (short, side + step), grid
    return [(height // 2 * 2, width // 2 * 2) for height, width in sizes]


def _blank_frame(size: tuple[int, int], options: Options) -> Array:
    return from_rgb(np.zeros((*size, 3), np.uint8), options.camera)


CHECKS = [check_crops, check_merge, check_whole_model]
