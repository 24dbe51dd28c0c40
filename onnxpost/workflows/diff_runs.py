"""What differs between the detections of two models."""

from collections.abc import Iterable
from functools import partial

import onnx
from PIL import Image

from onnxpost.check.graphdiff.detections import PIXELS, SCORE, DetectionDifference
from onnxpost.check.graphdiff.synthetic import synthetic_results
from onnxpost.errors import OnnxpostError
from onnxpost.inference.detector import Detector
from onnxpost.model.interface import class_names, image_input
from onnxpost.model.load import ModelSource
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import Options, flag_of
from onnxpost.spec.recipe import find_recipe, read_recipe
from onnxpost.utils.images import ImageSource, Pixels, named_images, readable_images
from onnxpost.utils.text import counted
from onnxpost.workflows.attach import attach
from onnxpost.workflows.diff import diff
from onnxpost.workflows.evaluate import Networks, load_with_networks, nms_of, with_photos_if_needed

_SCENES, _SCENE_SIZE = 6, (200, 320)  # not square, so that the fit shows
_IMAGE_OPTIONS = {f"recipe.options.{name}" for name in Options.with_role("scaling", "fit")}
# These shape the file, and leave its detections as they are.
_FORM_OPTIONS = {*Options.with_role("ports"), "fuse", "static", "preprocess", "pixels", "batch"}


def diff_runs(
    a: ModelSource,
    b: ModelSource,
    images: ImageSource | Iterable[ImageSource] = (),
    *,
    network: Networks = None,
    pixels: float = PIXELS,
    score: float = SCORE,
    progress: bool = False,
) -> DetectionDifference:
    """The detections of two models on files, folders or arrays, matched in any order.

    A bare detector is attached to first. A detection is kept if it stays within `pixels` and
    `score`. With no images, generated scenes and synthetic head outputs take their place.
    `network` is as in `evaluate`. Raises OnnxpostError if nothing could be compared.

    >>> onnxpost.diff_runs("detector.onnx", "detector.onnx", "photos").equal
    True
    """
    found = DetectionDifference(pixels, score)
    sources = [each.source for each in named_images(images)]
    models = load_with_networks([a, b], network)
    shared = nms_of(models)
    for index, model in enumerate(models):
        if not find_recipe(model):  # it gets its usual NMS, or the other's if that has one
            step = partial(attach, model, verify=False, **shared)
            models[index], _ = with_photos_if_needed(step, sources or None)
    old, new = models
    was, now = class_names(old), class_names(new)
    changed = (label for label in was if was[label] != now.get(label))
    found.renamed = [f"{label} from {was[label]!r} to {now.get(label)!r}" for label in changed]
    if sources:
        _add_images(found, models, readable_images(sources, "Comparing" * progress))
    else:
        _add_generated(found, old, new)
    if not (found.kept or found.changes):
        raise OnnxpostError(
            "neither model detects anything here, so there is nothing to compare: give photos "
            "with objects in them, or compare the graphs"
        )
    return found


def _add_images(
    found: DetectionDifference, models: list[onnx.ModelProto], images: Iterable[tuple[str, Pixels]]
) -> None:
    before, after = map(Detector, models)
    for name, rgb in images:
        image = Image.fromarray(rgb)  # RGB to both, whatever their `pixels`
        found.add(name, before(image), after(image))


def _add_generated(found: DetectionDifference, old: onnx.ModelProto, new: onnx.ModelProto) -> None:
    if _takes_images(old) and _takes_images(new):
        height, width = _SCENE_SIZE
        scenes = (generate_scene(seed, width).image[:height] for seed in range(_SCENES))
        _add_images(found, [old, new], ((f"scene {i}", scene) for i, scene in enumerate(scenes)))
    scenes_run, graphs = found.images, diff(old, new)
    tried_detectors = bool(found.kept or found.changes)
    if graphs.detector_unchanged is not False:
        for name, before, after in synthetic_results(old, new):
            found.add(f'the test case "{name}"', before, after)
    before_head = [each.in_detector or each.stage == "preprocess" for each in graphs.changes]
    before_head += [each.subject in _IMAGE_OPTIONS for each in graphs.changes]
    if found.equal and not tried_detectors and any(before_head):
        raise OnnxpostError(
            "these models differ before their post-processing, which only photos with objects in "
            "them can show: give some"
        )
    # A scene holds too little to try a threshold, a cap or a tile.
    if found.equal and found.images == scenes_run and (untried := _other_options(old, new)):
        raise OnnxpostError(
            f"these models differ in {', '.join(untried)}, which only photos with objects in them "
            "can show here: give some"
        )
    counts = {"generated scene": scenes_run, "synthetic test case": found.images - scenes_run}
    found.source = " and ".join(counted(count, noun) for noun, count in counts.items() if count)


def _other_options(old: onnx.ModelProto, new: onnx.ModelProto) -> list[str]:
    """The flags whose values differ, and can change the detections."""
    before, after = read_recipe(old), read_recipe(new)
    changed = [name for name, value in before.options if value != getattr(after.options, name)]
    if before.chain and after.chain and before.chain.style != after.chain.style:
        changed.append("style")
    return [flag_of(name) for name in changed if name not in _FORM_OPTIONS]


def _takes_images(model: onnx.ModelProto) -> bool:
    options = read_recipe(model).options
    return options.preprocess or (not options.standalone and image_input(model) is not None)
