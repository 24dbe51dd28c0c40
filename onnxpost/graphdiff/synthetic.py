"""Running the post-processing of two models on the same planted objects, without the detectors.

A detector finds little in a made-up picture. Planted objects try each threshold from both sides.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from onnxpost.inference.layouts import to_padded
from onnxpost.inference.result import Result
from onnxpost.model.interface import USUAL_SIZE, image_input
from onnxpost.model.probe import Watcher, made_up_feeds
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import part_after, reads, tensor_names
from onnxpost.model.support import is_ours
from onnxpost.reference.arrays import Array
from onnxpost.spec.options import FRAME_INPUT, SIZE_INPUT
from onnxpost.spec.recipe import read_recipe
from onnxpost.verification.synthetic.cases import Objects, synthetic_cases
from onnxpost.verification.synthetic.encode import encode_objects

Size = tuple[int, int]


def synthetic_results(
    old: onnx.ModelProto, new: onnx.ModelProto
) -> Iterator[tuple[str, Result, Result]]:
    """The name of each trial and what each model finds; none if the two cannot be fed alike."""
    postprocessors = _PostProcessor(old), _PostProcessor(new)
    # One that holds its detector knows the shapes best.
    leader, follower = sorted(postprocessors, key=lambda each: each.recipe.options.standalone)
    head = leader.recipe.head
    if not all(each.is_cuttable and each.recipe.head == head for each in postprocessors):
        return
    if leader.recipe.options.standalone and head.needs_size:
        return
    size = leader.input_size()
    like = leader.cut(size)
    follower.cut(size)
    batch = len(like[0]) if "B" in head.tensors[0].axes else 1
    tried: list[Objects] = []
    for each in postprocessors:
        for name, objects in synthetic_cases(
            each.recipe.options, head.width("classes"), size
        ).items():
            if not any(all(map(np.array_equal, objects, earlier)) for earlier in tried):
                tried.append(objects)
                tensors = encode_objects(head, like, [objects] * batch, size)
                yield (
                    name,
                    postprocessors[0].run(tensors, batch, size),
                    postprocessors[1].run(tensors, batch, size),
                )


class _PostProcessor:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self.recipe = model, read_recipe(model)
        self._names = [*map(self.recipe.spliced_name, self.recipe.outputs)]
        whole = set(self._names) <= tensor_names(model.graph)
        self.is_cuttable = whole and not (self.recipe.options.fuse or self.recipe.chain)

    def input_size(self) -> Size:
        """That of the detector itself, behind any pre-processing."""
        model, options = self._model, self.recipe.options
        if options.preprocess:
            ours = {n.output[0] for n in model.graph.node if is_ours(n.name)}
            theirs = [n for n in model.graph.node if not is_ours(n.name)]
            name = next(name for node in theirs for name in reads(node) if name in ours)
            shape = Watcher(model, [name])(self._blank_feeds(USUAL_SIZE))[name].shape
            declared = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            model = onnx.ModelProto(graph=onnx.GraphProto(input=[declared]))
        image = None if options.standalone else image_input(model, options.size)
        return image.size if image else self.recipe.head.input_size or USUAL_SIZE

    def cut(self, size: Size) -> list[Array]:
        """Load what follows the detector. Returns tensors like those that the detector gives."""
        self._feeds = self._blank_feeds(size)
        watcher = Watcher(self._model, self._names)
        seen = watcher(self._feeds)
        self._dtypes = watcher.dtypes
        self._session = Session(part_after(self._model, self._dtypes), threads=1)
        return list(seen.values())

    def run(self, tensors: Sequence[Array], batch: int, size: Size) -> Result:
        """The first image's detections, clipped as a model with pre-processing clips them."""
        named = zip(self._names, tensors, strict=True)
        outputs = self._session(self._feeds | {k: v.astype(self._dtypes[k]) for k, v in named})
        found = Result.of(to_padded(outputs, self.recipe, batch))
        return replace(found, boxes=found.boxes.clip(0, np.tile(size[::-1], 2)))

    def _blank_feeds(self, size: Size) -> Tensors:
        feeds, options = made_up_feeds(self._model), self.recipe.options
        if options.preprocess:
            batch, *_, channels = feeds[FRAME_INPUT].shape
            return feeds | {FRAME_INPUT: np.zeros((batch, *size, channels), np.uint8)}
        if options.standalone:
            return feeds | {SIZE_INPUT: np.array(size, np.int64)}
        image = image_input(self._model, size)
        return feeds | (image.feed(np.zeros((*image.size, 3), np.float32)) if image else {})
