"""Deciding each part: by a margin over its best rival, by what else is known, or not at all."""

import numpy as np

from onnxpost.heads.anchors import fired
from onnxpost.heads.pool import Hypothesis, Pool
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.readings import Reading, is_yolo_coding
from onnxpost.heads.reproduction import overlaps
from onnxpost.heads.search import HeadSearch
from onnxpost.heads.tuning import CONFIDENT, GOOD, SEVERE, TWIN_SCORE
from onnxpost.heads.verdict import Basis, roles
from onnxpost.utils.text import counted

GIVE_EVIDENCE = "--expect with what your own code detects in a few --images (docs/heads.md)"
_SAVE_HEAD = (
    "`onnxpost inspect MODEL --save-head head.toml` writes the best reading, for you to correct"
)


def evidence_of(pool: Pool) -> str:
    """What the hypotheses were measured on."""
    count, first = len(pool.pictures), pool.pictures[0]
    if pool.has_known_boxes:
        kind = "detections expected" if pool.has_expected else "labels"
        return f"the {kind} in {counted(count, 'photo')}"
    if len(first.objects):
        return "drawn objects"
    return f"{counted(count // 2, 'photo')}, moved, scaled and mirrored"


def measured(pool: Pool, hypothesis: Hypothesis) -> str:
    """A measurement as part of a sentence."""
    found = hypothesis.measurement
    if not pool.pictures:
        return "it is too small to be shown pictures"
    if not found.confident:
        return "it finds nothing in the test pictures"
    boxes = "its boxes" if pool.has_expected else f"its confident boxes ({found.confident})"
    return f"{boxes} agree with {evidence_of(pool)} at IoU {found.agreement:.2f}"


def decide_decoding(pool: Pool, best: Hypothesis) -> tuple[Basis, str | None]:
    """What the best reading rests on, and the question that it leaves if that is too little."""
    reading, found, facts = best.reading, best.measurement, best.reading.facts
    name, text = reading.nearest.name, measured(pool, best)
    advice = f"Give {GIVE_EVIDENCE}. Or {_SAVE_HEAD}"
    if not facts.is_network:
        advice = "Name a head with --head and --outputs, or describe yours in a head file"
    guess, doubt = Basis("guess", text), None
    if question := _missing_sizes(pool, best):
        return guess, question
    if found.is_confirmed and not reading.named:
        if cause := next((each.text for each in best.objections if each.beside_boxes), None):
            return guess, (
                f"{facts.shapes} holds boxes, but no known head explains its other columns: as "
                f"{name}, {cause}. If they are for masks, name the rows and the prototypes "
                f"[B, C, H, W] with --outputs. Or {_SAVE_HEAD}"
            )
    elif reading.named:
        return Basis("confirmed" if found.is_confirmed else "given", text), None
    elif best.objections:
        doubt = f"as {name}, {best.objections[0].text}"
    # Untested, a reading must be a family's but for slight things. Plain boxes risk less.
    elif reading.cost - len(reading.unread) >= (1 if reading.head.coded else SEVERE / 2) or (
        best.finds_nonsense
    ):
        doubt = f"it is nearest to {name}, and {text}"
    if doubt:
        return guess, f"no known head fits {facts.shapes} beyond doubt: {doubt}. {advice}"
    ties = [h for h in pool.ranking() if not pool.beats(best, h) and differ(pool, best, h)]
    if ties and not (facts.ordered and all(h.reading.head == reading.head for h in ties)):
        return guess, _how_to_choose(reading, [each.reading for each in ties], advice)
    if found.is_confirmed:
        return Basis("confirmed", text), None
    if best.is_stated:
        return Basis("stated", f"its metadata and its values are those of {name}; {text}"), None
    return Basis("convention", f"only {name} has such shapes and values; {text}"), None


def differ(pool: Pool, a: Hypothesis, b: Hypothesis, by_convention: bool = True) -> bool:
    """Whether two readings give other detections, be it only by their makers' preparations."""
    if (
        by_convention
        and not pool.has_known_boxes
        and _convention(a.reading) != _convention(b.reading)
    ):
        return True
    if not a.measurement.is_confirmed:
        return _meaning(a.reading) != _meaning(b.reading)
    ours, theirs = pool.rows(a), pool.rows(b)
    sure = ours.scores > min(CONFIDENT, ours.scores.max() / 2)
    table = overlaps(ours.boxes[sure], theirs.boxes) * (
        ours.pictures[sure, None] == theirs.pictures
    )
    table *= abs(ours.scores[sure, None] - theirs.scores) < TWIN_SCORE
    counts = [(h.reading.head.known_classes, h.reading.head.keypoints) for h in (a, b)]
    return bool(table.max(1, initial=0).mean() < GOOD) or counts[0] != counts[1]


def _convention(reading: Reading) -> Preparation | None:
    return Preparation.of(reading.makers.defaults) if reading.makers else None


