"""The canonical text of a model: equal for equal models, and little changed by a small change.

Tensors are not numbered, for then one new node would renumber all that follow. A tensor that only
the next line reads is `^`. Any other is named after its operator and the shape of the graph just
before it. People store this text, so any change to it needs a new FORMAT_VERSION, and the old
versions must stay available.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxpost.check.graphdiff.canonical import CanonicalModel
from onnxpost.check.graphdiff.literals import GRAPH, Literal, digest, quote
from onnxpost.check.graphdiff.nodes import FUNCTION, INPUT, OUTPUT, PARAMETER, RESULT, Node, Wire

FIRST_WORDS = "onnxpost graph, format"
_NAMING_DEPTH = 3
_NAME_DIGITS = 3
_INDENT = "  "


class Line(NamedTuple):
    text: str
    name: str = ""  # what the model calls this node

    def annotated(self) -> str:
        return f"{self.text}  # {quote(self.name)[1:-1]}" if self.name else self.text


def lines_of(model: CanonicalModel) -> list[Line]:
    writer = _Writer(model.nodes)
    top = [node for node in model.nodes if not node.owner]
    sections = [
        [Line(f"{FIRST_WORDS} {model.version}")],
        [Line(f"{key} = {text}") for key, text in model.fields.items()],
        writer.write([port for port in model.ports if port.role == INPUT]),
        writer.write([node for node in top if node.is_operator]),
        writer.write([port for port in model.ports if port.role == OUTPUT]),
        *(writer.write([node]) for node in top if node.role == FUNCTION),
        [Line(f"unused {literal.text}") for literal in model.unused],
    ]
    return [line for section in sections if section for line in (Line(""), *section)][1:]


class _Writer:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._piped: set[Node] = set()
        last: dict[tuple[Node | None, str], Node] = {}
        for node in (node for node in nodes if node.is_operator):
            before = last.get((node.owner, node.branch))
            readers = {reader for reader, _ in before.readers} if before else None
            if before and readers == {node} and not before.members and _single(before):
                self._piped.add(before)
            last[node.owner, node.branch] = node
        self._names = _names(nodes, self._piped)

    def write(self, nodes: Sequence[Node]) -> list[Line]:
        return [line for node in nodes for line in self._lines(node, "")]

    def _lines(self, node: Node, indent: str) -> Iterator[Line]:
        yield Line(indent + self._statement(node), node.name if node.is_operator else "")
        for branch in sorted({member.branch for member in node.members}):
            yield Line(f"{indent}{_INDENT}{branch}:")
            own = [member for member in node.members if member.branch == branch]
            for member in sorted(own, key=_rank_in_body):
                yield from self._lines(member, indent + 2 * _INDENT)

    def _statement(self, node: Node) -> str:
        operands = list(map(self._operand, node.operands))
        texts = {key: value.text for key, value in node.attributes.items() if value != GRAPH}
        if node.is_operator:
            call = f"{node.op}({', '.join(operands + _settings(texts))})"
            return f"{self._names[node]} = {call}" if node in self._names else call
        words = [node.role, texts.pop("key")]
        if node.role == PARAMETER:
            words.append(self._names[node])
        words += [texts.pop("type", ""), *_settings(texts), *(f"= {each}" for each in operands)]
        return " ".join(filter(None, words))

    def _operand(self, operand: Wire | Literal) -> str:
        if isinstance(operand, Literal):
            return operand.text
        source = operand.source
        if source.role == INPUT:
            return f"${source.attributes['key'].text}"
        name = "^" if source in self._piped else self._names[source]
        return name if _single(source) else f"{name}[{operand.slot}]"


def _single(node: Node) -> bool:
    return "(outputs)" not in node.attributes


def _settings(texts: dict[str, str]) -> list[str]:
    return [f"{key}={text}" for key, text in texts.items()]


def _rank_in_body(member: Node) -> tuple[int, int]:
    if member.is_operator:
        return 1, 0
    return 2 if member.role == RESULT else 0, int(member.attributes["key"].text)


def _names(nodes: Sequence[Node], piped: set[Node]) -> dict[Node, str]:
    """No value of a constant or an attribute goes into a name, so a new one changes one line."""
    shapes = {}
    for node in nodes:
        forms = [each.form if isinstance(each, Literal) else each.slot for each in node.operands]
        key = "" if node.is_operator else node.attributes["key"].text
        shapes[node] = f"{node.op} {node.branch} {key} {' '.join(map(str, forms))}"
    for _ in range(_NAMING_DEPTH - 1):
        shapes = {
            node: digest("|".join([own, *(shapes[w.source] for _, w in node.wires())]).encode())
            for node, own in shapes.items()
        }
    names, uses = {}, Counter[str]()
    for node in nodes:
        if node.role == PARAMETER or (node.is_operator and node.readers and node not in piped):
            kind = re.sub(r"[^a-z0-9]", "", node.op.rpartition("::")[2].lower())
            stem = f"%{kind}_{shapes[node][:_NAME_DIGITS]}"
            stem = stem if node.is_operator else f"%arg{node.attributes['key'].text}"
            uses[stem] += 1
            names[node] = stem if uses[stem] == 1 else f"{stem}_{uses[stem]}"
    return names
