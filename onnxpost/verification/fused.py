"""Proving a fused model. Nothing can be planted in it: the head's tensors no longer exist.

Its rows are compared with the original's tensors at every anchor, and its detections with the
reference's at thresholds low enough that the detector finds some. Both are done by patches and
in the dense form.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from onnxpost.heads.evidence import as_table
from onnxpost.images import ImageSource
from onnxpost.model.interface import image_input
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Session, Tensors
from onnxpost.options import TUNABLE_INPUTS
from onnxpost.recipe import Recipe
from onnxpost.reference.arrays import Array
from onnxpost.reference.head import decode
from onnxpost.scenes import generate_scene
from onnxpost.splice.fuse.marks import ANCHORS, FEW, ROWS
from onnxpost.verification.checks import (
    case,
    check,
    check_whole,
    judge_run,
    require_tensors,
    settings,
)
from onnxpost.verification.drive import Driver, Run
from onnxpost.verification.levers import expose, lever, marked, with_levers
from onnxpost.verification.replay import Fault
from onnxpost.verification.report import Verification

_SCENE_SIZE = 320
_CANDIDATES = (20, 150)  # how many anchors the lowered thresholds let pass
_SCATTERED_SHARE = 0.03


def check_any(
    original: Probe, spliced: onnx.ModelProto, recipe: Recipe, images: Sequence[ImageSource] = ()
) -> Verification:
    """`checks.check`, for a model that may be fused."""
    rows = {
        name: node.output[0]
        for index, name in enumerate(recipe.outputs)
        for node in marked(spliced, ROWS.format(index))
    }
    if not (recipe.options.fuse and rows):
        return check(original, spliced, recipe, images)
    report = Verification()
    with case(report, "the model"):
        others = {recipe.spliced_name(name) for name in recipe.outputs if name not in rows}
        require_tensors(spliced, others)
        _check_constants(spliced, recipe)
        driver = Driver(original, spliced, recipe)
        runs = on_scene(driver) + driver.on_noise()
        _check_rows(spliced, recipe, rows, runs, report)
        _check_lowered(spliced, recipe, runs, report)
        check_whole(driver, spliced, runs, images, report)
    return report


def on_scene(driver: Driver) -> list[Run]:
    """A run on a generated scene, if the model takes images."""
    if image_input(driver.original.model) is None:
        return []
    return [driver.on_image(generate_scene(0, _SCENE_SIZE).image)]


def _paths(fused: onnx.ModelProto) -> dict[str, Tensors]:
    """The feeds that force each way to a convolution's result."""
    if not any(marked(fused, FEW)):
        return {"fused": {lever(FEW): np.array([True])}}
    return {name: {lever(FEW): np.array([name != "dense"])} for name in ("patches", "dense")}


def _check_constants(fused: onnx.ModelProto, recipe: Recipe) -> None:
    """The checks below set some of these themselves, and would not see a wrong one."""
    options = recipe.options
    wanted = np.isin(range(recipe.head.width("classes")), options.classes or ())
    defaults = {tensor.name: tensor for tensor in fused.graph.initializer}
    for name, value in (options.thresholds | {"classes": wanted}).items():
        stored = [node.attribute[0].t for node in marked(fused, name) if node.op_type == "Constant"]
        if options.tunable and TUNABLE_INPUTS.get(name) in defaults:
            stored.append(defaults[TUNABLE_INPUTS[name]])
        for array in map(numpy_helper.to_array, stored):
            if not np.array_equal(array, np.asarray(value, array.dtype)):
                raise Fault(f"its {name} is {array}, not {value} as the recipe says")


def _check_rows(
    fused: onnx.ModelProto,
    recipe: Recipe,
    rows: dict[str, str],
    runs: Sequence[Run],
    report: Verification,
) -> None:
    """`rows` names the fused model's rows for each of the original's tensors that is gone."""
    head = recipe.head
    levels = {ANCHORS.format(i): level for i, level in enumerate(head.by_level(recipe.outputs))}
    model = with_levers(fused, dict.fromkeys(levels, np.int64) | {FEW: np.bool_})
    expose(model, list(rows.values()))
    session, rng = Session(model), np.random.default_rng(0)
    for run in runs:
        for share in (1, _SCATTERED_SHARE):
            feeds, expected = dict(run.feeds), dict[str, tuple[Array, Array]]()
            for label, level in levels.items():
                tables = {n: as_table(run.tensors[n], t.axes, head.row_width(t)) for t, n in level}
                count = tables[level[0][1]].shape[1]
                chosen = np.sort(rng.permutation(count)[: int(np.ceil(count * share))])
                feeds[lever(label)] = chosen
                expected |= {name: (table, chosen) for name, table in tables.items()}
            for path, forcing in _paths(fused).items():
                with case(report, f"the rows of the candidates ({path})"):
                    for name, found in zip(rows, session(feeds | forcing).values(), strict=True):
                        _compare_rows(name, found, *expected[name])


def _compare_rows(name: str, found: Array, table: Array, anchors: Array) -> None:
    expected = table[:, anchors]
    if found.size != expected.size:
        raise Fault(f"they do not have the shape of {name}; is that the right original?")
    found = found.reshape(expected.shape)
    # Rounding follows the largest value of a column.
    scale = abs(table).max((0, 1), where=np.isfinite(table), initial=0)
    if len(wrong := np.argwhere(~np.isclose(found, expected, 0, 1e-6 + 1e-4 * scale, True))):
        first = tuple(wrong[0])
        raise Fault(
            f"{name} has {expected[first]:.6g} at anchor {anchors[first[1]]}, column {first[2]}, "
            f"and the fused model {found[first]:.6g}; is that the right original?"
        )


def _check_lowered(
    fused: onnx.ModelProto, recipe: Recipe, runs: Sequence[Run], report: Verification
) -> None:
    """The whole model, reporting every class, at thresholds that the best anchors pass."""
    session = Session(with_levers(fused, {"score": np.float32, "classes": np.bool_, FEW: np.bool_}))
    every_class = {lever("classes"): np.ones(recipe.head.width("classes"), bool)}
    *_, (options, overrides) = settings(recipe.options)
    for run in runs:
        for score in _thresholds(recipe, run):
            lowered = dict.fromkeys([lever("score"), TUNABLE_INPUTS["score"]], np.array(score))
            tried = recipe.replace(options=options.replace(score=float(score), classes=None))
            for path, forcing in _paths(fused).items():
                with case(report, f"at score {score:.3g} ({path})"):
                    outputs = session(run.feeds | overrides | lowered | every_class | forcing)
                    judge_run(outputs, run, tried, report, exact=False)


def _thresholds(recipe: Recipe, run: Run) -> Iterator[np.float32]:
    scores = decode(recipe.head, [run.tensors[name] for name in recipe.outputs], run.size)[1]
    best = np.sort(np.nan_to_num(scores).max(2).ravel())[::-1]
    for count in _CANDIDATES:
        yield np.float32(best[:count][-1].clip(0, 1) * 0.99)
