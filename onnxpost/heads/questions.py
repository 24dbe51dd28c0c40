"""What must be asked of the user where the experiments do not settle the head."""

from onnxpost.heads.preparation import Preparation
from onnxpost.heads.ranking import Tested
from onnxpost.heads.readings import Reading, is_yolo_coding
from onnxpost.heads.search import Outcome
from onnxpost.heads.verdict import MOST_LISTED, measured, roles
from onnxpost.utils.text import some

GIVE_PHOTOS = "--images with a few dozen photos of what it detects"
_SAVE_HEAD = "`onnxpost inspect MODEL --save-head head.toml` writes"


def undecided(best: Tested, outcome: Outcome) -> str | None:
    """Why the best reading may not be taken, if the experiments leave it open."""
    reading = best.reading
    shapes, name = some(reading.facts.outputs, MOST_LISTED), reading.nearest.name
    if best.measurement.confirmed:
        cause = next((each.text for each in best.objections if each.beside_boxes), None)
        return cause and (
            f"{shapes} holds boxes, but no known head explains its other columns: as {name}, "
            f"{cause}. If they are for masks, name the rows and the prototypes [B, C, H, W] with "
            f"--outputs. Or {_SAVE_HEAD} the best reading, for you to correct"
        )
    advice = "Name a head with --head and --outputs, or describe yours in a head file"
    if reading.facts.is_network:
        advice = f"Give {GIVE_PHOTOS}. Or {_SAVE_HEAD} the best reading, for you to correct"
    if best.objections:
        cause = f"as {name}, {best.objections[0].text}"
        return f"no known head fits {shapes} beyond doubt: {cause}. {advice}"
    ahead = max(outcome.ranking, key=lambda each: each.measurement.merit * (not each.objections))
    contradicted = (
        ahead.measurement.confidence > 0.1
        and ahead.measurement.merit > 2 * best.measurement.merit
        and ahead.measurement.quality > max(0.6, best.measurement.quality + 0.25)
    )
    trial = outcome.trial
    # Pictures of other things may lead a sound detector astray, but the user's photos must not.
    contradicted |= bool(trial and trial.on_photos and best.measurement.is_astray)
    if contradicted or best.oddness >= (1 if reading.head.coded else 1.5) + len(reading.unread):
        seen = f", and {measured(best.measurement)}" * reading.facts.is_network
        return f"no known head fits {shapes} beyond doubt: it is nearest to {name}{seen}. {advice}"
    ties = [
        each.reading
        for each in outcome.ranking
        if not each.objections
        and each.oddness == best.oddness
        and each.measurement.quality >= best.measurement.quality - 0.15
        and meaning(each.reading) != meaning(reading)
    ]
    if others := {each.nearest.name for each in ties} - {name}:
        flags = " or ".join(f"--head {each}" for each in (name, *sorted(others)))
        photos = f", or give {GIVE_PHOTOS}" * reading.facts.is_network
        return f"{shapes} fits several heads, and nothing shows which: choose with {flags}{photos}"
    if any(each.head.keypoints != reading.head.keypoints for each in ties):
        return f"{shapes} fits {name} with keypoints of several shapes. {advice}"
    if ties and not reading.facts.ordered:
        return (
            f"{shapes} fits {name} in more than one way: use --head {name}, with --outputs in this "
            f"order for each level: {roles(reading.head)}"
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
    lines = [f"  [{', '.join(['[W, H]'] * len(sizes))}],\n" for _, sizes in priors.levels]
    stock = (
        " If they are the stock ones, use --head yolov5-stock (also YOLOv7-tiny's) or "
        "--head yolov7-stock." * (reading.nearest.name == "yolov5-raw")
    )
    photos = "more photos" if has_photos else GIVE_PHOTOS
    # The maps of both codings look alike, and anchors mean nothing without their coding.
    coding = (
        f'box = "{reading.head.box}"  # yolov5 for YOLOv5 and v7; yolov3 for Darknet (YOLOv3, v4)\n'
    ) * reading.head.box.startswith("yolo")
    return (
        f"raw outputs do not hold their anchors, and {best.missing or 'no experiment shows them'}. "
        f"To have them fitted, give {photos}.{stock} Or write yours, in pixels, a line for "
        f"each stride ({', '.join(str(stride) for stride, _ in priors.levels)}), into anchors.toml "
        f"and use --head anchors.toml:\n"
        f'extends = "{reading.head.extends or reading.nearest.name}"\n'
        f"{coding}priors.sizes = [\n{''.join(lines)}]"
    )
