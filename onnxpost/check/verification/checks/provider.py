"""The check of a model on another execution provider, against the same model on the CPU."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnxpost.check.verification.checks.plain import with_objects
from onnxpost.check.verification.compare.rounding import describe
from onnxpost.check.verification.driver import Driver
from onnxpost.check.verification.report import Fault, OnProvider
from onnxpost.check.verification.synthetic.cases import synthetic_cases
from onnxpost.graphs import Graph
from onnxpost.graphs.core.emit import tensor_type
from onnxpost.inference.layouts import to_padded
from onnxpost.inference.result import Result
from onnxpost.model.runtime import IdleProvider, Provider, Session, Tensors
from onnxpost.model.structure import all_nodes, extract
from onnxpost.model.support import is_ours
from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry import iou
from onnxpost.reference.suppression import thresholds
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import Options
from onnxpost.utils.images import readable_images


class Slack(NamedTuple):
    """How far rounding through a whole network can move a detection."""

    name: str
    score: float  # also in an IoU, and as a share of a box's longer side
    coordinate: float  # as a share of the coordinate


FLOAT32, FLOAT16 = Slack("float32", 2e-3, 1e-5), Slack("float16", 0.04, 2e-3)
INT8 = Slack("int8", 0.1, 2e-3)  # providers round quantised sums in their own ways
Inputs = Iterable[tuple[str, Tensors]]  # feeds, each with a title


def check_provider(driver: Driver, provider: Provider, slack: Slack) -> None:
    """On full and empty frames and on the user's photos, the provider finds what the CPU finds."""
    session, options = Session(driver.model, providers=[provider]), driver.recipe.options
    nodes = Counter((is_ours(name), ep == session.provider) for name, ep in session.nodes().items())
    is_int8 = any("QuantizeLinear" in node.op_type for node in all_nodes(driver.model))
    counts = [(nodes[ours, True], nodes[ours, True] + nodes[ours, False]) for ours in (False, True)]
    report = OnProvider(session.provider, (INT8 if is_int8 else slack).name, counts[0], counts[1])
    driver.report.provider = report

    def compare(model: onnx.ModelProto, there: Session, inputs: Inputs, slack: Slack) -> None:
        here = Session(model)
        for title, feeds in inputs:
            with driver.case(f"on {report.name}, {title}"):
                cpu, other = (to_padded(each(feeds), driver.recipe) for each in (here, there))
                for image in range(len(cpu["count"])):
                    pair = Result.of(cpu, image), Result.of(other, image)
                    compare_results(*pair, options, slack, report)

    compare(driver.model, session, _frames(driver), INT8 if is_int8 else slack)
    if not (options.fuse or options.tile or driver.recipe.chain):
        part, inputs = _with_synthetic_outputs(driver)
        try:
            compare(part, Session(part, providers=[provider]), inputs, slack)
        except IdleProvider:  # then all of our nodes run on the CPU
            report.compared += driver.report.compared
    if not (report.compared or driver.report.faults):
        raise Fault(f"there were no detections to compare on {report.name}: give photos")


def precision_of(provider: Provider) -> Slack:
    """Measured on one convolution, since a provider may compute float32 tensors in fewer bits."""
    graph, x = Graph(), np.random.default_rng(0).uniform(1, 2, (1, 32, 8, 8)).astype(np.float32)
    identity = graph.constant(np.eye(32)[..., None, None])
    graph.output("y", graph.op("Conv", graph.input("x", x.shape), identity))
    try:
        error = abs(Session(graph.to_model(), providers=[provider])({"x": x})["y"] - x).max()
    except IdleProvider:
        return FLOAT16
    return FLOAT32 if error < 1e-5 else FLOAT16


def _frames(driver: Driver) -> Inputs:
    """The empty frame lies between full ones, since a provider may keep state between runs."""
    if driver.original.image is None:
        return [("noise", driver.noise[0].feeds)]
    scene = "a generated image", generate_scene(0, 320).image
    empty = "an empty frame", np.full_like(scene[1], 114)
    pictures = chain([scene, empty], readable_images(driver.images), [scene])
    return ((title, driver.feeds_for(rgb)) for title, rgb in pictures)


def _with_synthetic_outputs(driver: Driver) -> tuple[onnx.ModelProto, Inputs]:
    """Our nodes alone, and objects to feed them: the detector may find none in any picture."""
    recipe, run, classes = driver.recipe, driver.noise[0], driver.recipe.head.width("classes")
    titles = "a crowd", "no objects", "objects across the edges"
    cases = synthetic_cases(recipe.options, classes, run.size, placement=run.placement)
    runs = {title: with_objects(driver, run, [cases[title]]) for title in titles}
    heads = driver.renamed(runs[titles[0]].tensors).items()
    cuts = [helper.make_value_info(name, tensor_type(x.dtype, x.shape)) for name, x in heads]
    part = extract(driver.model, [value.name for value in driver.model.graph.output], cuts)
    return part, [(title, each.feeds) for title, each in runs.items()]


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
            report.add(gaps[own, [theirs]], cpu.scores[[own]] - other.scores[theirs])
            if gaps[own, theirs] == gaps[own].min():  # else it may come from another anchor
                _compare_extras(cpu, own, other, theirs, room[own], slack)
    _explain(cpu, other, np.concatenate(unpaired), options, slack)


def _explain(cpu: Result, other: Result, alone: Array, options: Options, slack: Slack) -> None:
    """`alone` says which detections have no partner, first on the CPU and then on the provider."""
    boxes = np.vstack([cpu.boxes, other.boxes])
    scores, labels = np.r_[cpu.scores, other.scores], np.r_[cpu.labels, other.labels]
    is_cpu = np.arange(len(scores)) < len(cpu)
    floor = max([x.scores.min() for x in (cpu, other) if len(x) == options.max_det], default=0)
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
    for row in np.flatnonzero(alone & ~tipped & ~(weaker & alone & tipped).any(1)):
        what = f"{describe(boxes[row], scores[row], labels[row])} is"
        counts = f"it has {len(other)} detections, the CPU {len(cpu)}"
        raise Fault(f"{what} {'missing' if is_cpu[row] else 'extra'} ({counts})")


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
