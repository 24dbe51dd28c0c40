"""What separates paired nodes, and the changes that this makes as a person counts them.

A node put between two others is one change, though its reader reads something else now. So is a
constant with five readers, and a whole stage that was added.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from onnxpost.check.graphdiff.align import Pairs
from onnxpost.check.graphdiff.literals import Literal, Tolerance
from onnxpost.check.graphdiff.nodes import ABSENT, FUNCTION, OPERATOR, OUTPUT, Node, Wire, spelled
from onnxpost.check.graphdiff.report import Change
from onnxpost.utils.text import counted, some

Operands = dict[int, tuple[Wire | Literal, Wire | Literal]]  # before and after, by their number
_FLOAT16 = Tolerance(atol=1e-7, rtol=1e-3)  # how nearly that type holds a value


class Edit(NamedTuple):
    """A pair that differs."""

    old: Node
    new: Node
    attributes: list[str]
    operands: Operands
    moved: bool  # into another body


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


def node_changes(edits: Edits, touched: set[Node]) -> list[Change]:
    """`touched` are the nodes whose changes are the detector's."""
    merged: dict[Hashable, tuple[Change, dict[Node, Node]]] = {}
    neighbours: dict[Node, list[Edit]] = {}  # of removed and added nodes
    for edit in edits.changed:
        for sides in edit.operands.values():
            for source in edits.unpaired(sides):
                neighbours.setdefault(source, []).append(edit)
        for key, change in _pair_changes(edit, edits):
            merged.setdefault(key or len(merged), (change, {}))[1][edit.new] = edit.old
    for change, pairs in merged.values():
        _locate(change, list(pairs))
        change.in_detector = not touched.isdisjoint(pairs.values())
        if len(pairs) > 1 and change.kind == "changed":
            change.subject = "constant"

    changes = [change for change, _ in merged.values()]
    for is_new, nodes in ((False, edits.removed), (True, edits.added)):
        for group in _groups(nodes):
            changes.append(change := _group_change(group, is_new))
            readers = [edit for node in group for edit in neighbours.get(node, ())]
            if names := dict.fromkeys(edit.new.name for edit in readers):
                change.note = f"{'' if is_new else 'was '}read by {some(names)}"
            change.in_detector = not touched.isdisjoint([*group, *(edit.old for edit in readers)])
    return changes


def _locate(change: Change, nodes: Sequence[Node]) -> None:
    """A body and a stage are named only if all the nodes share them."""
    bodies, stages = set(map(_inside, nodes)), {node.stage for node in nodes}
    change.places = [node.name for node in nodes]
    change.inside = bodies.pop() if len(bodies) == 1 else ""
    change.stage = stages.pop() if len(stages) == 1 else None


def _pair_changes(edit: Edit, edits: Edits) -> Iterator[tuple[Hashable, Change]]:
    """Changes with equal keys are one change."""
    old, new = edit.old, edit.new
    if edit.moved:
        was, now = (_inside(node) or "the main graph" for node in (old, new))
        yield (old.owner, old.branch, new.owner, new.branch), Change("moved", "moved", was, now)
    if old.op != new.op:
        yield None, Change("changed", "operator", _call(old), _call(new))
    for attribute in edit.attributes if old.op == new.op else ():
        renamed = attribute == "key" and not old.is_operator
        aspect = ("position" if old.owner else "name") if renamed else attribute.strip("()")
        values = old.attribute(attribute), new.attribute(attribute)
        yield None, _value_change(f"{_title(new)} {aspect}", *values)
    operands = {port: sides for port, sides in edit.operands.items() if not edits.unpaired(sides)}
    rewired, swapped = {}, old.op == new.op and _are_swapped(operands, edits)
    for port, (before, after) in operands.items():
        if swapped or isinstance(before, Wire) or isinstance(after, Wire):
            rewired[port] = before, after
        elif old.op == new.op:
            # Weights that were left out look alike, so each is a change of its own.
            key = None if before.trained and not before.values else (before, after)
            yield key, _value_change(f"{new.op} input {port}", before, after)
    if rewired:
        ports = f" {'inputs' if len(rewired) > 1 else 'input'} {some(rewired)}" * new.is_operator
        sides = zip(*rewired.values(), strict=True)
        was, now = (some(spelled(each, lambda node: node.name) for each in side) for side in sides)
        note = "swapped" if _are_swapped(rewired, edits) else ""
        yield None, Change("rewired", _title(new) + ports, was, now, note)


