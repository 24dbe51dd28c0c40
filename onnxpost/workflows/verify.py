"""Prove a spliced model against the NumPy reference."""

from collections.abc import Iterable

from onnxpost.check.verification import verify_model
from onnxpost.check.verification.checks.expected import check_expected
from onnxpost.check.verification.checks.swap import check_swap
from onnxpost.check.verification.report import Verification
from onnxpost.errors import OnnxpostError
from onnxpost.heads.expected import read_expected
from onnxpost.model.load import ModelSource, load_model
from onnxpost.model.probe import Probe, with_prompts
from onnxpost.model.runtime import Provider
from onnxpost.model.structure import all_nodes, tensor_names
from onnxpost.model.support import is_ours
from onnxpost.rewrite.quantising import quantised_like
from onnxpost.rewrite.restoring import restore_for
from onnxpost.rewrite.splicing.frames import with_fixed_shapes
from onnxpost.rewrite.splicing.pair import to_verify
from onnxpost.spec.recipe import find_recipe, read_recipe
from onnxpost.utils.files import PathLike
from onnxpost.utils.images import ImageSource, named_images
from onnxpost.workflows.prepare import resize_if_asked


def verify(
    original: ModelSource,
    spliced: ModelSource,
    images: ImageSource | Iterable[ImageSource] = (),
    *,
    provider: Provider | None = None,
    expect: PathLike | None = None,
) -> Verification:
    """Check that a spliced model is its original followed by what its recipe says.

    Args:
        original: The model that `attach` or `split` was given, or the backbone for `chain`.
        spliced: The model that it wrote; of `split`'s two, the post-processing.
        images: Files, folders or arrays to try, besides the synthetic objects.
        provider: An execution provider on which to run it too, as for `Detector`.
        expect: A file of what the owner's own code detects in them, which the model must give too.

    The report is true if detections were compared and all of them agree with the reference.

    >>> onnxpost.verify("yolov8n.onnx", "detector.onnx", "photo.jpg").ok
    True
    """
    given, model = load_model(original), load_model(spliced)
    if find_recipe(given) is not None and find_recipe(model) is None:
        raise OnnxpostError("the first model is a spliced one: give the original first")
    recipe = read_recipe(model)
    # We write our constants as nodes, and every optimiser turns those into initializers.
    if not any(node.op_type == "Constant" and is_ours(node.name) for node in all_nodes(model)):
        raise OnnxpostError(
            "this model has been rewritten since onnxpost wrote it, probably by onnxruntime's "
            "optimiser or a simplifier, so the tensors that verification reads may be gone. Verify "
            "the model as it was written, and compare the two with `onnxpost diff A B --run PHOTOS`"
        )
    restored = restore_for(given, model)
    detector = with_prompts(restored.model, recipe.head.num_classes)
    if missing := set(recipe.outputs) - tensor_names(detector.graph):
        raise OnnxpostError(
            f"the original has no tensor {', '.join(sorted(missing))}: give the model that was "
            "attached to"
        )
    sources = [each.source for each in named_images(images)]
    expected = None if expect is None else read_expected(expect, sources)
    probe = Probe(detector, recipe.outputs, recipe.options.size)
    if (resized := resize_if_asked(probe.model, recipe.options)) is not probe.model:
        probe = Probe(resized, recipe.outputs, recipe.options.size)
    probe = with_fixed_shapes(probe, recipe.options.replace(portable=recipe.fixes_detector))
    if recipe.options.int8:
        probe = Probe(quantised_like(model, probe.model), recipe.outputs, recipe.options.size)
    if recipe.split:
        probe, model = to_verify(probe, model)
    report = verify_model(probe, model, sources, provider=provider)
    check_swap(restored, report, sources)
    report.expected = None if expected is None else check_expected(model, expected)
    return report
