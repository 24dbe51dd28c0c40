"""Choosing the head that the evidence fits, and refusing to guess."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnxpost.errors import OnnxpostError
from onnxpost.heads import clues
from onnxpost.heads.clues import Clue, Weight
from onnxpost.heads.evidence import Evidence, Misfit, Output
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.fitting import Fit, fits
from onnxpost.heads.lookup import HeadSource, look_up
from onnxpost.spec.head import Head
from onnxpost.utils.text import some

_MOST_LISTED = 12
_ASK_FOR_ANCHORS = (
    "raw YOLO maps do not hold their anchors, and training may have changed them. If they are the "
    "stock ones, use --head yolov5-stock (also YOLOv7-tiny's) or --head yolov7-stock. Otherwise "
    "write yours, in pixels, a line for each stride ({strides}), into anchors.toml and use "
    "--head anchors.toml:\n"
    'extends = "yolov5-raw"\n'
    "priors.sizes = [\n{lines}]"
)


@dataclass(frozen=True)
class Recognition:
    head: Head  # with its class count, strides and the like
    outputs: tuple[str, ...]  # in the head's order
    reasons: tuple[str, ...]
    question: str | None = None  # what only the user can tell, before this head can be used


@dataclass(frozen=True)
class _Reading:
    """One way to read the outputs, with what speaks for and against it."""

    head: Head
    outputs: tuple[Output, ...]
    clues: tuple[Clue, ...]

    @property
    def worst(self) -> Clue:
        return max(self.clues, key=lambda clue: clue.weight)

    @property
    def rank(self) -> tuple[int, ...]:
        """Lower is better. What is merely unsure does not count against a head that is named."""
        against, hints = (_count(self.clues, weight) for weight in (Weight.AGAINST, Weight.HINT))
        return against, hints, -len(self.outputs)


def recognise(evidence: Evidence, wanted: HeadSource = "auto") -> Recognition:
    """The one head that fits, or the `wanted` one unless the evidence contradicts it."""
    reading = _guess(evidence) if wanted == "auto" else _confirm(look_up(wanted), evidence)
    reasons = [
        clue.text if clue.weight == Weight.FOR else f"though {clue.text}" for clue in reading.clues
    ]
    names = tuple(output.name for output in reading.outputs)
    return Recognition(reading.head, names, tuple(dict.fromkeys(reasons)), _question(reading.head))


def _guess(evidence: Evidence) -> _Reading:
    readings = _possible(_read(RECOGNISABLE, evidence)[0])
    # A head that the metadata bears out is never passed over for one that it does not.
    borne_out = [
        reading
        for reading in readings
        if reading.worst.weight < Weight.AGAINST and clues.has_named_classes(reading.head, evidence)
    ]
    readings = borne_out or readings
    best, shapes = _best(_beyond_doubt(readings)), some(evidence.outputs, _MOST_LISTED)
    if len({reading.head.name for reading in best}) > 1:
        raise OnnxpostError(f"{shapes} fits several heads: choose with {_flags(best)}")
    if len({_meaning(reading) for reading in best}) > 1 and not evidence.ordered:
        raise OnnxpostError(
            f"{shapes} fits {best[0].head.name} in more than one way: use {_flags(best)}, with "
            f"--outputs in this order for each level: {_roles(best[0].head)}"
        )
    if best:
        return best[0]
    if all(len(output.shape) <= 2 for output in evidence.outputs) and not readings:
        raise OnnxpostError(
            f"{shapes} holds no boxes: this looks like a classifier. Give a detector"
        )
    near = {
        reading.head.name: f"--head {reading.head.name} fits the shapes, but {reading.worst.text}. "
        for reading in reversed(_best(readings))
    }
    raise OnnxpostError(
        f"no known head fits {shapes} beyond doubt. {''.join(reversed(near.values()))}"
        "Name one with --head and --outputs, or describe yours in a head file (docs/heads.md)"
    )


def _confirm(heads: Sequence[Head], evidence: Evidence) -> _Reading:
    readings, misfit = _read(heads, evidence)
    readings = _without_far_fetched(readings, heads[0].kind)
    objection = readings[0].worst.text if readings else misfit
    chosen = min(
        _in_likeliest_order(_possible(readings)), key=lambda reading: reading.rank, default=None
    )
    if chosen and chosen.worst.weight < Weight.AGAINST:
        return chosen
    rivals = _best(_beyond_doubt(_read(RECOGNISABLE, evidence)[0]))
    # A head of the user's own may well mean what no built-in one does.
    if chosen and not (rivals and _coding(heads[0]) in map(_coding, RECOGNISABLE)):
        return chosen
    advice = f"Use {_flags(rivals)}" if rivals else "Check the head, or name tensors with --outputs"
    raise OnnxpostError(
        f"{some(evidence.outputs, _MOST_LISTED)} is no {heads[0].name} head: "
        f"{chosen.worst.text if chosen else objection}. {advice}"
    )


def _without_far_fetched(readings: list[_Reading], usual: str) -> list[_Reading]:
    """A name falls back on no variant that has doubts of its own: that would be a guess."""
    own = [reading for reading in readings if reading.head.kind == usual]
    shared = {clue for reading in own for clue in reading.clues}

    def far_fetched(reading: _Reading) -> bool:
        against = {clue for clue in reading.clues if clue.weight == Weight.AGAINST}
        unsure = _count(reading.clues, Weight.UNSURE)
        return bool(against and (unsure or (own and against - shared)))

    return [reading for reading in readings if reading in own or not far_fetched(reading)]


def _in_likeliest_order(readings: list[_Reading]) -> list[_Reading]:
    """Of readings that only deal one head's outputs otherwise, those with the fewest doubts."""

    def doubts(reading: _Reading) -> tuple[int, int]:
        return _count(reading.clues, Weight.AGAINST), _count(reading.clues, Weight.UNSURE)

    def beats(a: _Reading, b: _Reading) -> bool:
        return doubts(a) < doubts(b) and {*a.outputs} == {*b.outputs} and a.head == b.head

    return [each for each in readings if not any(beats(other, each) for other in readings)]


