"""Getting the bare detector back from a model that has NMS inside, or a quantised decoding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.model.prune import cut_at
from onnxpost.model.runtime import RuntimeRefusal
from onnxpost.model.structure import all_nodes, copy_of, downstream, inlined, tensor_names
from onnxpost.rewrite.restoring.nms import final_nms, remove_nms
from onnxpost.rewrite.restoring.outputs import Swap
from onnxpost.rewrite.restoring.quantised import with_float_decoding
from onnxpost.rewrite.restoring.selection import Unreadable, is_nms
from onnxpost.rewrite.restoring.spliced import chosen_options, has_own_graph, without_our_nodes
from onnxpost.spec.head import Head
from onnxpost.spec.layouts import OldOutput
from onnxpost.spec.recipe import find_recipe, read_recipe
from onnxpost.spec.vocabularies import UNUSED

# The old cap on candidates suits the old thresholds only, so it goes when one of these is given.
_LIFT_THE_CAP = {"score", "max_det", "top_k", "top_k_per", "static"}


@dataclass
class Restored:
    """A detector that is ready for new post-processing, and what the old one said about it."""

    model: onnx.ModelProto
    outputs: tuple[str, ...] | None = None  # the tensors to read, if not the model's outputs
    head: Head | None = None  # what they mean, if the old post-processing tells
    defaults: dict[str, Any] = field(default_factory=dict)  # its thresholds, as options
    notes: tuple[str, ...] = ()  # what was removed, as sentences for the user
    swap: Swap | None = None  # for comparing with the original, if an NMS was removed
    names: list[str] | None = None  # of the classes, if an earlier `attach` was given them
    interface: tuple[OldOutput, ...] = ()  # the outputs of the model whose NMS was removed

    def options(self, choices: Mapping[str, Any]) -> dict[str, Any]:
        """The user's `choices`, completed with the old post-processing's."""
        cap = self.defaults.get("top_k")
        lifted = cap and (_LIFT_THE_CAP & {*choices} or (cap == 1 and "nms" in choices))
        no_cap = {"top_k": None, "top_k_per": "image"} if lifted else {}
        return {**self.defaults, **no_cap, **choices}


def restore(model: onnx.ModelProto, outputs: Sequence[str] | None = None) -> Restored:
    """Remove old post-processing and the quantisation of the decoding, where there are any.

    `outputs` names the tensors to read, if the user does. The given model is never changed, and is
    itself the result's `model` if there is nothing to remove.

    >>> import onnx
    >>> restore(onnx.load("detector.onnx")).notes
    ('Removed the post-processing that onnxpost had attached',)
    """
    named = tuple([outputs] if isinstance(outputs, str) else outputs or ()) or None
    found = Restored(model, named)
    if recipe := find_recipe(model):
        if has_own_graph(model):
            raise OnnxpostError(
                "a graph was spliced onto this model after onnxpost wrote it, and would be lost: "
                "attach to the original detector, and then splice that graph on again"
            )
        found.model, found.interface = without_our_nodes(model, recipe), recipe.interface
        found.defaults = chosen_options(recipe)
        found.notes = ("Removed the post-processing that onnxpost had attached",)
        if not named:
            found.outputs, found.head = recipe.outputs, recipe.head
        if not named and recipe.names:
            count = recipe.head.known_classes or max(recipe.names) + 1
            found.names = [recipe.names.get(label, UNUSED) for label in range(count)]
    if (decoded := with_float_decoding(found.model)) is not found.model:
        note = "Removed the quantisation after the last layers, so that boxes are decoded in float"
        found.model, found.notes = decoded, (*found.notes, note)
    return _without_nms(found)


def restore_for(original: onnx.ModelProto, spliced: onnx.ModelProto) -> Restored:
    """The detector that `spliced` was built on, from the model that `attach` was given."""
    recipe = read_recipe(spliced)
    if recipe.options.standalone or recipe.chain or recipe.from_0_1:
        return Restored(original, recipe.outputs)
    return restore(original, recipe.outputs)


def _without_nms(found: Restored) -> Restored:
    model, named = found.model, found.outputs or ()
    model = inlined(model) if any(map(is_nms, all_nodes(model))) else model
    if not (nodes := final_nms(model.graph, named)):
        return found
    after = downstream(model.graph, (name for node in nodes for name in node.output))
    if late := [name for name in named if name in after]:
        raise OnnxpostError(
            f"{late[0]!r} comes after the model's own NMS, whose thresholds would still apply. "
            "Leave out --outputs to have that NMS replaced, or name tensors before it"
        )
    try:
        swap = remove_nms(model, named)
    except (Unreadable, RuntimeRefusal) as reason:
        if not named:
            raise OnnxpostError(
                f"the model's own NMS cannot be replaced safely: {reason}. To keep only the boxes "
                "and scores, name those before it with --outputs. Or export it without NMS"
            ) from None
        swap = None
    notes = (*found.notes, *(_notes(swap) if swap else ["Removed the model's own NMS"]))
    defaults = (swap.settings.defaults if swap else {}) | found.defaults
    if swap and named in ((), swap.outputs):
        head, interface = found.head or swap.head, swap.interface
        return Restored(swap.model, swap.outputs, head, defaults, notes, swap, interface=interface)
    if {*named} <= tensor_names(model.graph):  # otherwise the next step says which is misspelt
        cut_at(model := copy_of(model), named)
    return replace(found, model=model, defaults=defaults, notes=notes)


def _notes(swap: Swap) -> Iterator[str]:
    settings, options = swap.settings, swap.settings.defaults
    yield f"Removed the model's own {settings.kind} ({', '.join(_described(options))})"
    if settings.per_class:
        yield f"It kept at most {settings.per_class:,} boxes a class; --max-det counts all classes"
    if "max_det" not in options:
        yield "It had no fixed limit on the boxes of an image; --max-det sets ours"
    if settings.polygons:
        yield (
            f"It measured exact overlaps against {settings.options['iou']:g}, and ours measures "
            "ProbIoU against the IoU above. The two can keep other boxes, and were not compared"
        )
    elif settings.rotated:
        yield "It was Fast NMS, where a suppressed box still suppresses; ours may keep more"
    if settings.clips:
        yield "It clipped boxes after suppressing; ours suppresses among the clipped boxes"
    if settings.weighted:
        yield "It averaged the boxes that overlap; ours reports the best of them as it is"
    if settings.misread:
        yield "It took corners for centres and sizes, so ours can keep other boxes than it did"
    if settings.one_image:
        yield "It ran in a Loop over the images, so the model now takes one; --batch changes that"
    if shift := dict(column for each in swap.results for column in each.columns).get("label"):
        yield f"It added {shift} to its labels, which only --layout original does too"
    for each in swap.interface:
        for number in sorted({number for name, number in each.columns if name == "constant"}):
            yield f"It always gave {number} in {each.name}, which only --layout original does too"
    if tables := [e.name for e in swap.interface if not e.columns and e.name not in swap.outputs]:
        yield f"Only --layout original keeps its outputs {', '.join(tables)}"


def _described(options: Mapping[str, Any]) -> Iterator[str]:
    for name, label in (("score", "score"), ("iou", "IoU")):
        yield f"{label} {options[name]:g}" if name in options else f"{label} fed as an input"
    if "max_det" in options:
        yield f"at most {options['max_det']:,} boxes"
    if "top_k" in options:
        yield f"top-k {options['top_k']:,} in each {options.get('top_k_per', 'image')}"
    flags = ("multi_label", "agnostic", "plus_one")
    yield from (name.replace("_", "-") for name in flags if options.get(name))
