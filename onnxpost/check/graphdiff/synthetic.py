"""Running the post-processing of two models on the same synthetic head outputs.

A detector finds little in a generated picture. These outputs try each threshold from both sides.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from PIL import Image

from onnxpost.check.verification.synthetic.cases import Objects, synthetic_cases
from onnxpost.check.verification.synthetic.encode import encode_objects
from onnxpost.inference.layouts import to_padded
from onnxpost.inference.preparer import Preparer
from onnxpost.inference.result import Result
from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.interface import USUAL_SIZE, image_input, threshold_feeds
from onnxpost.model.runtime import Session
from onnxpost.model.structure import part_after, tensor_names
from onnxpost.model.tensors import Watcher
from onnxpost.reference.arrays import Array
from onnxpost.rewrite.restoring.spliced import without_our_nodes
from onnxpost.spec.options import SIZE_INPUT
from onnxpost.spec.recipe import read_recipe


def synthetic_results(
    old: onnx.ModelProto, new: onnx.ModelProto
) -> Iterator[tuple[str, Result, Result]]:
    """The name of each test case and what each model finds. Nothing if their heads differ."""
    # A model that holds its detector knows the shapes best.
    leader = min(old, new, key=lambda model: read_recipe(model).options.standalone)
    recipe = read_recipe(leader)
    head, options = recipe.head, recipe.options
    first, second = (read_recipe(model).head.replace(defaults={}) for model in (old, new))
    if first != second or not (_can_cut(old) and _can_cut(new)):
        return
    if options.standalone and head.needs_size:
        return
    detector = without_our_nodes(leader, recipe) if options.preprocess else leader
    image = None if options.standalone else image_input(detector, options.size)
    size = image.size if image else head.input_size or USUAL_SIZE
    before, after = _PostProcessor(old, size), _PostProcessor(new, size)
    like = (before if leader is old else after).head_outputs
    batch = len(like[0]) if "B" in head.tensors[0].axes else 1
    tried: list[Objects] = []
    for each in (before, after):
        cases = synthetic_cases(each.recipe.options, head.width("classes"), size)
        for name, objects in cases.items():
            if not any(all(map(np.array_equal, objects, earlier)) for earlier in tried):
                tried.append(objects)
                tensors = encode_objects(head, like, [objects] * batch, size)
                yield name, before(tensors, batch), after(tensors, batch)


def _can_cut(model: onnx.ModelProto) -> bool:
    """Whether the head's outputs are all that passes from the detector to the post-processing."""
    recipe = read_recipe(model)
    whole = set(map(recipe.spliced_name, recipe.outputs)) <= tensor_names(model.graph)
    return whole and not (recipe.options.fuse or recipe.options.tile or recipe.chain)


class _PostProcessor:
    """What follows the detector in a spliced model, set up for one size of input."""

    def __init__(self, model: onnx.ModelProto, size: tuple[int, int]) -> None:
        self.recipe, self._size = read_recipe(model), size
        options = self.recipe.options
        self._feeds = made_up_feeds(model, size=size) | threshold_feeds(options)
        self._feeds[SIZE_INPUT] = np.array(size, np.int64)
        if options.preprocess:
            self._feeds |= Preparer(model, options)(Image.new("RGB", size[::-1]))[0]
        watcher = Watcher(model, [*map(self.recipe.spliced_name, self.recipe.outputs)])
        self.head_outputs = list(watcher(self._feeds).values())
        self._dtypes = watcher.dtypes
        self._session = Session(part_after(model, self._dtypes), threads=1)

    def __call__(self, tensors: Sequence[Array], batch: int) -> Result:
        """The first image's detections, clipped as a model with preprocessing clips them."""
        named = zip(self._dtypes.items(), tensors, strict=True)
        feeds = self._feeds | {name: tensor.astype(dtype) for (name, dtype), tensor in named}
        found = Result.of(to_padded(self._session(feeds), self.recipe, batch))
        return replace(found, boxes=found.boxes.clip(0, np.tile(self._size[::-1], 2)))
