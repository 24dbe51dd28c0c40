"""Deciding each part: by a margin over its best rival, by what else is known, or not at all."""

import numpy as np

from onnxpost.heads.pool import Hypothesis, Pool
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.readings import Reading, is_yolo_coding
from onnxpost.heads.search import HeadSearch
from onnxpost.heads.solving import fired
from onnxpost.heads.tuning import CONFIDENT, GOOD, SEVERE, TWIN_SCORE
from onnxpost.heads.verdict import Basis, roles
from onnxpost.reference.geometry import iou
from onnxpost.utils.text import counted

GIVE_EVIDENCE = "--expect with what your own code detects in a few --images (docs/heads.md)"
_SAVE_HEAD = "`onnxpost inspect MODEL --save-head head.toml` writes the best reading to correct"


def evidence_of(pool: Pool) -> str:
    """What the hypotheses were measured on."""
    count, first = len(pool.pictures), pool.pictures[0]
    if pool.has_known_boxes:
        kind = "detections expected" if pool.has_expected else "labels"
        return f"the {kind} in {counted(count, 'photo')}"
    photos = f"{counted(count // 2, 'photo')}, moved, scaled and mirrored"
    return "drawn objects" if len(first.objects) else photos


def measured(pool: Pool, hypothesis: Hypothesis) -> str:
    """A measurement as part of a sentence."""
    found = hypothesis.found
    if not pool.pictures:
        return "it is too small to be shown pictures"
    if not found.confident:
        return "it finds nothing in the test pictures"
    boxes = "its best boxes" if pool.has_known_boxes else f"its confident boxes ({found.confident})"
    return f"{boxes} agree with {evidence_of(pool)} at IoU {found.agreement:.2f}"


def decide_decoding(pool: Pool, best: Hypothesis) -> tuple[Basis, str | None]:
    """What the best reading rests on, and the question that it leaves if that is too little."""
    reading, found, facts = best.reading, best.found, best.reading.facts
    name, text = reading.nearest.name, measured(pool, best)
    advice = f"Give {GIVE_EVIDENCE}. Or {_SAVE_HEAD}"
    if not facts.is_network:
        advice = "Name a head with --head and --outputs, or describe yours in a head file"
    guess = Basis("guess", text)
    if question := _missing_sizes(pool, best):
        return guess, question
    if reading.named:
        return Basis("confirmed" if found.is_confirmed else "given", text), None
    if found.is_confirmed and (causes := [o.text for o in reading.objections if o.beside_boxes]):
        return guess, (
            f"{facts.shapes} holds boxes, but no known head explains its other columns: as "
            f"{name}, {causes[0]}. If they are for masks, name the rows and the prototypes "
            f"[B, C, H, W] with --outputs. Or {_SAVE_HEAD}"
        )
    # Untested, a reading must be a family's but for slight things. Plain boxes risk less.
    is_odd = reading.cost - len(reading.unread) >= (1 if reading.head.coded else SEVERE / 2)
    if not found.is_confirmed and (reading.objections or is_odd or best.finds_nonsense):
        doubts = (f"as {name}, {each.text}" for each in reading.objections)
        doubt = next(doubts, f"it is nearest to {name}, and {text}")
        return guess, f"no known head fits {facts.shapes} beyond doubt: {doubt}. {advice}"
    standing = [each for each in pool.ranking() if not pool.beats(best, each)]
    ties = [h for h in standing if _have_other_makers(pool, best, h) or differ(pool, best, h)]
    if ties and not (facts.ordered and all(h.reading.head == reading.head for h in ties)):
        return guess, _how_to_choose(reading, [each.reading for each in ties], advice)
    if found.is_confirmed:
        return Basis("confirmed", text), None
    if reading.is_stated:
        return Basis("stated", f"its metadata and its values are those of {name}; {text}"), None
    return Basis("convention", f"only {name} has such shapes and values; {text}"), None


def differ(pool: Pool, a: Hypothesis, b: Hypothesis) -> bool:
    """Whether two readings give other detections."""
    if not a.found.is_confirmed:
        return _meaning(a.reading) != _meaning(b.reading)
    ours, theirs = (pool.rows(each.reading, each.preparation) for each in (a, b))
    sure = ours.scores > min(CONFIDENT, ours.scores.max() / 2)
    table = iou(ours.boxes[sure], theirs.boxes) * (ours.pictures[sure, None] == theirs.pictures)
    table *= abs(ours.scores[sure, None] - theirs.scores) < TWIN_SCORE
    counts = [(h.reading.head.known_classes, h.reading.head.keypoints) for h in (a, b)]
    return bool(table.max(1, initial=0).mean() < GOOD) or counts[0] != counts[1]


def _have_other_makers(pool: Pool, a: Hypothesis, b: Hypothesis) -> bool:
    """Whether their conventions would prepare photos differently, and no known boxes say how."""
    ours, theirs = (h.reading.makers and Preparation.of(h.reading.makers.defaults) for h in (a, b))
    return ours != theirs and not pool.has_known_boxes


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
    reading, head, is_confirmed = best.reading, best.reading.head, best.found.is_confirmed
    if not reading.has_open_sizes or head.priors is None:
        return None
    shown = fired(reading, pool.rows(reading, best.preparation)) if is_confirmed else np.zeros(1)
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
    if head.box.startswith("yolo") and len(head.priors.levels) == 3:
        text += " For the stock ones, use --head yolov5-stock (also YOLOv7-tiny's) or yolov7-stock."
    if head.box.startswith("yolo"):  # their maps look alike, and anchors need the right one
        codings = "yolov5 for YOLOv5 and v7; yolov3 for Darknet (YOLOv3, v4)"
        template.append(f'box = "{head.box}"  # {codings}')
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
    assumed, doubts = search.assume(best.reading), list[str]()
    bases = dict(assumed.bases)
    if not best.found.is_confirmed:
        nearest = best.preparation if pool.has_expected else assumed.preparation
        return best._replace(preparation=nearest), bases, doubts
    few, where = Pool(pool.experiment, pool.pictures[: search.few]), evidence_of(pool)
    for part, basis in assumed.bases.items():
        # A rival is run on all photos if it is more usual, or if a few do not rule it out.
        leader, others = few.vary(best.reading, best.preparation), search.rivals(pool, best, part)
        odder = [p for p in others if assumed.shares(p) <= assumed.shares(best.preparation)]
        beaten = [each for each in odder if few.beats(leader, few.vary(best.reading, each))]
        field = [best, *(pool.vary(best.reading, each) for each in others if each not in beaten)]
        field.sort(key=lambda each: -each.found.gains.mean())
        standing = [each for each in field if not pool.beats(field[0], each)]
        # What was assumed stays, as far as nothing beats it.
        likely = standing[:1] if basis.kind == "guess" else standing
        best = max(likely, key=lambda each: assumed.shares(each.preparation))
        is_usual = best.preparation.agrees_with(assumed.preparation, part) and basis.kind != "guess"
        ties = [h for h in standing if not h.preparation.agrees_with(best.preparation, part)]
        if basis.kind == "given":
            doubts += [f"{best.preparation.describe(part)} does better on {where}"] * (not is_usual)
        elif ties and not is_usual:
            other = ties[0].preparation.describe(part)
            bases[part] = Basis("guess", f"but {where} do not tell it from {other}")
        elif not ties and (others or (pool.has_expected and not is_usual)):
            bases[part] = Basis("confirmed", f"which does best on {where}")
    return best, bases, doubts
