"""The check of a model on another execution provider, against the same model on the CPU."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnxpost.check.verification.driver import Driver
from onnxpost.check.verification.report import Fault, OnProvider
from onnxpost.check.verification.synthetic.cases import synthetic_cases
from onnxpost.check.verification.synthetic.encode import encode_objects
from onnxpost.graphs import Graph
from onnxpost.inference.layouts import to_padded
from onnxpost.inference.result import Result
from onnxpost.model.runtime import IdleProvider, Provider, Session, Tensors
from onnxpost.model.structure import all_nodes, extract
from onnxpost.model.support import is_ours
from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry.iou import iou
from onnxpost.reference.suppression.candidates import thresholds
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import FRAME_INPUT, Options
from onnxpost.utils.images import readable_images


class Slack(NamedTuple):
    """How far rounding through a whole network can move a detection."""

    name: str
    score: float  # also in an IoU, and as a share of a box's longer side
    coordinate: float  # as a share of the coordinate


FLOAT32, FLOAT16 = Slack("float32", 2e-3, 1e-5), Slack("float16", 0.04, 2e-3)
INT8 = Slack("int8", 0.1, 2e-3)  # providers round quantised sums in their own ways


def check_provider(driver: Driver, provider: Provider) -> None:
    """On full and empty frames and on the user's photos, the provider finds what the CPU finds."""
    session = Session(driver.model, providers=[provider])
    nodes = Counter((is_ours(name), ep == session.provider) for name, ep in session.nodes().items())
    is_int8 = any("QuantizeLinear" in node.op_type for node in all_nodes(driver.model))
    slack = _precision(provider)
    counts = [(nodes[ours, True], nodes[ours, True] + nodes[ours, False]) for ours in (False, True)]
    report = OnProvider(session.provider, (INT8 if is_int8 else slack).name, counts[0], counts[1])
    driver.report.provider = report

    def compare(
        model: onnx.ModelProto, there: Session, inputs: dict[str, Tensors], slack: Slack
    ) -> None:
        here = Session(model)
        for title, feeds in inputs.items():
            with driver.case(f"on {report.name}, {title}"):
                cpu, other = (to_padded(each(feeds), driver.recipe) for each in (here, there))
                for image in range(len(cpu["count"])):
                    pair = Result.of(cpu, image), Result.of(other, image)
                    compare_results(*pair, driver.recipe.options, slack, report)

    compare(driver.model, session, dict(_frames(driver)), INT8 if is_int8 else slack)
    options = driver.recipe.options
    if not (options.fuse or options.tile or driver.recipe.chain):
        part, inputs = _with_synthetic_outputs(driver)
        try:
            compare(part, Session(part, providers=[provider]), inputs, slack)
        except IdleProvider:  # then all of our nodes run on the CPU
            report.compared += driver.report.compared
    if not (report.compared or driver.report.faults):
        raise Fault(f"there were no detections to compare on {report.name}: give photos")


def _precision(provider: Provider) -> Slack:
    """Measured on one convolution, since a provider may compute float32 tensors in fewer bits."""
    graph, x = Graph(), np.random.default_rng(0).uniform(1, 2, (1, 32, 8, 8)).astype(np.float32)
    graph.output(
        "y",
        graph.op("Conv", graph.input("x", x.shape), graph.constant(np.eye(32)[..., None, None])),
    )
    try:
        error = abs(Session(graph.to_model(), providers=[provider])({"x": x})["y"] - x).max()
    except IdleProvider:
        return FLOAT16
    return FLOAT32 if error < 1e-5 else FLOAT16


def _frames(driver: Driver) -> Iterator[tuple[str, Tensors]]:
    """The empty frame lies between full ones, since a provider may keep state between runs."""
    options, scene = driver.recipe.options, generate_scene(0, 320).image
    if driver.original.image is None:
        yield "noise", driver.noise[0].feeds
        return
    pictures = [("a generated image", scene), ("an empty frame", np.full_like(scene, 114))]
    for title, rgb in (*pictures, *readable_images(driver.images), pictures[0]):
        if options.tile:
            frames = {FRAME_INPUT: driver.frames_of(rgb, options.camera)}
            yield title, driver.original.samples[0].feeds | next(driver.settings())[1] | frames
        else:
            yield title, driver.on_image(rgb).feeds


