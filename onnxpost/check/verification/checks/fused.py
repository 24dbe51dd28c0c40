"""The checks of a fused model.

The detector's output tensors no longer exist in it, so synthetic objects cannot be written into
them. Instead, its rows are compared with the original's tensors at every anchor, and its
detections with the reference's at thresholds so low that the detector finds some.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from onnxpost.check.verification.checks.plain import check_whole_model
from onnxpost.check.verification.compare.outputs import compare_outputs
from onnxpost.check.verification.driver import Driver, Run
from onnxpost.check.verification.report import Fault
from onnxpost.check.verification.tolerances import network_slack
from onnxpost.model import structure
from onnxpost.model.interface import threshold_feeds
from onnxpost.model.prune import prune
from onnxpost.model.runtime import Session, Tensors
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode import as_table, decode
from onnxpost.reference.suppression import shorter_sides
from onnxpost.rewrite.fusing.table import ANCHORS, FEW, ROWS
from onnxpost.spec.options import FRAME_INPUT, LONGEST_SIDE, TUNABLE_INPUTS
from onnxpost.spec.recipe import Recipe

_CANDIDATES = (20, 150)  # how many anchors the lowered thresholds let pass
_SCATTERED_SHARE = 0.03


def row_tensors(driver: Driver) -> dict[str, str]:
    """For each of the original's tensors that fusing removed, the one that holds its rows."""
    return {
        name: node.output[0]
        for index, name in enumerate(driver.recipe.outputs)
        for node in tagged_nodes(driver.model, driver.recipe, ROWS.format(index))
    }


def check(driver: Driver) -> None:
    recipe = driver.recipe
    driver.require_tensors(map(recipe.spliced_name, recipe.outputs - row_tensors(driver).keys()))
    _check_constants(driver)
    tail, runs = _after_backbone(driver)
    _check_rows(driver, tail, [run for run in runs if not run.is_borrowed])
    _check_lowered_thresholds(driver, tail, runs)
    check_whole_model(driver)


def _constants(recipe: Recipe) -> Tensors:
    """By their tags, the constants that choose candidates. A class with no threshold has -1."""
    options, labels = recipe.options, range(recipe.head.width("classes"))
    own = [dict(options.class_score).get(label, -1) for label in labels]
    numbers = {"score": options.score, "class_score": own, "min_size": options.min_size}
    wanted = np.isin(labels, options.classes or labels)
    return {tag: np.array(each, np.float32) for tag, each in numbers.items()} | {"classes": wanted}


def _check_constants(driver: Driver) -> None:
    """The thresholds and classes are the recipe's. The other checks override them."""
    recipe, options = driver.recipe, driver.recipe.options
    defaults = {tensor.name: tensor for tensor in driver.model.graph.initializer}
    for name, value in (_constants(recipe) | options.thresholds).items():
        nodes = tagged_nodes(driver.model, recipe, name)
        stored = [node.attribute[0].t for node in nodes if node.op_type == "Constant"]
        if options.tunable and TUNABLE_INPUTS.get(name) in defaults:
            stored.append(defaults[TUNABLE_INPUTS[name]])
        for array in map(numpy_helper.to_array, stored):
            if not np.array_equal(array, np.asarray(value, array.dtype)):
                raise Fault(f"its {name} is {array}, not {value} as the recipe says")


def _after_backbone(driver: Driver) -> tuple[onnx.ModelProto, list[Run]]:
    """The part of the model that overrides can change, and the generated runs with its feeds.

    So the backbone runs only once on each input.
    """
    graph, runs = driver.model.graph, list[Run]()
    tagged = [name for names in (driver.recipe.tags or {}).values() for name in names]
    fixed = structure.downstream(graph, fed := driver.renamed(driver.original.samples[0].feeds))
    # A borrowed run has another frame, so what also follows from that is not fixed either.
    framing = structure.downstream(graph, [FRAME_INPUT]) - fixed
    framed = (node for node in graph.node if framing & {*structure.reads(node)})
    mixed = {name for node in framed for name in node.output} & fixed
    fixed -= structure.downstream(graph, [*tagged, *TUNABLE_INPUTS.values(), *mixed - fed.keys()])
    fixed -= {value.name for value in graph.input}
    cuts = fixed & structure.upstream(graph, [value.name for value in graph.output], fixed)
    backbone, seen = Session(structure.extract(driver.model, sorted(cuts))), Tensors()
    for run in driver.generated:
        seen = seen if run.is_borrowed else backbone(run.feeds)
        runs.append(replace(run, feeds=run.feeds | seen))
    return structure.part_after(driver.model, {name: x.dtype for name, x in seen.items()}), runs


