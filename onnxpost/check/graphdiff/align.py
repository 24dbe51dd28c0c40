"""Pairing the nodes of two models, in time that grows with their size alone.

Pairing starts at the nodes that surely correspond, and grows to their neighbours. Each rule files
a node under a key. Two nodes that are alone under a key, one from each model, become a pair. Strong
rules go first. A poor pairing can lengthen the report, but cannot hide a change, because every pair
is compared afterwards.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from enum import IntEnum, auto

from onnxpost.check.graphdiff.nodes import OPERATOR, Node

Pairs = dict[Node, Node]  # both ways


class Rule(IntEnum):
    """Why two nodes correspond. "Equal" means in operator, attributes and constants."""

    KEY = 0  # the name of an input or an output, or the position in paired bodies
    POSITION = auto()  # all that they read is paired, and all downstream of them is equal
    LINEAGE = auto()  # equal, and so is all upstream, as far as the nearest weights
    READS = auto()  # equal, and all that they read is paired
    FEEDS = auto()  # equal, and read by a pair
    HOLDS = auto()  # they own a pair
    READS_ONE = auto()  # equal, and one thing that they read is paired
    OP_READS = auto()  # as READS and FEEDS, where only the operator is the same
    OP_FEEDS = auto()
    TWINS = auto()  # READS, with several to choose from
    BETWEEN = auto()  # other operators, but what they read and a reader are paired
    OP_TWINS = auto()
    ALONE = auto()  # equal, and like no other in their bodies or with such readers


# Where to start, before the other rules in their usual order: from the inputs, or from the outputs.
_STARTS = [
    [Rule.KEY, Rule.LINEAGE, Rule.READS, Rule.FEEDS, Rule.HOLDS],
    [Rule.KEY, Rule.FEEDS, Rule.HOLDS, Rule.POSITION, Rule.READS_ONE, Rule.OP_FEEDS],
]
_WHEN_SEVERAL = {Rule.READS: Rule.TWINS, Rule.OP_READS: Rule.OP_TWINS}

_Bucket = tuple[list[Node], list[Node]]


def alignments(old: Sequence[Node], new: Sequence[Node]) -> Iterator[Pairs]:
    """Some ways to pair nodes that are in canonical order, the cheapest to find first."""
    if len(old) == len(new):
        pairs = dict(zip(old, new, strict=True)) | dict(zip(new, old, strict=True))
        if all(a.role == b.role and _sources(a, pairs) == _sources(b) for a, b in pairs.items()):
            yield pairs
    for start in _STARTS:
        yield _Aligner(old, new).run(start + [rule for rule in Rule if rule not in start])


def _sources(node: Node, pairs: Pairs | None = None) -> list[Node]:
    return [pairs[wire.source] if pairs else wire.source for _, wire in node.wires]


class _Aligner:
    def __init__(self, old: Sequence[Node], new: Sequence[Node]) -> None:
        self.pairs: Pairs = {}
        self._new = set(new)
        self._labels = {node: hash(node.label()) for node in (*old, *new)}
        self._waiting = {node: len(node.wires) for node in self._labels}
        self._reads: dict[Node, int] = {}  # a hash of its sources, once they are all paired
        self._buckets: dict[Hashable, _Bucket] = {}
        self._queues: list[deque[_Bucket]] = [deque() for _ in Rule]
        self._downstream: dict[Node, int] = {}
        for node in reversed(self._labels):
            uses = ((self._labels[n], self._downstream[n], port) for n, port in node.readers)
            self._downstream[node] = hash(tuple(sorted(uses)))
        lineage: dict[Node, int] = {}
        for node, label in self._labels.items():
            has_weights = any(literal.hashed for literal in node.literals())
            upstream = [] if has_weights else [(lineage[w.source], w.slot) for _, w in node.wires]
            lineage[node] = hash((label, *upstream))
            if node.role == OPERATOR:
                self._file(node, Rule.LINEAGE, lineage[node])
                self._file(node, Rule.ALONE, label)
                self._file(node, Rule.ALONE, label, self._downstream[node])
                if not self._waiting[node]:
                    self._file_by_sources(node)
            elif not node.owner:
                self._file(node, Rule.KEY, node.role, node.key)

    def run(self, order: Sequence[Rule]) -> Pairs:
        queues = [(rule, self._queues[rule]) for rule in order]
        while True:
            for rule, queue in queues:
                if queue:
                    self._settle(rule, queue.popleft())
                    break
            else:
                return self.pairs

    def _file(self, node: Node, rule: Rule, *details: Hashable) -> None:
        key = rule, details
        if (bucket := self._buckets.get(key)) is None:
            bucket = self._buckets[key] = [], []
        bucket[node in self._new].append(node)
        if bucket[0] and bucket[1]:
            self._queues[rule].append(bucket)

    def _settle(self, rule: Rule, bucket: _Bucket) -> None:
        for side in bucket:  # only as far as tells none, one and several apart
            while side and side[-1] in self.pairs:
                side.pop()
            while len(side) > 1 and side[-2] in self.pairs:
                del side[-2]
        old, new = bucket
        if not (old and new):
            return
        if rule in _WHEN_SEVERAL.values():
            self._queues[rule].append(bucket)
        elif len(old) > 1 or len(new) > 1:
            if rule in _WHEN_SEVERAL:
                self._queues[_WHEN_SEVERAL[rule]].append(bucket)
            return
        reads = self._reads.get(old[-1])
        if rule != Rule.BETWEEN or (reads is not None and reads == self._reads.get(new[-1])):
            self._pair(old[-1], new[-1])

    def _pair(self, old: Node, new: Node) -> None:
        self.pairs[old], self.pairs[new] = new, old
        for node in (old, new):
            for port, (source, _) in node.wires:
                if source not in self.pairs:
                    self._file(source, Rule.FEEDS, old, port, self._labels[source])
                    self._file(source, Rule.OP_FEEDS, old, port, source.role, source.op)
                    if source.role == OPERATOR:
                        self._file(source, Rule.BETWEEN, old, port)
            for reader, port in node.readers:
                if reader not in self.pairs:
                    self._waiting[reader] -= 1
                    self._file(reader, Rule.READS_ONE, old, port, self._labels[reader])
                    if not self._waiting[reader]:
                        self._file_by_sources(reader)
            for member in node.members:
                if member.role != OPERATOR:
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
        if node.role == OPERATOR:
            self._file(node, Rule.POSITION, reads, self._downstream[node], node.branch)
