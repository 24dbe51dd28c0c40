"""One order for a model's nodes, whatever their names and their order in the file."""

from collections.abc import Iterable, Sequence

from onnxpost.check.graphdiff.literals import damaged, digest
from onnxpost.check.graphdiff.nodes import FUNCTION, INPUT, OPERATOR, OUTPUT, Node, Wire

_ROOTS = (INPUT, OUTPUT, FUNCTION)
_MOST_REFINEMENTS = 4


def arrange(nodes: Sequence[Node]) -> list[Node]:
    """The nodes, each after those that it reads, with `wires`, `readers` and `members`.

    Operands are ordered, so a walk back from the outputs meets what they need in one order only.
    """
    for node in nodes:
        node.wires = [(at, each) for at, each in enumerate(node.operands) if isinstance(each, Wire)]
    _link(nodes)
    roots = [node for node in nodes if node.role in _ROOTS]
    roots.sort(key=lambda node: (_ROOTS.index(node.role), node.key))
    live = _walk_back(roots, ())
    dead = _walk_back(_dead_ends(_walk_back(nodes, live), live), live)
    _link(live + dead)
    return live + dead


def _link(nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.readers, node.members = [], []
    for node in nodes:
        for port, wire in node.wires:
            wire.source.readers.append((node, port))
        if node.owner:
            node.owner.members.append(node)


def _needs(node: Node) -> list[Node]:
    """What a node reads, then the parameters and results of its bodies."""
    sources = [wire.source for _, wire in node.wires]
    if not node.members:
        return sources
    ports = [member for member in node.members if member.role != OPERATOR]
    return sources + sorted(ports, key=lambda p: (p.branch, p.role, int(p.key)))


def _walk_back(roots: Iterable[Node], known: Iterable[Node]) -> list[Node]:
    """Depth first, on a stack of our own: a chain can be longer than Python's."""
    finished, ordered = dict.fromkeys(known, True), []
    for root in roots:
        if root in finished:
            continue
        finished[root], stack = False, [(root, iter(_needs(root)))]
        while stack:
            node, pending = stack[-1]
            for needed in pending:
                if needed not in finished:
                    finished[needed] = False
                    stack.append((needed, iter(_needs(needed))))
                    break
                if not finished[needed]:
                    raise damaged(f"{needed.name!r} depends on its own output")
            else:
                finished[node] = True
                ordered.append(stack.pop()[0])
    return ordered


def _dead_ends(dead: list[Node], live: list[Node]) -> list[Node]:
    """The nodes that nothing needs, in an order that follows from the structure alone."""
    needed_by: dict[Node, list[tuple[Node, int]]] = {node: [] for node in dead}
    for node in dead:
        for port, needed in enumerate(_needs(node)):
            if needed in needed_by:
                needed_by[needed].append((node, port))
    colours = _colours(dead, live, needed_by)
    # Twins have one colour. Taking a connected part at a time keeps each with its own neighbours.
    stack, met = sorted(dead, key=colours.__getitem__), dict[Node, None]()
    while stack:
        if (node := stack.pop()) in needed_by and node not in met:
            met[node] = None
            later = sorted(needed_by[node], key=lambda use: (colours[use[0]], use[1]))
            stack += [*sorted(node.members, key=colours.__getitem__), *(each for each, _ in later)]
            stack += filter(None, [node.owner, *_needs(node)])
    return [node for node in met if not needed_by[node]]


def _colours(
    dead: list[Node], live: list[Node], needed_by: dict[Node, list[tuple[Node, int]]]
) -> dict[Node, str]:
    """Hashes that differ for dead nodes whose surroundings differ."""
    colours = {node: str(index) for index, node in enumerate(live)}
    for node in dead:
        colours[node] = f"{node.label()}{[wire.slot for _, wire in node.wires]}"
    distinct = 0
    for _ in range(_MOST_REFINEMENTS):
        last = colours.copy()
        for node in dead:
            around = [last[node], last[node.owner or node], *map(colours.get, _needs(node))]
            colours[node] = digest(repr(around).encode())
        for node in reversed(dead):
            uses = sorted((colours[each], port) for each, port in needed_by[node])
            members = sorted(last[member] for member in node.members)
            colours[node] = digest(repr([colours[node], uses, members]).encode())
        before, distinct = distinct, len({colours[node] for node in dead})
        if distinct in (before, len(dead)):
            break
    return colours
