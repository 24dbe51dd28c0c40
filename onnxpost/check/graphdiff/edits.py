"""What separates paired nodes, one node at a time, and which of that touches the detector."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from onnxpost.check.graphdiff.align import Pairs, alignments
from onnxpost.check.graphdiff.literals import Literal, Tolerance
from onnxpost.check.graphdiff.nodes import ABSENT, INPUT, OUTPUT, Node, Wire


class Operand(NamedTuple):
    port: int
    before: Wire | Literal
    after: Wire | Literal


class Edit(NamedTuple):
    """A pair that differs."""

    old: Node
    new: Node
    attributes: list[str]
    operands: list[Operand]
    moved: bool  # into another body


@dataclass(frozen=True)
class Edits:
    pairs: Pairs
    removed: list[Node]
    added: list[Node]
    changed: list[Edit]

    def unpaired_sources(self, operand: Operand) -> list[Node]:
        """The removed or added nodes that explain why a reader reads something else."""
        wires = (each for each in (operand.before, operand.after) if isinstance(each, Wire))
        return [wire.source for wire in wires if wire.source not in self.pairs]

    def cost(self) -> int:
        changed = sum(
            (edit.old.op != edit.new.op or bool(edit.attributes))
            + edit.moved
            + any(not self.unpaired_sources(operand) for operand in edit.operands)
            for edit in self.changed
        )
        return len(self.removed) + len(self.added) + changed


def fewest_edits(old: list[Node], new: list[Node], tolerance: Tolerance) -> Edits:
    tried = []
    for pairs in alignments(old, new):
        removed, added = ([node for node in side if node not in pairs] for side in (old, new))
        tried.append(Edits(pairs, removed, added, list(_changed(old, pairs, tolerance))))
        if tried[-1].cost() <= max(abs(len(old) - len(new)), 1):
            break
    return min(tried, key=Edits.cost)


def _changed(nodes: list[Node], pairs: Pairs, tolerance: Tolerance) -> Iterator[Edit]:
    def same(before: Wire | Literal | None, after: Wire | Literal | None) -> bool:
        if isinstance(before, Wire):
            return after == (pairs.get(before.source), before.slot)
        return bool(before and isinstance(after, Literal) and tolerance.accepts(before, after))

    for old in nodes:
        if (new := pairs.get(old)) is None:
            continue
        keys = old.attributes | new.attributes
        if old.defaults is not new.defaults:  # another opset may have another default
            keys |= {key: each for key, each in old.defaults.items() if key in new.defaults}
        attributes = [key for key in keys if not same(old.attribute(key), new.attribute(key))]
        both = enumerate(zip_longest(old.operands, new.operands, fillvalue=ABSENT))
        operands = [Operand(port, a, b) for port, (a, b) in both if not same(a, b)]
        moved = old.branch != new.branch or bool(old.owner and pairs.get(old.owner) != new.owner)
        if attributes or operands or moved or old.op != new.op:
            yield Edit(old, new, attributes, operands, moved)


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
