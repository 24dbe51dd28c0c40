"""The difference between two models in canonical form."""

from collections.abc import Iterator
from dataclasses import replace

from onnxpost.check.graphdiff.align import Pairs
from onnxpost.check.graphdiff.canonical import CanonicalModel, collector_paused
from onnxpost.check.graphdiff.changes import node_changes
from onnxpost.check.graphdiff.edits import fewest_edits, touched_nodes
from onnxpost.check.graphdiff.literals import Literal, Tolerance
from onnxpost.check.graphdiff.nodes import INPUT, OUTPUT, Node
from onnxpost.check.graphdiff.report import Change, Difference, Kind

_RECIPE_IN_BRIEF = ("recipe.head.name", "recipe.options.nms")
_UNUSED = "unused constant"


@collector_paused()
def compare(old: CanonicalModel, new: CanonicalModel, tolerance: Tolerance) -> Difference:
    bare = new.spliced and not old.spliced
    # A splice replaces every output, even one whose name it takes.
    retired = [port for port in old.ports if bare and port.role == OUTPUT]
    edits = fewest_edits(_without(old.nodes, retired), new.nodes, tolerance)
    edits = replace(edits, removed=edits.removed + retired)
    # Whether the detector can be told from our nodes. If it was built with `onnxpost.graphs`, its
    # own nodes have names like ours.
    if bare:
        judged = _has_detector(new) or _has_ours(old)
    else:
        judged = all(m.spliced and _has_ours(m) and _has_detector(m) for m in (old, new))
    changes = [
        *_field_changes(old, new, judged),
        *node_changes(edits, touched_nodes(edits, bare) if judged else set()),
        *_order_changes(old, new, edits.pairs),
        *_unused_changes(old, new, tolerance),
    ]
    changes.sort(key=lambda change: not change.in_detector)
    before, after = (sum(node.is_operator for node in side.nodes) for side in (old, new))
    unchanged = not any(change.in_detector for change in changes)
    return Difference(changes, (before, after), unchanged if judged else None)


def _has_ours(model: CanonicalModel) -> bool:
    return any(node.stage for node in model.nodes)


def _has_detector(model: CanonicalModel) -> bool:
    return any(node.is_operator and not node.stage for node in model.nodes)


def _without(nodes: list[Node], outputs: list[Node]) -> list[Node]:
    gone = set(outputs)
    for source in {wire.source for output in outputs for _, wire in output.wires()}:
        source.readers = [use for use in source.readers if use[0] not in gone]
    return [node for node in nodes if node not in gone]


def _field_changes(old: CanonicalModel, new: CanonicalModel, judged: bool) -> Iterator[Change]:
    sides = [old.fields, new.fields]
    if old.spliced != new.spliced:
        sides = list(map(_with_brief_recipe, sides))
    for key in sides[0] | sides[1]:
        before, after = (fields.get(key, "") for fields in sides)
        if before != after:
            kind: Kind = "added" if not before else "changed" if after else "removed"
            in_detector = judged and kind != "added" and key.startswith("opset")
            yield Change(kind, key, before, after, in_detector=in_detector)


def _with_brief_recipe(fields: dict[str, str]) -> dict[str, str]:
    """A recipe that only one model has is one change."""
    others = {key: text for key, text in fields.items() if not key.startswith("recipe.")}
    if len(others) == len(fields):
        return fields
    brief = ", ".join(fields[key].strip('"') for key in _RECIPE_IN_BRIEF if key in fields)
    return others | {"recipe": brief or "stored"}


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
    added: dict[str, list[Literal]] = {}
    for after in reversed(new.unused):
        if after not in old.constants:
            added.setdefault(after.form, []).append(after)
    for before in removed:
        if not (alike := added.get(before.form)):
            yield Change("removed", _UNUSED, before.text, places=[old.constants[before]])
            continue
        close = (i for i in reversed(range(len(alike))) if tolerance.accepts(before, alike[i]))
        index = next(close, None) if tolerance != Tolerance() else None
        after = alike.pop(-1 if index is None else index)
        if index is None:
            yield Change("changed", _UNUSED, before.text, after.text, places=[new.constants[after]])
    for after in (each for alike in added.values() for each in alike):
        yield Change("added", _UNUSED, after=after.text, places=[new.constants[after]])
