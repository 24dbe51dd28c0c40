"""Running the post-processing of two models on the same synthetic head outputs.

A detector finds little in a generated picture. These outputs try each threshold from both sides.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from PIL import Image

from onnxpost.check.verification.synthetic.cases import Objects, synthetic_cases
from onnxpost.check.verification.synthetic.encode import encode_objects
from onnxpost.check.verification.synthetic.post_processor import PostProcessor
from onnxpost.inference.layouts import to_padded
from onnxpost.inference.preparer import Preparer
from onnxpost.inference.result import Result
from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.interface import USUAL_SIZE, image_input, threshold_feeds
from onnxpost.model.structure import tensor_names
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
    if first != second or (options.standalone and head.needs_size):
        return
    for model in (old, new):  # nothing but the head's outputs may reach the post-processing
        own = read_recipe(model)
        whole = set(map(own.spliced_name, own.outputs)) <= tensor_names(model.graph)
        if not whole or own.options.fuse or own.options.tile or own.chain:
            return
    detector = without_our_nodes(leader, recipe) if options.preprocess else leader
    image = None if options.standalone else image_input(detector, options.size)
    size = image.size if image else head.input_size or USUAL_SIZE
    (of_old, before), (of_new, after) = _post_processing(old, size), _post_processing(new, size)
    like = of_old if leader is old else of_new
    batch = len(like[0]) if "B" in head.tensors[0].axes else 1
    tried: list[Objects] = []
    for each in (old, new):
        cases = synthetic_cases(read_recipe(each).options, head.width("classes"), size)
        for name, objects in cases.items():
            if not any(all(map(np.array_equal, objects, earlier)) for earlier in tried):
                tried.append(objects)
                tensors = encode_objects(head, like, [objects] * batch, size)
                yield name, before(tensors, batch), after(tensors, batch)


def _post_processing(
    model: onnx.ModelProto, size: tuple[int, int]
) -> tuple[list[Array], Callable[[Sequence[Array], int], Result]]:
    """The head's outputs at this size, and what finds the first image's detections in others."""
    recipe = read_recipe(model)
    feeds = made_up_feeds(model, size=size) | threshold_feeds(recipe.options)
    feeds[SIZE_INPUT] = np.array(size, np.int64)
    if recipe.options.preprocess:
        feeds |= Preparer(model, recipe.options)(Image.new("RGB", size[::-1]))[0]
    watcher = Watcher(model, [*map(recipe.spliced_name, recipe.outputs)])
    seen = watcher(feeds)
    run = PostProcessor(model, watcher.dtypes)

    def detect(tensors: Sequence[Array], batch: int) -> Result:
        outputs = run(feeds | dict(zip(seen, tensors, strict=True)))
        found = Result.of(to_padded(outputs, recipe, batch, size))
        # A model with preprocessing clips its boxes, and another does not.
        return replace(found, boxes=found.boxes.clip(0, np.tile(size[::-1], 2)))

    return list(seen.values()), detect