def _meaning(reading: Reading) -> object:
    """Equal for readings that give the same boxes. The factors of a score may change places."""
    head = reading.head
    boxes = [
        (output, tensor.axes.endswith("C"), head.spans(tensor).get("box"))
        for level in head.by_level(reading.outputs)
        for tensor, output in level
        if {"box", "size"} & {*tensor.columns}
    ]
    coding = head.box, head.coding, head.normalised, head.y_first, head.coded and head.priors
    return boxes, coding, head.num_classes, head.activation, head.background, head.keypoints


def _how_to_choose(best: Reading, ties: list[Reading], advice: str) -> str:
    facts, name = best.facts, best.nearest.name
    if others := {each.nearest.name for each in ties if each.family} - {name}:
        ways = " or ".join(f"--head {each}" for each in (name, *sorted(others)))
        ways += f", or give {GIVE_EVIDENCE}" if facts.is_network else ""
        return f"{facts.shapes} fits several heads, and nothing shows which: choose with {ways}"
    if any(each.head != best.head for each in ties):
        return f"{facts.shapes} fits several forms of {name}, and nothing shows which. {advice}"
    return (
        f"{facts.shapes} fits {name} in more than one way: use --head {name}, with --outputs "
        f"in this order for each level: {roles(best.head)}"
    )


def _missing_sizes(pool: Pool, best: Hypothesis) -> str | None:
    """How to supply the sizes of the priors, if the reading needs some that are not established."""
    reading, head, is_confirmed = best.reading, best.reading.head, best.measurement.is_confirmed
    if not reading.has_anchors or reading.fixed or head.priors is None:
        return None
    shown = fired(reading, pool.rows(best)) if is_confirmed else np.zeros(1)
    # YOLO's training refits the anchors, and SSD's leaves them.
    is_usual = reading.sizes == "own" and reading.family and not is_yolo_coding(head)
    is_confirmed &= pool.has_known_boxes or any(len(each.objects) for each in pool.pictures)
    is_exact = pool.has_known_boxes or (is_confirmed and reading.sizes in ("own", "stock"))
    if is_usual or (is_exact and (shown.mean() >= 0.5 or pool.has_expected)):
        return None
    cause = f"only {shown.sum()} of {len(shown)} fired" if is_exact else "they are no stock set"
    cause = cause if is_confirmed else "no experiment shows them"
    text = f"raw outputs do not hold their anchors, and {cause}. Give {GIVE_EVIDENCE}."
    if not reading.family:
        return f"{text} Or {_SAVE_HEAD}"
    template = [f'extends = "{head.extends or reading.nearest.name}"']
    # The maps of both codings look alike, and anchors mean nothing without their coding.
    if head.box.startswith("yolo"):
        text += " For the stock ones, use --head yolov5-stock (also YOLOv7-tiny's) or yolov7-stock."
        template.append(
            f'box = "{head.box}"  # yolov5 for YOLOv5 and v7; yolov3 for Darknet (YOLOv3, v4)'
        )
    levels = [f"  [{', '.join(['[W, H]'] * len(sizes))}]," for _, sizes in head.priors.levels]
    strides = ", ".join(str(stride) for stride, _ in head.priors.levels)
    return (
        f"{text} Or write yours, in pixels, a line for each stride ({strides}), into "
        "anchors.toml and use --head anchors.toml:\n"
    ) + "\n".join([*template, "priors.sizes = [", *levels, "]"])


def decide_preparation(
    search: HeadSearch, pool: Pool, best: Hypothesis
) -> tuple[Hypothesis, dict[str, Basis], list[str]]:
    """The hypothesis with its final preparation, the basis of each part, and any doubts."""
    assumed, doubts = search.assumption(best.reading), list[str]()
    bases, pool = dict(assumed.bases), Pool(pool.experiment, pool.pictures)
    if not best.measurement.is_confirmed:
        return pool.put(best, assumed.preparation), bases, doubts
    few, where = Pool(pool.experiment, pool.pictures[: search.few]), evidence_of(pool)
    for part, basis in assumed.bases.items():
        # Only a rival that a few photos do not rule out is run on all.
        leader, others = few.vary(best, best.preparation), search.rivals(pool, best, part)
        close = [each for each in others if not few.beats(leader, few.vary(best, each))]
        field = [best, *(pool.vary(best, each) for each in close)]
        usual = best.preparation._replace(**assumed.preparation.part(part))
        best = max(field, key=lambda each: each.measurement.gains.mean())
        standing = [each for each in field if not pool.beats(best, each)]
        ties = [h for h in standing if not h.preparation.agrees_with(best.preparation, part)]
        confirmed = Basis("confirmed", f"which does best on {where}")
        if kept := [h for h in standing if h.preparation == usual and basis.kind != "guess"]:
            is_shown = others and not ties and basis.kind != "given"
            best, bases[part] = kept[0], confirmed if is_shown else basis
        elif basis.kind == "given":
            doubts.append(f"{best.preparation.describe(part)} does better on {where}")
        elif ties:
            other = ties[0].preparation.describe(part)
            bases[part] = Basis("guess", f"but {where} do not tell it from {other}")
        elif others or pool.has_expected:
            bases[part] = confirmed
    return best, bases, doubts