def _are_swapped(operands: Operands, edits: Edits) -> bool:
    before = (each for each, _ in operands.values())
    paired = (Wire(edits.pairs[x.source], x.slot) if isinstance(x, Wire) else x for x in before)
    return Counter(paired) == Counter(after for _, after in operands.values())


def _value_change(subject: str, before: Literal | None, after: Literal | None) -> Change:
    was, now = (each.text if each else "unset" for each in (before, after))
    change = Change("changed", subject, was, now)
    if not (before and after and before.shape == after.shape and before.form and after.form):
        return change
    trained = before.trained and after.trained
    fault = after.fault if after.fault != before.fault else ""
    change.note = fault if after.values else ""  # where they are left out, the text has it
    if before.form != after.form:
        is_cast = before.shape is not None and (trained or _FLOAT16.are_close(before, after))
        if is_cast and not fault:
            types = (each.form.partition("[")[0] for each in (before, after))
            change.summary = f"~ type of constants: {' → '.join(types)}"
        return change
    change.is_weight = trained and bool(after.values) and not fault
    if not before.hashed:
        change.before = change.before.removeprefix(f"{before.form} ")
    change.after = change.after.removeprefix(f"{after.form} ")
    if before.hashed and before.values and after.values and not fault:
        old, new = before.values(), after.values()
        with np.errstate(all="ignore"):
            differs = (old != new) & ((old == old) | (new == new))  # NaN equals NaN
            change.note = f"{np.count_nonzero(differs):,} of {old.size:,} values differ"
            if differs.any() and old.dtype.kind not in "Oc":
                gaps = abs(np.subtract(old, new, dtype=float))
                change.note += f", by up to {gaps.max(where=differs, initial=0):.3g}"
    return change


def _groups(nodes: Sequence[Node]) -> list[list[Node]]:
    """Our nodes by stage, and others by connected component. An input or output stands alone."""
    own, groups = set(nodes), dict[Hashable, list[Node]]()
    inner = (node for node in nodes if node.role in (OPERATOR, FUNCTION) or node.owner in own)
    joining, leaders = {node for node in inner if not node.stage}, dict[Node, Node]()
    for node in nodes:
        pending = [node]
        while pending:
            leaders.setdefault(each := pending.pop(), node)
            if each in joining:
                joining.remove(each)
                near = [w.source for _, w in each.wires] + [reader for reader, _ in each.readers]
                pending += joining.intersection([each.owner, *each.members, *near])
        groups.setdefault(node.stage or leaders[node], []).append(node)
    positions = {node: (node.role == OUTPUT, index) for index, node in enumerate(nodes)}
    return sorted(groups.values(), key=lambda group: positions[group[-1]])


def _group_change(group: list[Node], is_new: bool) -> Change:
    operators = [node for node in group if node.is_operator]
    shown = [node for node in group if node.role == FUNCTION] or operators or group
    first = shown[0]
    change, contents = Change("added" if is_new else "removed", _title(first)), ""
    _locate(change, shown)
    if not first.is_operator:
        contents = ", ".join(value.text for key, value in first.attributes.items() if key != "key")
    elif len(operators) == 1 and first.stage:
        change.subject, contents = first.stage, _call(first)
    elif len(operators) == 1:
        change.subject = _call(first)
    else:
        commonest = Counter(node.op for node in operators).most_common()
        size = counted(len(operators), "node")
        operator_counts = some([f"{op} ×{count}" if count > 1 else op for op, count in commonest])
        change.subject = first.stage or size
        contents = f"{size} of {operator_counts}" if first.stage else operator_counts
    change.before, change.after = ("", contents) if is_new else (contents, "")
    return change


def _title(node: Node) -> str:
    return node.op if node.is_operator else f"{node.op} {node.key}"


def _call(node: Node) -> str:
    constants = [x.text for x in node.operands if isinstance(x, Literal) and x != ABSENT]
    settings = constants + [f"{key}={value.text}" for key, value in node.attributes.items()]
    return f"{node.op}({some(settings)})" if settings else node.op


def _inside(node: Node) -> str:
    if node.owner is None:
        return ""
    if node.owner.role == FUNCTION:
        return f"the function {node.owner.name}"
    return f"the {node.branch} of {node.owner.op} {node.owner.name}"
