"""Prove a spliced model against the NumPy reference."""

from collections.abc import Iterable

from onnxpost.errors import OnnxpostError
from onnxpost.model.load import ModelSource, load_model
from onnxpost.model.probe import Probe
from onnxpost.model.structure import tensor_names
from onnxpost.spec.recipe import find_recipe, read_recipe
from onnxpost.utils.images import ImageSource, named_images
from onnxpost.verification import verify_model
from onnxpost.verification.report import Verification


def verify(
    original: ModelSource, spliced: ModelSource, images: ImageSource | Iterable[ImageSource] = ()
) -> Verification:
    """Check that `spliced` is `original` followed by what its recipe says.

    It is always tried on objects of our own making, and also on `images`: files, folders or arrays.
    The result is true if it passed.
    """
    detector, model = load_model(original), load_model(spliced)
    if find_recipe(detector) is not None:
        raise OnnxpostError("the first model is a spliced one: give the original first")
    recipe = read_recipe(model)
    if missing := set(recipe.outputs) - tensor_names(detector.graph):
        raise OnnxpostError(
            f"the original has no tensor {', '.join(sorted(missing))}: give the model that was "
            "attached to"
        )
    return verify_model(
        Probe(detector, recipe.outputs),
        model,
        [each.source for each in named_images(images)],
    )