def _with_synthetic_outputs(driver: Driver) -> tuple[onnx.ModelProto, dict[str, Tensors]]:
    """Our nodes alone, and objects to feed them: the detector may find none in any picture."""
    recipe, run = driver.recipe, driver.noise[0]
    head, like = recipe.head, [run.tensors[name] for name in recipe.outputs]
    cases = synthetic_cases(
        recipe.options, head.width("classes"), run.size, placement=run.placement
    )
    batch, inputs = len(like[0]) if "B" in head.tensors[0].axes else 1, {}
    for title in ("a crowd", "no objects", "objects across the edges"):
        encoded = encode_objects(head, like, [cases[title]] * batch, run.size)
        tensors = driver.renamed(driver.stored(dict(zip(recipe.outputs, encoded, strict=True))))
        inputs[title] = run.feeds | tensors
    cuts = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in tensors.items()
    ]
    return extract(driver.model, [value.name for value in driver.model.graph.output], cuts), inputs


def compare_results(
    cpu: Result, other: Result, options: Options, slack: Slack, report: OnProvider
) -> None:
    """Pair the detections. Each that has no partner must be one that rounding can tip."""
    sides = (cpu.boxes[:, 2:] - cpu.boxes[:, :2]).max(1, initial=0)
    room = slack.score * sides + slack.coordinate * abs(cpu.boxes).max(1, initial=1)
    gaps = abs(cpu.boxes[:, None] - other.boxes).max(2, initial=0)
    fits = (gaps <= room[:, None]) & (abs(cpu.scores[:, None] - other.scores) <= slack.score)
    fits &= cpu.labels[:, None] == other.labels
    unpaired = [np.ones(len(cpu), bool), np.ones(len(other), bool)]
    for own, theirs in sorted(np.argwhere(fits).tolist(), key=lambda pair: gaps[*pair]):
        if unpaired[0][own] and unpaired[1][theirs]:
            unpaired[0][own] = unpaired[1][theirs] = False
            report.compared += 1
            report.box_error = max(report.box_error, float(gaps[own, theirs]))
            report.score_error = max(
                report.score_error, float(abs(cpu.scores[own] - other.scores[theirs]))
            )
            if gaps[own, theirs] == gaps[own].min():  # else it may come from another anchor
                _compare_extras(cpu, own, other, theirs, room[own], slack)
    if not (unexplained := _unexplained((cpu, other), unpaired, options, slack)).any():
        return
    row = int(unexplained.argmax())
    found, row, what = (
        (cpu, row, "is missing") if row < len(cpu) else (other, row - len(cpu), "is extra")
    )
    raise Fault(
        f"class {found.labels[row]} at {found.boxes[row].astype(float).round(1).tolist()} scoring "
        f"{found.scores[row]:.3f} {what} (it has {len(other)} detections, the CPU {len(cpu)})"
    )


def _unexplained(
    sides: tuple[Result, Result], unpaired: list[Array], options: Options, slack: Slack
) -> Array:
    """For the detections of both sides in turn: whether one lacks a partner and an explanation."""
    boxes, scores, labels = (
        np.concatenate([getattr(side, name) for side in sides])
        for name in ("boxes", "scores", "labels")
    )
    alone, is_cpu = np.concatenate(unpaired), np.arange(len(scores)) < len(sides[0])
    floor = max([side.scores.min() for side in sides if len(side) == options.max_det], default=0)
    overlaps = iou(boxes, boxes, options.plus_one) * (is_cpu[:, None] != is_cpu)
    compete = (overlaps > 0) & (options.agnostic | (labels[:, None] == labels))
    tipped = scores <= np.maximum(thresholds(options, labels), floor) + slack.score
    if options.nms_kind.parameter == "iou":
        tipped |= (compete & (abs(overlaps - options.iou) <= slack.score)).any(1)
    # Of two rivals with nearly equal scores, or of two such classes of one box, either may win.
    least = options.iou - slack.score if options.nms_kind.is_hard else min(options.iou, 0.5)
    rivals = (overlaps > least) & (abs(scores[:, None] - scores) <= slack.score)
    tipped |= (rivals & alone).any(1)
    # A box that only one side has also changes the fate of the weaker ones that it overlaps.
    weaker = compete & (scores[:, None] <= scores + slack.score)
    return alone & ~tipped & ~(weaker & alone & tipped).any(1)


def _compare_extras(
    cpu: Result, own: int, other: Result, theirs: int, room: float, slack: Slack
) -> None:
    limits = {"keypoints": 2 * room, "angles": 2 * slack.score, "masks": 0}
    for name, limit in limits.items():
        if getattr(cpu, name) is None:
            continue
        a, b = getattr(cpu, name)[own], getattr(other, name)[theirs]
        # A mask may differ along the edges of its box.
        edges = 4 * (room + 1) * (cpu.boxes[own, 2:] - cpu.boxes[own, :2]).max()
        if (a != b).sum() > edges if name == "masks" else abs(a - b).max() > limit:
            raise Fault(f"the {name} of the detection that scores {cpu.scores[own]:.3f} differ")
