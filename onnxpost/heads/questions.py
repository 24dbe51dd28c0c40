"""What must be asked of the user where the experiments do not settle the head."""

from onnxpost.heads.facts import Facts
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.ranking import Tested
from onnxpost.heads.readings import Reading, is_yolo_coding
from onnxpost.heads.search import Outcome
from onnxpost.heads.verdict import measured, roles

GIVE_PHOTOS = "--images with a few dozen photos of what it detects"
_SAVE_HEAD = (
    "`onnxpost inspect MODEL --save-head head.toml` writes the best reading, for you to correct"
)
_SAME_QUALITY = 0.15


def undecided(best: Tested, outcome: Outcome, has_photos: bool) -> str | None:
    """Why the best reading may not be taken, if the experiments leave it open."""
    facts, name = best.reading.facts, best.reading.nearest.name
    if best.measurement.confirmed:
        cause = next((each.text for each in best.objections if each.beside_boxes), None)
        return cause and (
            f"{facts.shapes} holds boxes, but no known head explains its other columns: as {name}, "
            f"{cause}. If they are for masks, name the rows and the prototypes [B, C, H, W] with "
            f"--outputs. Or {_SAVE_HEAD}"
        )
    if best.objections:
        doubt = f"as {name}, {best.objections[0].text}"
    elif _is_contradicted(best, outcome) or _is_too_odd(best):
        doubt = f"it is nearest to {name}"
        if facts.is_network:
            doubt += f", and {measured(best.measurement)}"
    else:
        return _tie(best, outcome, has_photos)
    return f"no known head fits {facts.shapes} beyond doubt: {doubt}. {_advice(facts, has_photos)}"


def _advice(facts: Facts, has_photos: bool) -> str:
    if has_photos:
        return _SAVE_HEAD
    if facts.is_network:
        return f"Give {GIVE_PHOTOS}. Or {_SAVE_HEAD}"
    return "Name a head with --head and --outputs, or describe yours in a head file"


def _is_contradicted(best: Tested, outcome: Outcome) -> bool:
    """Whether the measurements speak against it, although they confirm no other reading."""
    own = best.measurement
    # Pictures of other things may lead a sound detector astray, but the user's photos must not.
    if outcome.trial and outcome.trial.on_photos and own.is_astray:
        return True
    unopposed = (each.measurement for each in outcome.ranking if not each.objections)
    ahead = max(unopposed, key=lambda each: each.merit, default=own)
    clearly = ahead.merit > 2 * own.merit and ahead.quality > max(0.6, own.quality + 0.25)
    return clearly and ahead.confidence > 0.1


def _is_too_odd(best: Tested) -> bool:
    """Whether it is too far from every family to be taken untested. Plain boxes risk less."""
    limit = 1 if best.reading.head.coded else 1.5
    return best.oddness >= limit + len(best.reading.unread)


def _tie(best: Tested, outcome: Outcome, has_photos: bool) -> str | None:
    """How to choose, if a reading that gives other detections is as likely."""
    reading, facts, name = best.reading, best.reading.facts, best.reading.nearest.name
    ties = [
        each.reading
        for each in outcome.ranking
        if not each.objections
        and each.oddness == best.oddness
        and each.measurement.quality >= best.measurement.quality - _SAME_QUALITY
        and meaning(each.reading) != meaning(reading)
    ]
    if others := {each.nearest.name for each in ties} - {name}:
        ways = " or ".join(f"--head {each}" for each in (name, *sorted(others)))
        if facts.is_network and not has_photos:
            ways += f", or give {GIVE_PHOTOS}"
        return f"{facts.shapes} fits several heads, and nothing shows which: choose with {ways}"
    if any(each.head.keypoints != reading.head.keypoints for each in ties):
        advice = _advice(facts, has_photos)
        return f"{facts.shapes} fits {name} with keypoints of several shapes. {advice}"
    if ties and not facts.ordered:
        return (
            f"{facts.shapes} fits {name} in more than one way: use --head {name}, with --outputs "
            f"in this order for each level: {roles(reading.head)}"
        )
    return None


def meaning(reading: Reading) -> object:
    """Equal for readings that give the same boxes. The factors of a score may change places."""
    head, defaults = reading.head, reading.nearest.defaults
    boxes = [
        (output, tensor.axes.endswith("C"), head.spans(tensor).get("box"))
        for level in head.by_level(reading.outputs)
        for tensor, output in level
        if {"box", "size"} & {*tensor.columns}
    ]
    coding = head.box, head.coding, head.normalised, head.y_first, head.coded and head.priors
    scores = head.num_classes, head.activation, head.background, head.keypoints
    return boxes, coding, scores, Preparation.of(defaults)


def missing_anchors(best: Tested, has_photos: bool) -> str | None:
    """How to supply the anchors, if the reading needs some that could not be established."""
    reading, priors = best.reading, best.reading.head.priors
    usually_refitted = is_yolo_coding(reading.head) and best.missing
    if priors is None or not (reading.guessed_sizes or usually_refitted):
        return None
    head, name = reading.head, reading.nearest.name
    advice = f"To have them fitted, give {'more photos' if has_photos else GIVE_PHOTOS}."
    if name == "yolov5-raw":
        advice += (
            " If they are the stock ones, use --head yolov5-stock (also YOLOv7-tiny's) or "
            "--head yolov7-stock."
        )
    template = [f'extends = "{head.extends or name}"']
    # The maps of both codings look alike, and anchors mean nothing without their coding.
    if head.box.startswith("yolo"):
        template.append(
            f'box = "{head.box}"  # yolov5 for YOLOv5 and v7; yolov3 for Darknet (YOLOv3, v4)'
        )
    levels = [f"  [{', '.join(['[W, H]'] * len(sizes))}]," for _, sizes in priors.levels]
    strides = ", ".join(str(stride) for stride, _ in priors.levels)
    return (
        f"raw outputs do not hold their anchors, and {best.missing or 'no experiment shows them'}. "
        f"{advice} Or write yours, in pixels, a line for each stride ({strides}), into "
        "anchors.toml and use --head anchors.toml:\n"
    ) + "\n".join([*template, "priors.sizes = [", *levels, "]"])
