"""The checks of the nodes around the per-tile model, which is checked like any other model."""

import numpy as np
import onnx
from onnx import helper

from onnxpost.check.verification.compare.outputs import check_close, compare, padded, unpadded
from onnxpost.check.verification.compare.rounding import Decoded
from onnxpost.check.verification.driver import Driver, noise_image
from onnxpost.check.verification.report import Fault
from onnxpost.check.verification.synthetic.post_processor import PostProcessor
from onnxpost.inference.frames import frame_size, from_rgb
from onnxpost.model.interface import dtype_of
from onnxpost.model.prune import prune
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import copy_of, extract
from onnxpost.model.tiled import inner_name, tile_loop
from onnxpost.reference.arrays import Array
from onnxpost.reference.frames.tiles import join_fragments, join_pairs, tile_windows
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import FRAME_INPUT, Options
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.tiles import RAW_SCORES, tile_step

_OBJECTS = 60
# These keep the frames small where tiles are huge.
_SHORT_SIDE, _LARGEST_GRID_SIDE = 320, 1280
# For each output of the per-tile model, its type under the name of the Loop's stack of it.
Stacks = dict[str, onnx.ValueInfoProto]


def check(driver: Driver) -> None:
    _check_crops(driver)
    _check_merge(driver)
    _check_whole_model(driver)


def _check_crops(driver: Driver) -> None:
    """The per-tile model is given the right windows of noise, as their sums show."""
    model, options = copy_of(driver.model), driver.recipe.options
    body = (loop := tile_loop(model)).attribute[0].g
    tile, wide, total = (inner_name(name) for name in (FRAME_INPUT, "wide", "sum"))
    body.node.append(helper.make_node("Cast", [tile], [wide], wide, to=onnx.TensorProto.DOUBLE))
    body.node.append(helper.make_node("ReduceSum", [wide], [total], total, keepdims=0))
    del body.output[1:], loop.output[1:]
    body.output.append(helper.make_tensor_value_info(total, onnx.TensorProto.DOUBLE, []))
    prune(body)
    session = Session(extract(model, loop.output))
    for size in _frame_sizes(options):
        rgb, windows = noise_image(size), tile_windows(size, options)
        (sums,) = session(driver.feeds_for(rgb)).values()
        crops = [rgb[top:bottom, left:right] for left, top, right, bottom in windows]
        if sums.tolist() != [from_rgb(each, options.of_a_tile.camera).sum() for each in crops]:
            raise Fault(f"a frame of {size[1]}x{size[0]} is not cut into tiles as the recipe says")


def _check_merge(driver: Driver) -> None:
    """The nodes after the Loop merge objects that we cut along the tiles ourselves."""
    stacks, rng = _stacks(driver.model), np.random.default_rng(0)
    session = PostProcessor(driver.model, {each.name: dtype_of(each) for each in stacks.values()})
    for recipe, thresholds in driver.settings():
        for size in _frame_sizes(recipe.options):
            found = _cut_objects(stacks, recipe, tile_windows(size, recipe.options), rng)
            feeds = driver.feeds_for(np.zeros((*size, 3), np.uint8)) | thresholds | found
            with driver.case(f"objects in the tiles of a frame of {size[1]}x{size[0]}"):
                _compare(driver, recipe, feeds | session(feeds), size)


def _check_whole_model(driver: Driver) -> None:
    """On a scene of two tiles and on the user's images, the model merges what its Loop finds."""
    model, options = copy_of(driver.model), driver.recipe.options
    model.graph.output.extend(onnx.ValueInfoProto(name=v.name) for v in _stacks(model).values())
    session, scene = Session(model), generate_scene(0).image

    def check_image(rgb: Array) -> None:
        size = frame_size((feeds := driver.feeds_for(rgb))[FRAME_INPUT][0], options.camera)
        _compare(driver, driver.recipe, session(feeds), size)

    rows, columns = (np.arange(side) % len(scene) for side in _frame_sizes(options)[:2][-1])
    with driver.case("a generated image"):
        check_image(scene[rows][:, columns])
    driver.for_each_image(check_image)


def _compare(driver: Driver, recipe: Recipe, seen: Tensors, size: tuple[int, int]) -> None:
    """`seen` has the model's outputs, and the detections [T, 1, K, ...] of the tiles."""
    options, windows = recipe.options, tile_windows(size, recipe.options)
    found = {name: seen[value.name] for name, value in _stacks(driver.model).items()}
    places = np.nonzero(found[RAW_SCORES] > 0)
    rows = {name: values[places] for name, values in found.items() if name != "count"}
    origins = windows[places[0], :2].astype(np.float32)
    boxes, labels = rows["boxes"] + np.tile(origins, 2), rows["labels"]
    boxes = np.c_[boxes, rows["angles"]] if "angles" in rows else boxes
    join = join_fragments if recipe.version > 1 else join_pairs
    boxes, scores = join(boxes, rows[RAW_SCORES], labels, places[0], windows, options)
    table = np.zeros((len(boxes), recipe.head.width("classes")), np.float32)
    table[np.arange(len(boxes)), labels] = scores
    # Each tile has chosen its candidates already.
    merging = options.replace(top_k=None, top_k_per="image", classes=None, min_size=0)
    extras = {name: rows[name].shape[1:] for name in rows.keys() & {"angles", "keypoints"}}
    (answer,) = unpadded(padded(seen, recipe), 1, options, extras)
    kept = compare(answer, Decoded(boxes, table, boxes), merging, driver.report, exact=True)
    if "keypoints" in rows:
        rows["keypoints"][..., :2] += origins[:, None]
        check_close("keypoints", answer["keypoints"], rows["keypoints"][kept.anchors])


def _cut_objects(
    stacks: Stacks, recipe: Recipe, windows: Array, rng: np.random.Generator
) -> Tensors:
    """Objects of all sizes, as a detector that misses some would report them in each window."""
    head, options, side = recipe.head, recipe.options, recipe.options.tile or 0
    centres = rng.random((_OBJECTS, 2)) * windows[0, 2:]
    halves = side * rng.uniform(0.1, 0.6, (_OBJECTS, 1)) ** 2 * rng.uniform(1, 2, (_OBJECTS, 2))
    labels = rng.choice(range(head.width("classes"))[head.foreground][-2:], _OBJECTS)
    angles = rng.uniform(-0.3, 0.3, _OBJECTS)
    lowest = max([options.score, *dict(options.class_score).values()])
    found = {}
    for name, value in stacks.items():
        lengths = [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]]
        found[name] = np.zeros((len(windows), 1, *lengths), dtype_of(value))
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
    return {value.name: found[name] for name, value in stacks.items()}


def _stacks(model: onnx.ModelProto) -> Stacks:
    loop, prefix = tile_loop(model), inner_name("")
    pairs = zip(loop.output, loop.attribute[0].g.output[1:], strict=True)
    return {v.name.removeprefix(prefix): helper.make_value_info(name, v.type) for name, v in pairs}


def _frame_sizes(options: Options) -> list[tuple[int, int]]:
    """Frames of one tile, of two in a row, and of a grid or a column. Sides are even."""
    if options.frame:
        return [options.camera.turned(options.frame)]
    side, step = options.tile or 0, tile_step(options)
    short = min(side // 2, _SHORT_SIDE)
    grid = side + step // 2, side + step + 4 if side <= _LARGEST_GRID_SIDE else short
    sizes = (short, side), (short, side + step), grid
    return [(height // 2 * 2, width // 2 * 2) for height, width in sizes]