def _coding(head: Head) -> object:
    return head.model_dump(exclude={"name", "extends", "defaults", "input_size", "num_classes"})


def _read(heads: Sequence[Head], evidence: Evidence) -> tuple[list[_Reading], str]:
    """The readings that the shapes allow, and the first reason why a head has none."""
    readings, misfits = list[_Reading](), []
    for head in heads:
        try:
            readings += [_weigh(fit, evidence) for fit in fits(head, evidence)]
        except Misfit as misfit:
            misfits.append(str(misfit))
    return readings, next(iter(misfits), "the evidence is against each of its layouts")


def _weigh(fit: Fit, evidence: Evidence) -> _Reading:
    head, used, found = fit.head, list[Output](), list[Clue]()
    for choices in fit.choices:
        weighed = {
            choice: [
                clue
                for tensor, output in zip(head.tensors, choice, strict=True)
                for clue in clues.in_values(head, tensor, output)
            ]
            for choice in choices
            if not {*choice} & {*used}
        }
        if not weighed:
            raise Misfit("it has too few outputs for its levels")
        # One weighty clue outweighs several lighter ones.
        choice = min(weighed, key=lambda each: sum(8**clue.weight for clue in weighed[each]))
        used += choice
        found += weighed[choice]
    used += fit.prototypes
    shapes = some(used, _MOST_LISTED)
    layout = f"{shapes} has its layout: {_roles(head)}, with {head.num_classes} classes"
    found = [Clue(Weight.FOR, layout), *_in_geometry(fit, evidence), *found]
    found += clues.in_model(head, used, evidence)
    return _Reading(head, tuple(used), tuple(dict.fromkeys(found)))


def _in_geometry(fit: Fit, evidence: Evidence) -> Iterable[Clue]:
    head = fit.head
    if fit.off_grid:
        yield Clue(Weight.AGAINST, "its anchors do not fill the grids of this head")
    elif _fills_by_chance(fit, evidence):
        yield Clue(Weight.UNSURE, f"strides {_strides(head)} are too coarse for its input")
    elif head.priors:
        yield Clue(Weight.FOR, f"the anchors fill grids at strides {_strides(head)}")
    if fit.assumed_size and fit.assumed_size != evidence.stated_size:
        height, width = fit.assumed_size
        # A few anchors with very many classes are rather another head's table, transposed.
        lopsided = head.width("classes") > max(height * width // 12, 80)
        if head.coded or lopsided:
            yield Clue(Weight.UNSURE, f"the model takes no image, so {width}×{height} is assumed")


def _fills_by_chance(fit: Fit, evidence: Evidence) -> bool:
    """Joined levels of a single cell each add up to almost any small number of anchors."""
    priors, size = fit.head.priors, fit.head.input_size or next(iter(evidence.image_sizes), None)
    if priors is None or size is None or priors.sizes or len(fit.choices) > 1:
        return False
    return sum(stride >= max(size) for stride, _ in priors.levels) > 1


def _question(head: Head) -> str | None:
    if head.box not in ("yolov3", "yolov5") or head.priors is None or head.priors.sizes:
        return None
    lines = [f"  [{', '.join(['[W, H]'] * len(sizes))}],\n" for _, sizes in head.priors.levels]
    return _ASK_FOR_ANCHORS.format(strides=_strides(head), lines="".join(lines))


def _possible(readings: Iterable[_Reading]) -> list[_Reading]:
    return [reading for reading in readings if reading.worst.weight < Weight.IMPOSSIBLE]


def _beyond_doubt(readings: Iterable[_Reading]) -> list[_Reading]:
    return [reading for reading in readings if reading.worst.weight < Weight.UNSURE]


def _best(readings: Sequence[_Reading]) -> list[_Reading]:
    least = min((reading.rank for reading in readings), default=None)
    return [reading for reading in readings if reading.rank == least]


def _meaning(reading: _Reading) -> object:
    """Equal for readings that give the same detections: factors of a score may change places."""
    boxes = [
        output
        for level in reading.head.by_level(reading.outputs)
        for tensor, output in level
        if "box" in tensor.columns
    ]
    return reading.head.model_dump_json(), *boxes


def _count(found: Iterable[Clue], weight: Weight) -> int:
    return sum(clue.weight == weight for clue in found)


def _flags(readings: Iterable[_Reading]) -> str:
    return " or ".join(dict.fromkeys(f"--head {reading.head.name}" for reading in readings))


def _roles(head: Head) -> str:
    return ", ".join(" + ".join(tensor.columns) for tensor in head.tensors)


def _strides(head: Head) -> str:
    return ", ".join(str(stride) for stride, _ in head.priors.levels) if head.priors else ""
