"""The checks that together prove a spliced model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx

from onnxpost.images import ImageSource, named_images, read_image
from onnxpost.model.interface import threshold_feeds
from onnxpost.model.probe import Probe, Watcher
from onnxpost.model.runtime import RuntimeRefusal, Session, Tensors, same_but_for_rounding
from onnxpost.model.structure import part_after, tensor_names
from onnxpost.options import Options
from onnxpost.recipe import Recipe
from onnxpost.reference.arrays import Array
from onnxpost.verification.drive import Driver, Run
from onnxpost.verification.outcome import judge
from onnxpost.verification.planting import plant
from onnxpost.verification.replay import Fault
from onnxpost.verification.report import Verification
from onnxpost.verification.trials import trials

_ROOM = 100


def check(
    original: Probe, spliced: onnx.ModelProto, recipe: Recipe, images: Sequence[ImageSource] = ()
) -> Verification:
    """`original` watches the tensors that the recipe reads, in the model before splicing."""
    report = Verification()
    with case(report, "the model"):
        require_tensors(spliced, map(recipe.spliced_name, recipe.outputs))
        driver = Driver(original, spliced, recipe)
        noise = driver.on_noise()
        if not (recipe.options.standalone or _begins_with(spliced, original.model)):
            _check_host(spliced, recipe, noise[0])
        _check_planted(driver, spliced, noise, report)
        check_whole(driver, spliced, noise, images, report)
    return report


@contextmanager
def case(report: Verification, name: str) -> Iterator[None]:
    """Whatever goes wrong within is a fault of this name, and the verification goes on."""
    try:
        yield
    except (Fault, RuntimeRefusal) as fault:
        report.faults.append(f"{name}: {fault}")


def require_tensors(model: onnx.ModelProto, names: Iterable[str]) -> None:
    if missing := set(names) - tensor_names(model.graph):
        raise Fault(f"it has no tensor {', '.join(sorted(missing))}")


def settings(options: Options) -> Iterable[tuple[Options, Tensors]]:
    """The options as stored and, for a tunable model, others with the feeds that set them."""
    yield options, {}
    if options.tunable:
        others = {name: 0.3 if value > 0.45 else 0.6 for name, value in options.thresholds.items()}
        changed = options.replace(**others)
        yield changed, threshold_feeds(changed)


def _begins_with(spliced: onnx.ModelProto, host: onnx.ModelProto) -> bool:
    """Whether the host is there to the byte, which spares loading a large model once more."""
    fields = ("node", "initializer", "sparse_initializer")
    parts = [(getattr(spliced.graph, name), getattr(host.graph, name)) for name in fields]
    parts += [(spliced.functions, host.functions), (spliced.opset_import, host.opset_import)]
    return all(whole[: len(start)] == start[:] for whole, start in parts)


def _check_host(spliced: onnx.ModelProto, recipe: Recipe, run: Run) -> None:
    """The spliced model holds the same detector as the original."""
    seen = Watcher(spliced, [*map(recipe.spliced_name, recipe.outputs)])(run.feeds)
    for name in recipe.outputs:
        if not same_but_for_rounding(seen[recipe.spliced_name(name)], run.tensors[name]):
            raise Fault(f"{name} differs from the original's; is that the right original?")


def _check_planted(
    driver: Driver, spliced: onnx.ModelProto, noise: Sequence[Run], report: Verification
) -> None:
    """The spliced nodes, cut from the detector, on tensors that hold known objects."""
    recipe, head = driver.recipe, driver.recipe.head
    cuts = {recipe.spliced_name(name): driver.original.dtype(name) for name in recipe.outputs}
    tail = Session(part_after(spliced, cuts), threads=1)
    for options, overrides in settings(recipe.options):
        for run in noise[:2]:
            like = [_with_room(run.tensors[name]) for name in recipe.outputs]
            batch = len(like[0]) if "B" in head.tensors[0].axes else 1
            named = list(
                trials(options, head.width("classes"), run.size, head.exact_scores).items()
            )
            for start in range(0, len(named), batch):
                group = [named[(start + index) % len(named)] for index in range(batch)]
                planted = plant(head, like, [objects for _, objects in group], run.size)
                tensors = driver.stored(dict(zip(recipe.outputs, planted, strict=True)))
                with case(report, " / ".join(dict(group))):
                    outputs = tail(run.feeds | driver.renamed(tensors) | overrides)
                    tried = recipe.replace(options=options)
                    judge_run(outputs, replace(run, tensors=tensors), tried, report, exact=True)


def _with_room(tensor: Array) -> Array:
    """A detector that gives no anchors still gets a tail that takes any number."""
    return tensor if tensor.size else np.zeros([n or _ROOM for n in tensor.shape], tensor.dtype)


def check_whole(
    driver: Driver,
    spliced: onnx.ModelProto,
    noise: Sequence[Run],
    images: Sequence[ImageSource],
    report: Verification,
) -> None:
    """The model as it will be shipped, on noise and on the user's images."""
    model, recipe = Session(spliced), driver.recipe

    def check_run(run: Run) -> None:
        judge_run(model(run.feeds), run, recipe, report, recipe.options.standalone)

    for run in noise:
        with case(report, "noise"):
            check_run(run)
    check_images(driver, images, check_run, report)


def check_images(
    driver: Driver,
    images: Sequence[ImageSource],
    check_run: Callable[[Run], object],
    report: Verification,
) -> None:
    before = report.compared
    for image in named_images(images):
        with case(report, image.title):
            check_run(driver.on_image(read_image(image.source)))
    report.compared_in_images = report.compared - before


def judge_run(
    outputs: Tensors, run: Run, recipe: Recipe, report: Verification, exact: bool
) -> None:
    tensors = [run.tensors[name] for name in recipe.outputs]
    judge(outputs, tensors, recipe, run.size, report, exact=exact, frame=run.frame)
