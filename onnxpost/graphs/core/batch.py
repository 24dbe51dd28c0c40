"""Running one image's graph for each image of a batch."""

from collections.abc import Callable

from onnxpost.graphs.core.builder import Graph
from onnxpost.graphs.core.value import Size, Value


def for_each_image(
    graph: Graph, batch: Size, compute: Callable[[Size], dict[str, Value]]
) -> dict[str, Value]:
    """Stack `compute(image)`, whose results have one shape for all images, along a first axis.

    `image` is the int 0 where the batch is one image, else an int64 scalar.
    """
    if isinstance(batch, int) and batch == 1:
        results = compute(0)
        with graph.scope("batch"):
            return {name: value[None] for name, value in results.items()}
    names: list[str] = []

    def trip(image: Value) -> list[Value]:
        results = compute(image.named("image"))
        names.extend(results)
        return list(results.values())

    stacks = graph.loop(trip, [], batch)
    for stack in stacks:  # afterwards, so that the nodes inside keep the names of their stages
        stack.edge.scope += "/batch"
    with graph.scope("batch"):
        return {name: _restated(stack, batch) for name, stack in zip(names, stacks, strict=True)}


def _restated(stack: Value, batch: Size) -> Value:
    """ONNX's reference evaluator joins the trips' results along their own first axis."""
    lengths = [length for length in stack.shape[1:] if length]
    if len(lengths) < stack.rank - 1:
        return stack
    return stack.graph.op("Reshape", stack, stack.graph.pack([batch, *lengths]), shape=stack.shape)
