"""Say what a model is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx

from onnxpost.errors import OnnxpostError, shape_text
from onnxpost.heads import Head, HeadSource
from onnxpost.heads.head_files import head_file
from onnxpost.heads.verdict import Confirmation, Recognition
from onnxpost.model.interface import class_names, dtype_of
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.model.probe import with_prompts
from onnxpost.model.structure import declared_shape, opset_of, required_inputs
from onnxpost.model.support import added_operators, oldest_onnxruntime
from onnxpost.rewrite.restoring import restore
from onnxpost.rewrite.splicing.bare_detector import examine
from onnxpost.spec.names import Names, load_names
from onnxpost.spec.options import TUNABLE_INPUTS
from onnxpost.spec.recipe import Recipe, find_recipe
from onnxpost.utils.files import PathLike, check_destinations, replacing
from onnxpost.workflows.prepare import Images, attach_command, gather_evidence, head_to_check


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found: a bare detector's head, or else a spliced model's recipe."""

    opset: int
    inputs: list[str]
    outputs: list[str]
    oldest_onnxruntime: str | None  # the first release from 1.15 on that loads it, if known
    names: dict[int, str]  # of the classes, where the metadata has them
    head: str
    num_classes: int | None  # None where the rows hold labels, and nothing tells how many exist
    evidence: Sequence[str] = ()
    command: str | None = None  # the line that attaches to a bare detector
    question: str | None = None  # what only the user can tell, before there is such a line
    recipe: Recipe | None = None  # that of a spliced model
    operators: dict[str, int] = field(default_factory=dict)  # the nodes that onnxpost added
    confirmation: Confirmation | None = None  # of a bare detector's head and image preparation
    fitted_head: Head | None = None  # all that is known of the head, as `decode_head` takes it
    reads: Sequence[str] = ()  # the tensors that the head reads, in its order


def inspect(
    model: ModelSource,
    *,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
    images: Images = None,
    expect: PathLike | None = None,
    labels: PathLike | None = None,
    save_head: PathLike | None = None,
) -> Inspection:
    """A bare detector's head and the evidence for it, or a spliced model's recipe and operators.

    `save_head` is a TOML file to write the best reading to, also where `attach` would refuse to
    choose it. The other arguments are as in `attach`.

    >>> onnxpost.inspect("yolov8n.onnx").head
    'yolov8'
    >>> onnxpost.inspect("detector.onnx").recipe.options.nms
    'hard'
    """
    check_destinations([save_head], files_of(model), head, names, images, expect, labels)
    loaded = load_model(model)
    graph, recipe = loaded.graph, find_recipe(loaded)
    tunable = [value for value in graph.input if recipe and value.name in TUNABLE_INPUTS.values()]
    inputs = [each for each in required_inputs(graph) if each not in tunable] + tunable
    interface = opset_of(loaded), [*map(_signature, inputs)], [*map(_signature, graph.output)]
    report = partial(Inspection, *interface, oldest_onnxruntime(loaded), class_names(loaded))
    if recipe is not None:
        if expect is not None or labels is not None:
            raise OnnxpostError("this model is spliced already: use `verify --expect` or `eval`")
        _save(save_head, recipe.head, ["The head in the recipe of a model that onnxpost wrote."])
        own, added = recipe.head, added_operators(loaded)
        spliced = partial(report, recipe=recipe, operators=added, reads=recipe.outputs)
        return spliced(own.name, own.known_classes, fitted_head=own)
    restored = restore(loaded, outputs)
    prompts = len(class_names(loaded) if names is None else load_names(names))
    bare, wanted = with_prompts(restored.model, prompts or None), head_to_check(restored, head)
    evidence = gather_evidence(model, images, expect, labels)
    found = examine(bare, wanted, restored.outputs, evidence=evidence, complete=False).recognition
    whole = found.head.replace(defaults=found.head.defaults | found.preparation)
    _save(save_head, whole, _notes(found), found.plausible)
    photos = {} if save_head else {"images": images, "expect": expect, "labels": labels}
    sources = {"head": save_head or head, "outputs": outputs, "names": names, **photos}
    return report(
        found.head.name,
        found.head.known_classes,
        (*restored.notes, *found.reasons),
        None if found.question else attach_command(model, None, {}, **sources),
        found.question,
        confirmation=found.confirmation,
        fitted_head=None if found.question else found.head,
        reads=found.outputs,
    )


def _notes(found: Recognition) -> list[str]:
    """The comments at the top of a head file."""
    known = [f"{name}: {text}" for name, text in found.confirmation.fields() if name != "Doubts"]
    notes = [*found.reasons, *known, *(f"Doubt: {each}" for each in found.confirmation.doubts)]
    if not found.plausible:
        return [*notes, "This reading is probably wrong. Correct it, and remove each leading #."]
    return [*notes, "Check this reading: attach would not choose it."] if found.question else notes


def _save(path: PathLike | None, head: Head, notes: Sequence[str], active: bool = True) -> None:
    if path is None:
        return
    contents = head_file(head, notes, active).encode()
    # Head files are there to be edited, so another one may hold the user's own work.
    if Path(path).is_file() and Path(path).read_bytes() not in (contents, b""):
        fix = "remove it, or choose another name"
        raise OnnxpostError(f"{path} exists and would lose its contents: {fix}")
    with replacing(path) as stream:
        stream.write(contents)


def _signature(value: onnx.ValueInfoProto) -> str:
    """The outputs of a TensorRT plugin often have no declared type."""
    dtype = dtype_of(value) if value.type.tensor_type.elem_type else "?"
    return f"{value.name} {dtype} {shape_text(declared_shape(value))}"
