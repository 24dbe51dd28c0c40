"""Which edits touch the detector, as against what onnxpost puts before and after it."""

from onnxpost.check.graphdiff.edits import Edits, Operand
from onnxpost.check.graphdiff.nodes import INPUT, OUTPUT, Node, Wire


def touched_nodes(edits: Edits, bare: bool) -> set[Node]:
    """The detector's nodes that were removed, added or changed.

    If the old model is `bare`, all of it is the detector, whatever its nodes are called.
    """

    def of_detector(node: Node) -> bool:
        return node.role not in (INPUT, OUTPUT) and (bare or node.stage is None)

    retyped = {e.old for e in edits.changed if e.old.role == INPUT and set(e.attributes) - {"key"}}
    replaced: dict[Wire, bool] = {}

    def is_replaced(feed: Wire, by: Wire) -> bool:
        """Whether pre-processing came, went or changed, for all the detector's readers alike."""
        source = feed.source
        gone = source in retyped or source not in edits.pairs
        if of_detector(source) or not (gone or source.stage or by.source.stage):
            return False
        return all(
            reader in edits.pairs and edits.pairs[reader].operands[port : port + 1] == [by]
            for reader, port in source.readers
            if of_detector(reader) and reader.operands[port] == feed
        )

    def harmless(operand: Operand) -> bool:
        _, feed, by = operand
        if not (isinstance(feed, Wire) and isinstance(by, Wire)):
            return False
        if feed not in replaced:
            replaced[feed] = is_replaced(feed, by)
        return replaced[feed]

    touched = set(filter(of_detector, edits.removed))
    touched |= {n for n in edits.added if of_detector(n) and (not bare or n.owner in edits.pairs)}
    for old, new, attributes, operands, moved in edits.changed:
        if of_detector(old):
            rewired = not all(map(harmless, operands))
            if rewired or attributes or moved or old.op != new.op:
                touched.add(old)
    for node in retyped:
        if not replaced.get(Wire(node, 0)) and any(of_detector(each) for each, _ in node.readers):
            touched.add(node)
    return touched
