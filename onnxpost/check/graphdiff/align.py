"""Pairing the nodes of two models, in time that grows with their size alone.

Pairing starts at the nodes that surely correspond, and grows to their neighbours. Each rule files
a node under a key. Two nodes that are alone under a key, one from each model, become a pair. Strong
rules go first. A poor pairing can lengthen the report, but cannot hide a change, because every pair
is compared afterwards.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from enum import IntEnum, auto

from onnxpost.check.graphdiff.nodes import Node

Pairs = dict[Node, Node]  # both ways
_Bucket = tuple[list[Node], list[Node]]


class Rule(IntEnum):
    """Why two nodes correspond. "Equal" means in operator, attributes and constants."""

    KEY = 0  # the name of an input or an output, or the position in paired bodies
    POSITION = auto()  # all that they read is paired, and all downstream of them is equal
    LINEAGE = auto()  # equal, and so is all upstream, as far as the nearest weights
    FEEDS = auto()  # equal, and read by a pair
    HOLDS = auto()  # they own a pair
    READS = auto()  # equal, and all that they read is paired
    READS_ONE = auto()  # equal, and one thing that they read is paired
    OP_READS = auto()  # as READS and FEEDS, where only the operator is the same
    OP_FEEDS = auto()
    BETWEEN = auto()  # other operators, but what they read and a reader are paired
    TWINS = auto()  # READS, with several to choose from
    ALONE = auto()  # equal, and like no other in their bodies or with such readers


def align(old: Sequence[Node], new: Sequence[Node]) -> Pairs:
    """Nodes pair off in their canonical order, if no wire and at most one operator differs."""
    if len(old) == len(new) and sum(a.op != b.op for a, b in zip(old, new, strict=True)) <= 1:
        pairs = dict(zip([*old, *new], [*new, *old], strict=True))
        theirs = [(node.role, [wire.source for _, wire in node.wires]) for node in new]
        if theirs == [(node.role, [pairs[wire.source] for _, wire in node.wires]) for node in old]:
            return pairs
    return _Aligner(old, new).run()


class _Aligner:
    def __init__(self, old: Sequence[Node], new: Sequence[Node]) -> None:
        self.pairs, self._new = Pairs(), set(new)
        self._labels = {node: hash(node.label()) for node in (*old, *new)}
        self._waiting = {node: len(node.wires) for node in self._labels}
        self._reads: dict[Node, int] = {}  # a hash of its sources, once they are all paired
        self._buckets = defaultdict[Hashable, _Bucket](lambda: ([], []))
        self._queues = {rule: deque[_Bucket]() for rule in Rule}
        self._downstream, lineage = dict[Node, int](), dict[Node, int]()
        for node in reversed(self._labels):
            uses = ((self._labels[n], self._downstream[n], port) for n, port in node.readers)
            self._downstream[node] = hash(tuple(sorted(uses)))
        for node, label in self._labels.items():
            has_weights = any(literal.hashed for literal in node.literals())
            upstream = [] if has_weights else [(lineage[w.source], w.slot) for _, w in node.wires]
            lineage[node] = hash((label, *upstream))
            if node.is_operator:
                self._file(node, Rule.LINEAGE, lineage[node])
                self._file(node, Rule.ALONE, label)
                self._file(node, Rule.ALONE, label, self._downstream[node])
                if not node.wires:
                    self._file_by_sources(node)
            elif not node.owner:
                self._file(node, Rule.KEY, node.role, node.key)

    def run(self) -> Pairs:
        while (rule := next(filter(self._queues.get, self._queues), None)) is not None:
            old, new = bucket = self._queues[rule].popleft()
            for side in bucket:  # only as far as tells none, one and several apart
                while side and side[-1] in self.pairs:
                    side.pop()
                while len(side) > 1 and side[-2] in self.pairs:
                    del side[-2]
            if not (old and new):
                continue
            if rule in (Rule.READS, Rule.TWINS) and len(old) + len(new) > 2:
                self._queues[Rule.TWINS].append(bucket)
            alike = rule != Rule.BETWEEN or self._reads.get(old[-1], 0) == self._reads.get(new[-1])
            if rule == Rule.TWINS or (len(old) == len(new) == 1 and alike):
                self._pair(old[-1], new[-1])
        return self.pairs

    def _file(self, node: Node, rule: Rule, *details: Hashable) -> None:
        bucket = self._buckets[rule, details]
        bucket[node in self._new].append(node)
        if bucket[0] and bucket[1]:
            self._queues[rule].append(bucket)

    def _pair(self, old: Node, new: Node) -> None:
        self.pairs[old], self.pairs[new] = new, old
        for node in (old, new):
            for port, (source, _) in node.wires:
                if source not in self.pairs:
                    self._file(source, Rule.FEEDS, old, port, self._labels[source])
                    self._file(source, Rule.OP_FEEDS, old, port, source.role, source.op)
                    if source.is_operator:
                        self._file(source, Rule.BETWEEN, old, port)
            for reader, port in node.readers:
                if reader not in self.pairs:
                    self._waiting[reader] -= 1
                    self._file(reader, Rule.READS_ONE, old, port, self._labels[reader])
                    if not self._waiting[reader]:
                        self._file_by_sources(reader)
            for member in node.members:
                if not member.is_operator:
                    self._file(member, Rule.KEY, old, member.branch, member.role, member.key)
                elif member not in self.pairs:
                    self._file(member, Rule.ALONE, old, self._labels[member])
            if node.owner and node.owner not in self.pairs:
                self._file(node.owner, Rule.HOLDS, old, node.owner.op)

    def _file_by_sources(self, node: Node) -> None:
        is_new = node in self._new
        sources = [(self.pairs[w.source] if is_new else w.source, w.slot) for _, w in node.wires]
        reads = self._reads[node] = hash(tuple(sources))
        self._file(node, Rule.READS, reads, self._labels[node])
        self._file(node, Rule.OP_READS, reads, node.role, node.op, node.branch)
        if node.is_operator:
            self._file(node, Rule.POSITION, reads, self._downstream[node], node.branch)