def _check_rows(driver: Driver, tail: onnx.ModelProto, runs: Sequence[Run]) -> None:
    """For any anchors that we choose, the model computes the rows of the original's tensors."""
    recipe, head, rows = driver.recipe, driver.recipe.head, row_tensors(driver)
    levels = {ANCHORS.format(i): level for i, level in enumerate(head.by_level(recipe.outputs))}
    model = with_overrides(tail, recipe, dict.fromkeys(levels, np.int64) | {FEW: np.bool_})
    _expose(model, list(rows.values()))
    session, rng = Session(model), np.random.default_rng(0)
    for run, share in product(runs, (1, _SCATTERED_SHARE)):
        feeds, expected = dict(run.feeds), dict[str, tuple[Array, Array]]()
        for tag, level in levels.items():
            tables = {n: as_table(run.tensors[n], t.axes, head.row_width(t)) for t, n in level}
            count = tables[level[0][1]].shape[1]
            chosen = np.sort(rng.permutation(count)[: int(np.ceil(count * share))])
            feeds[override_input(tag)] = chosen
            expected |= {name: (table, chosen) for name, table in tables.items()}
        for path, forcing in _paths(driver):
            with driver.case(f"the rows of the candidates ({path})"):
                for name, found in zip(rows, session(feeds | forcing).values(), strict=True):
                    _compare_rows(name, found, *expected[name])


def _check_lowered_thresholds(driver: Driver, tail: onnx.ModelProto, runs: Sequence[Run]) -> None:
    """The detections agree, in every class, at thresholds that the best anchors pass."""
    *_, (recipe, _) = driver.settings()
    types = {tag: array.dtype for tag, array in _constants(recipe).items()}
    session = Session(with_overrides(tail, recipe, types | {FEW: np.dtype(bool)}))
    for run in runs:
        for tried in _lowered(recipe, run):
            fed = {override_input(tag): array for tag, array in _constants(tried).items()}
            fed = run.feeds | threshold_feeds(tried.options) | fed
            for path, forcing in _paths(driver):
                with driver.case(f"at score {tried.options.score:.3g} ({path})"):
                    compare_outputs(session(fed | forcing), run, tried, driver.report)


def _paths(driver: Driver) -> list[tuple[str, Tensors]]:
    """The feeds that force each way of computing a convolution: on patches, or on the whole map."""
    names = ("patches", "dense") if tagged_nodes(driver.model, driver.recipe, FEW) else ("fused",)
    return [(name, {override_input(FEW): np.array([name != "dense"])}) for name in names]


def _compare_rows(name: str, found: Array, table: Array, anchors: Array) -> None:
    expected = table[:, anchors]
    if found.size != expected.size:
        raise Fault(f"they do not have the shape of {name}; is that the right original?")
    found = found.reshape(expected.shape)
    close = np.isclose(found, expected, 0, network_slack(table, (0, 1)), equal_nan=True)
    if not close.all():
        first = tuple(np.argwhere(~close)[0])
        raise Fault(
            f"{name} has {expected[first]:.6g} at anchor {anchors[first[1]]}, column {first[2]}, "
            f"and the fused model {found[first]:.6g}; is that the right original?"
        )


def _lowered(recipe: Recipe, run: Run) -> Iterator[Recipe]:
    """The recipe with thresholds, and a least size, that some of the best anchors pass."""
    options, tensors = recipe.options, [run.tensors[name] for name in recipe.outputs]
    boxes, scores = decode(recipe.head, tensors, run.size)
    boxes = (run.placement.boxes_to_frame(boxes) if options.preprocess else boxes).reshape(-1, 4)
    best = np.nan_to_num(scores).max(2).ravel()
    for count in _CANDIDATES:
        chosen = np.argsort(-best)[:count]
        score = float(np.float32(best[chosen[-1]].clip(0, 1) * 0.99))
        labels = range(scores.shape[2] if options.class_score else 0)
        own = {label: score ** (0.98 if label % 2 else 1.02) for label in labels}
        sides = np.nan_to_num(shorter_sides(boxes[chosen], options)).clip(0, LONGEST_SIDE)
        least = float(np.median(sides)) * 0.99 if options.min_size else 0
        changed = options.replace(score=score, classes=None, class_score=own, min_size=least)
        yield recipe.replace(options=changed)


def tagged_nodes(model: onnx.ModelProto, recipe: Recipe, tag: str) -> list[onnx.NodeProto]:
    """The nodes, in any subgraph, whose output has this tag."""
    names = (recipe.tags or {}).get(tag, ())
    return [node for node in structure.all_nodes(model) if node.output and node.output[0] in names]


def with_overrides(
    model: onnx.ModelProto, recipe: Recipe, types: Mapping[str, DTypeLike]
) -> onnx.ModelProto:
    """A copy in which the tensors with these tags are fed, under the names of `override_input`."""
    model = structure.copy_of(model)
    for tag, dtype in types.items():
        name, element = override_input(tag), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        model.graph.input.append(helper.make_tensor_value_info(name, element, None))
        for node in tagged_nodes(model, recipe, tag):
            node.CopyFrom(helper.make_node("Identity", [name], node.output, node.name))
    return model


def override_input(tag: str) -> str:
    """The name of the input that replaces the tensors with this tag."""
    return f"onnxpost/override/{tag}"


def _expose(model: onnx.ModelProto, names: list[str]) -> None:
    """Make these the only outputs. If they lie in the loop over images, they come stacked."""
    outputs = names
    for node in model.graph.node:
        body = node.attribute[0].g if node.op_type == "Loop" else None
        if body and any(names[0] in inner.output for inner in body.node):
            del body.output[1:]  # the first is the condition
            body.output.extend(map(helper.make_empty_tensor_value_info, names))
            prune(body)
            node.output[:] = outputs = [f"{name}/stacked" for name in names]
    structure.set_outputs(model.graph, outputs)
    prune(model.graph)
