"""The difference between two models in canonical form."""

from collections.abc import Iterator
from itertools import zip_longest

from onnxpost.check.graphdiff.align import Pairs, align
from onnxpost.check.graphdiff.canonical import CanonicalModel, collector_paused
from onnxpost.check.graphdiff.changes import Edits, node_changes
from onnxpost.check.graphdiff.literals import Literal, Tolerance
from onnxpost.check.graphdiff.nodes import INPUT, OUTPUT, Node, Wire
from onnxpost.check.graphdiff.report import Change, Difference, Kind
from onnxpost.check.graphdiff.weights import mark_weights

_RECIPE_IN_BRIEF = ("recipe.head.name", "recipe.options.nms")


@collector_paused()
def compare(old: CanonicalModel, new: CanonicalModel, tolerance: Tolerance) -> Difference:
    bare = new.spliced and not old.spliced
    # A splice replaces every output, even one whose name it takes.
    retired = dict.fromkeys(port for port in old.ports if bare and port.role == OUTPUT)
    for source in {wire.source for output in retired for _, wire in output.wires}:
        source.readers = [use for use in source.readers if use[0] not in retired]
    nodes = [node for node in old.nodes if node not in retired]
    pairs = align(nodes, new.nodes)
    edits = Edits(nodes, new.nodes, pairs, tolerance)
    if any(_tensors(edit.old) != _tensors(edit.new) for edit in edits.changed):
        for side in (old, new):  # which is slow, and only tells how to report another tensor
            mark_weights(side.nodes)
        edits = Edits(nodes, new.nodes, pairs, tolerance)
    edits.removed += retired
    # Whether the detector can be told from our nodes. If it was built with `onnxpost.graphs`, its
    # own nodes have names like ours.
    if bare:
        judged = _has(new, ours=False) or _has(old, ours=True)
    else:
        judged = all(m.spliced and _has(m, ours=True) and _has(m, ours=False) for m in (old, new))
    changes = [
        *_field_changes(old, new, judged),
        *node_changes(edits, _touched(edits, bare) if judged else set()),
        *_order_changes(old, new, pairs),
        *_unused_changes(old, new, tolerance),
    ]
    changes.sort(key=lambda change: not change.in_detector)
    before, after = (sum(node.is_operator for node in side.nodes) for side in (old, new))
    unchanged = not any(change.in_detector for change in changes)
    return Difference(changes, (before, after), unchanged if judged else None)


def _tensors(node: Node) -> list[Literal]:
    return [each for each in node.literals() if each.shape is not None]


def _has(model: CanonicalModel, ours: bool) -> bool:
    return any(node.is_operator and bool(node.stage) == ours for node in model.nodes)


def _touched(edits: Edits, bare: bool) -> set[Node]:
    """The detector's nodes that were removed, added or changed.

    If the old model is `bare`, all of it is the detector, whatever its nodes are called.
    """

    def of_detector(node: Node) -> bool:
        return node.role not in (INPUT, OUTPUT) and (bare or node.stage is None)

    def is_replaced(feed: Wire | Literal, by: Wire | Literal) -> bool:
        """Whether pre-processing came, went or changed, for all the detector's readers alike."""
        if not (isinstance(feed, Wire) and isinstance(by, Wire)):
            return False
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
    feeds = dict(sides for edit in changed for sides in edit.operands.values())
    replaced = {feed for feed, by in feeds.items() if is_replaced(feed, by)}
    touched = set(filter(of_detector, edits.removed))
    touched |= {n for n in edits.added if of_detector(n) and (not bare or n.owner in edits.pairs)}
    for old, new, attributes, operands, moved in changed:
        if attributes or moved or old.op != new.op or {a for a, _ in operands.values()} - replaced:
            touched.add(old)
    read = (node for node in retyped if any(of_detector(each) for each, _ in node.readers))
    return touched | {node for node in read if Wire(node, 0) not in replaced}


def _field_changes(old: CanonicalModel, new: CanonicalModel, judged: bool) -> Iterator[Change]:
    sides = [old.fields.copy(), new.fields.copy()]
    if old.spliced != new.spliced:  # a recipe that only one model has is one change
        fields = sides[0 if old.spliced else 1]
        if recipe := {key: fields.pop(key) for key in [*fields] if key.startswith("recipe.")}:
            brief = [recipe[key].strip('"') for key in _RECIPE_IN_BRIEF if key in recipe]
            fields["recipe"] = ", ".join(brief) or "stored"
    for key in sides[0] | sides[1]:
        before, after = (fields.get(key, "") for fields in sides)
        if before != after:
            in_detector = judged and bool(before) and key.startswith("opset")
            yield Change(_kind(before, after), key, before, after, in_detector=in_detector)


def _order_changes(old: CanonicalModel, new: CanonicalModel, pairs: Pairs) -> Iterator[Change]:
    """Apps often take outputs by position."""
    for role in (INPUT, OUTPUT):
        before, after = ([p for p in s.ports if p.role == role and p in pairs] for s in (old, new))
        if [pairs[port] for port in before] != after:
            was, now = (", ".join(port.name for port in ports) for ports in (before, after))
            yield Change("changed", f"order of {role}s", was, now)


def _unused_changes(
    old: CanonicalModel, new: CanonicalModel, tolerance: Tolerance
) -> Iterator[Change]:
    """Constants that nothing reads. One that only lost or gained its reader is reported there."""
    removed = [each for each in old.unused if each not in new.constants]
    added = [each for each in new.unused if each not in old.constants]
    for before in removed.copy() if tolerance != Tolerance() else ():
        if close := next((after for after in added if tolerance.accepts(before, after)), None):
            removed.remove(before)
            added.remove(close)
    for before, after in zip_longest(removed, added):
        was, now = (each.text if each else "" for each in (before, after))
        place = new.constants[after] if after else old.constants[before]
        yield Change(_kind(was, now), "unused constant", was, now, places=[place])


def _kind(before: str, after: str) -> Kind:
    return "added" if not before else "changed" if after else "removed"
