"""Quantise a detector to int8, as far as the user's photos show that to be safe and faster."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx
from PIL import Image

from onnxpost.check.evaluation.agreement import Agreement, thinned
from onnxpost.check.evaluation.labels import LabelFiles
from onnxpost.check.evaluation.metrics import Baseline, measure
from onnxpost.check.evaluation.search import Estimate
from onnxpost.check.evaluation.task import FAIR_SCORE, Task
from onnxpost.check.evaluation.truth import COCO_DETECTIONS, Truth
from onnxpost.check.verification.timing import Timing, in_turns
from onnxpost.errors import OnnxpostError
from onnxpost.inference.detector import Detector
from onnxpost.inference.result import Result
from onnxpost.model.operators import QUANTISING
from onnxpost.model.probe import Probe
from onnxpost.model.view import GraphView
from onnxpost.reference.frames.tiles import tile_windows
from onnxpost.rewrite.quantising import quantised
from onnxpost.rewrite.quantising.calibration import Calibration, calibrations
from onnxpost.rewrite.quantising.layers import layers_of, ready_to_quantise
from onnxpost.rewrite.splicing.bare_detector import BareDetector
from onnxpost.rewrite.splicing.build import build, with_tiles
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import Recipe
from onnxpost.utils.files import PathLike
from onnxpost.utils.images import ImageSource, named_images, read_image
from onnxpost.utils.progress import tracked
from onnxpost.workflows.prepare import Images

_NEEDS_PHOTOS = "--int8 is calibrated and checked on photos like those that the detector will see"
_UNTIMED = ".\nFor another device, `split --cut decoded --int8` does not judge by the time."
_FEWEST_PHOTOS, _MOST_PHOTOS, _FEWEST_DETECTIONS = 10, 200, 20
# docs/speed.md says how these limits relate to AP.
_LEAST_AGREEMENT, _MOST_LOST, _MOST_TIME = 0.84, 0.05, 0.85
_LEAST_AGREEMENT_WITH_AP, _MOST_AP_LOST, _LEAST_AP = 0.7, 0.01, 0.1
_MOST_BLOCKS, _PHOTOS_FOR_A_BLOCK = 48, 6
_Finish = Callable[[BareDetector], onnx.ModelProto] | None


@dataclass(frozen=True)
class Quantisation:
    """What quantising did to the detector, and how it fared on the photos that were held out."""

    layers: int
    float_layers: tuple[str, ...]
    photos: tuple[int, int]  # that calibrated, and that were held out
    agreement: Agreement
    ap_change: Estimate | None = None
    timing: Timing | None = None  # of the whole model, in float and in int8

    @property
    def accurate(self) -> bool:
        """AP decides, where there are enough labels to tell. It sees no masks or keypoints."""
        found, allowed = self.agreement, _MOST_LOST * self.agreement.detections
        if (ap := self.ap_change) and not ap.low < -_MOST_AP_LOST <= ap.high:
            return ap.low >= -_MOST_AP_LOST and found.value >= _LEAST_AGREEMENT_WITH_AP
        return found.value >= _LEAST_AGREEMENT and found.lost <= allowed + allowed**0.5  # by chance

    def lines(self) -> Iterator[str]:
        found, count = self.agreement, self.layers - len(self.float_layers)
        yield f"{count} of {self.layers} convolutions, calibrated on {self.photos[0]} photos"
        yield (
            f"On {self.photos[1]} other photos, it loses {found.lost} of {found.detections} "
            f"detections, and its agreement with float is {found.value:.3f}"
        )
        if self.ap_change:
            yield f"Box AP on those changes by {self.ap_change:+}"
        if time := self.timing:
            yield (
                f"{time.before:.1f} ms in float, {time.after:.1f} ms in int8: "
                f"{time.after / time.before:.2f} of the time, on one thread"
            )


def refuse_unquantisable(model: onnx.ModelProto, images: Images, labels: PathLike | None) -> None:
    """What can be told before the detector has run."""
    if labels is None:
        _require_photos(0 if images is None else len([*named_images(images)]))
    if any(node.op_type in {*QUANTISING, "ConvInteger"} for node in model.graph.node):
        raise OnnxpostError("this detector is quantised already: drop --int8")
    if any(each.data_type == each.FLOAT16 for each in model.graph.initializer):
        raise OnnxpostError("this detector is in float16: give --int8 its float32 export")


def quantise(
    detector: BareDetector, recipe: Recipe, images: Images, labels: PathLike | None, finish: _Finish
) -> tuple[BareDetector, Quantisation]:
    """The detector in int8, and a report. Raises OnnxpostError if it would not be accurate.

    `finish` builds the whole model on a detector. With it, one that is not faster is refused too.
    The time never chooses between models, so the same photos give the same bytes.
    """
    trials = _Trials(detector, recipe, images, labels)
    in_float = finish(detector) if finish else None
    for calibration in trials.calibrations():
        model = quantised(detector.model, trials.ready, recipe, calibration)
        probe = Probe(model, recipe.outputs, recipe.options.size)
        result = replace(detector, model=probe.model, probe=probe)
        report = trials.report(model, calibration)
        if finish and in_float:
            report = replace(report, timing=(time := trials.time(in_float, finish(result))))
            if time.after > _MOST_TIME * time.before:  # more layers in float would be slower still
                break
        if report.accurate:
            return result, report
    raise OnnxpostError(
        "no int8 form of this detector is both accurate and faster on this machine: drop --int8. "
        f"It needs an agreement of {_LEAST_AGREEMENT}, at most {_MOST_LOST:.0%} lost, and at most "
        f"{_MOST_TIME} of the time. The last try quantised "
        + ".\n".join(report.lines())
        + (_UNTIMED if report.accurate else "")
    )


class _Trials:
    """Runs forms of one detector on the photos, of which it holds one at a time."""

    def __init__(
        self, detector: BareDetector, recipe: Recipe, images: Images, labels: PathLike | None
    ) -> None:
        self.detector, self.ready = detector, ready_to_quantise(detector.model, recipe)
        self.layers = list(layers_of(GraphView(self.ready.graph)))
        if not self.layers:
            raise OnnxpostError("--int8 quantises float32 convolutions, and this detector has none")
        # The detector's usual thresholds judge it, so that the user's do not change its bytes.
        usual = Options.parse(recipe.head.defaults)
        plain = {k: getattr(usual, k) for k in Options.with_role("threshold", "nms", "ports")}
        plain |= {"portable": False, "static": False, "fuse": False, "class_score": ()}
        self.recipe = recipe.replace(options=recipe.options.replace(**plain))
        self.threshold = usual.score
        self.float, task = Detector(self._spliced(detector.model)), None
        if labels is not None:
            folder = images[0] if isinstance(images, list | tuple) else images
            assert isinstance(folder, str | os.PathLike | None)  # `prepare` has seen to that
            task = Task(recipe, self.float.names, LabelFiles(folder, labels), None)
            images = [each.path for each in task.dataset.images]
        self.photos = _distinct(() if images is None else images)
        self.calibrating, self.held_out = (range(len(self.photos))[at::2] for at in (0, 1))
        everyone = tracked(range(len(self.photos)), "Detecting in float")
        self.expected = [thinned(self.float(self._photo(at))) for at in everyone]
        counts = [int((each.scores > self.threshold).sum()) for each in self.expected]
        if sum(counts) < _FEWEST_DETECTIONS:
            raise OnnxpostError(
                f"{_NEEDS_PHOTOS}, and it finds only {sum(counts)} objects in these {len(counts)}: "
                f"give photos with {_FEWEST_DETECTIONS} or more"
            )
        if 2 * sum(counts[1::2]) < _FEWEST_DETECTIONS:  # too few to check on
            self.calibrating, self.held_out = self.held_out, self.calibrating
        self.fullest = sorted(self.calibrating, key=lambda at: -counts[at])[:_PHOTOS_FOR_A_BLOCK]
        self.truth = None
        if task:
            held_out = {self.photos[at] for at in self.held_out}
            self.labelled = [each for each in task.dataset.images if each.path in held_out]
            self.truth = Truth(self.labelled, task.classes)
            self.in_float = self._for_ap(detector.model)
            if (ap := measure(self.truth, self.in_float)["AP"] or 0) < _LEAST_AP:
                raise OnnxpostError(
                    f"the detector's AP on these labels is only {ap:.3f} in float, too low to show "
                    "a loss: check the labels and the names of the classes, or drop --labels"
                )

    def calibrations(self) -> Iterator[Calibration]:
        """First with every layer in int8, and then with more and more of the worst in float."""
        photos = map(self._photo, tracked(self.calibrating, "Calibrating"))
        feeds = (self.float.prepare(photo)[0] for photo in photos)
        each = calibrations(self.ready, self._spliced(self.ready), self.recipe, feeds)
        yield from each

        def alone(block: list[str]) -> float:
            only = each[0].replace(float_layers=[name for name in self.layers if name not in block])
            model = quantised(self.detector.model, self.ready, self.recipe, only)
            return self._agreement(model, self.fullest).value

        parts = np.array_split(self.layers, min(len(self.layers), _MOST_BLOCKS))
        blocks = [part.tolist() for part in parts]
        order = np.argsort([*map(alone, tracked(blocks, "Testing each layer"))], kind="stable")
        for count in (n for n in (1, 2, 4, 8, 12, 18, 24) if n < len(blocks)):
            yield each[0].replace(float_layers=[n for at in order[:count] for n in blocks[at]])

    def report(self, model: onnx.ModelProto, calibration: Calibration) -> Quantisation:
        agreement = self._agreement(model, tracked(self.held_out, "Checking"))
        photos, change = (len(self.calibrating), len(self.held_out)), None
        if truth := self.truth:
            change = Baseline.of((truth, self._for_ap(model)), (truth, self.in_float)).difference
        return Quantisation(len(self.layers), calibration.float_layers, photos, agreement, change)

    def time(self, *models: onnx.ModelProto) -> Timing:
        """On a photo, since a fused model's work depends on what it sees."""
        before, after = (Detector(model, threads=1) for model in models)
        feeds = before.prepare(self._photo(self.held_out[0]))[0]
        return in_turns(partial(before.infer, feeds), partial(after.infer, feeds), "a photo")

    def _agreement(self, model: onnx.ModelProto, photos: Iterable[int]) -> Agreement:
        detector = Detector(self._spliced(model))
        pairs = ((self.expected[at], thinned(detector(self._photo(at)))) for at in photos)
        return Agreement.of(pairs, self.threshold)

    def _for_ap(self, model: onnx.ModelProto) -> list[Result]:
        """The boxes in the labelled photos that are held out, at settings that are fair for AP."""
        fair = self.recipe.options.replace(score=FAIR_SCORE, max_det=COCO_DETECTIONS)
        spliced = build(replace(self.detector, model=model), self.recipe.replace(options=fair))
        detector, photos = Detector(with_tiles(spliced)), tracked(self.labelled, "Measuring AP")
        return [replace(detector(each.path), masks=None) for each in photos]

    def _spliced(self, model: onnx.ModelProto) -> onnx.ModelProto:
        options = self.recipe.options.of_a_tile.replace(score=self.threshold / 2, tile=None)
        return build(replace(self.detector, model=model), self.recipe.replace(options=options))

    def _photo(self, at: int) -> Image.Image:
        """With `--tile`, one window of each photo stands for it, and each gives another."""
        photo, options = Image.fromarray(read_image(self.photos[at])), self.recipe.options
        if not options.tile:
            return photo
        windows = tile_windows((photo.height, photo.width), options)
        return photo.crop(tuple(windows[at // 2 % len(windows)].tolist()))


def _distinct(images: Sequence[ImageSource] | ImageSource) -> list[ImageSource]:
    """The photos without copies, in an order that follows from their pixels alone."""
    sources = [each.source for each in named_images(images)]
    by_pixels = {}
    for source in tracked(sources[:: len(sources) // _MOST_PHOTOS + 1], "Reading photos"):
        try:
            by_pixels[hashlib.sha256(read_image(source).tobytes()).digest()] = source
        except OnnxpostError as error:
            warnings.warn(f"{error}. It is left out", stacklevel=1)
    _require_photos(len(by_pixels))
    return [by_pixels[key] for key in sorted(by_pixels)]


def _require_photos(count: int) -> None:
    if count < _FEWEST_PHOTOS:
        raise OnnxpostError(
            f"{_NEEDS_PHOTOS}: give --images {_FEWEST_PHOTOS} or more different ones, and 40 if "
            f"you can, not {count}"
        )
