"""What separates paired nodes, one node at a time, and which of that touches the detector."""

from itertools import zip_longest
from typing import NamedTuple

from onnxpost.check.graphdiff.align import Pairs, alignments
from onnxpost.check.graphdiff.literals import Literal, Tolerance
from onnxpost.check.graphdiff.nodes import ABSENT, INPUT, OUTPUT, Node, Wire

Operands = dict[int, tuple[Wire | Literal, Wire | Literal]]  # before and after, by their number


class Edit(NamedTuple):
    """A pair that differs."""

    old: Node
    new: Node
    attributes: list[str]
    operands: Operands
    moved: bool  # into another body

    @property
    def is_altered(self) -> bool:
        return self.old.op != self.new.op or bool(self.attributes)


class Edits:
    def __init__(self, old: list[Node], new: list[Node], pairs: Pairs, within: Tolerance) -> None:
        def same(before: Wire | Literal | None, after: Wire | Literal | None) -> bool:
            if isinstance(before, Wire):
                return after == (pairs.get(before.source), before.slot)
            return bool(before and isinstance(after, Literal) and within.accepts(before, after))

        self.pairs, self.changed = pairs, list[Edit]()
        self.removed, self.added = ([n for n in side if n not in pairs] for side in (old, new))
        for a, b in ((node, pairs[node]) for node in old if node in pairs):
            keys = a.attributes | b.attributes
            if a.defaults is not b.defaults:  # another opset may have another default
                keys |= {key: each for key, each in a.defaults.items() if key in b.defaults}
            attributes = [key for key in keys if not same(a.attribute(key), b.attribute(key))]
            both = enumerate(zip_longest(a.operands, b.operands, fillvalue=ABSENT))
            operands: Operands = {port: sides for port, sides in both if not same(*sides)}
            moved = a.branch != b.branch or bool(a.owner and pairs.get(a.owner) != b.owner)
            if attributes or operands or moved or a.op != b.op:
                self.changed.append(Edit(a, b, attributes, operands, moved))

    def unpaired(self, operands: tuple[Wire | Literal, ...]) -> list[Node]:
        """The removed or added nodes that explain why a reader reads something else."""
        return [x.source for x in operands if isinstance(x, Wire) and x.source not in self.pairs]

    def cost(self) -> int:
        changed = sum(
            edit.is_altered + edit.moved + (not all(map(self.unpaired, edit.operands.values())))
            for edit in self.changed
        )
        return len(self.removed) + len(self.added) + changed


def fewest_edits(old: list[Node], new: list[Node], tolerance: Tolerance) -> Edits:
    tried = []
    for pairs in alignments(old, new):
        tried.append(Edits(old, new, pairs, tolerance))
        if tried[-1].cost() <= max(abs(len(old) - len(new)), 1):
            break
    return min(tried, key=Edits.cost)


def touched_nodes(edits: Edits, bare: bool) -> set[Node]:
    """The detector's nodes that were removed, added or changed.

    If the old model is `bare`, all of it is the detector, whatever its nodes are called.
    """

    def of_detector(node: Node) -> bool:
        return node.role not in (INPUT, OUTPUT) and (bare or node.stage is None)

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

    retyped = {e.old for e in edits.changed if e.old.role == INPUT and set(e.attributes) - {"key"}}
    changed = [edit for edit in edits.changed if of_detector(edit.old)]
    feeds = dict(sides for edit in changed for sides in edit.operands.values()).items()
    replaced = {
        a for a, b in feeds if isinstance(a, Wire) and isinstance(b, Wire) and is_replaced(a, b)
    }
    touched = set(filter(of_detector, edits.removed))
    touched |= {n for n in edits.added if of_detector(n) and (not bare or n.owner in edits.pairs)}
    for edit in changed:
        if edit.is_altered or edit.moved or {feed for feed, _ in edit.operands.values()} - replaced:
            touched.add(edit.old)
    read = (node for node in retyped if any(of_detector(each) for each, _ in node.readers))
    return touched | {node for node in read if Wire(node, 0) not in replaced}
