"""The canonical text of a model: equal for equal models, and little changed by a small change.

Tensors are not numbered, for then one new node would renumber all that follow. A tensor that only
the next line reads is `^`. Any other is named after its operator and the shape of the graph just
before it. People store this text as snapshots, so any change to it needs a new FORMAT_VERSION, and
the old versions must stay available.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from os.path import commonprefix
from pathlib import Path

from onnxpost.check.graphdiff.canonical import FORMAT_VERSION, CanonicalModel
from onnxpost.check.graphdiff.literals import GRAPH, Literal, digest, quote
from onnxpost.check.graphdiff.nodes import FUNCTION, INPUT, OUTPUT, PARAMETER, RESULT, Node, spelled
from onnxpost.errors import OnnxpostError
from onnxpost.spec.schema import check_version
from onnxpost.utils.files import reading

_FIRST_WORDS = "onnxpost graph, format"
_NAMING_DEPTH = 3
_NAME_DIGITS = 3
_CONTEXT = 2  # lines around a change


def lines_of(model: CanonicalModel, annotated: bool = False) -> list[str]:
    """If `annotated`, each operator has a comment with what the model calls it."""
    names, top = _names(model.nodes), [node for node in model.nodes if not node.owner]

    def write(nodes: Iterable[Node], indent: str = "") -> Iterator[str]:
        for node in nodes:
            comment = f"  # {quote(node.name)[1:-1]}" if annotated and node.is_operator else ""
            yield indent + _statement(node, names) + comment
            for branch in sorted({member.branch for member in node.members}):
                yield f"{indent}  {branch}:"
                own = (member for member in node.members if member.branch == branch)
                yield from write(sorted(own, key=_rank_in_body), indent + "    ")

    sections = [
        [f"{key} = {text}" for key, text in model.fields.items()],
        [*write(port for port in model.ports if port.role == INPUT)],
        [*write(node for node in top if node.is_operator)],
        [*write(port for port in model.ports if port.role == OUTPUT)],
        *([*write([node])] for node in top if node.role == FUNCTION),
        [f"unused {literal.text}" for literal in model.unused],
    ]
    body = (line for section in sections if section for line in ("", *section))
    return [f"{_FIRST_WORDS} {model.version}", *body]


def _statement(node: Node, names: dict[Node, str]) -> str:
    operands = [spelled(each, names.__getitem__) for each in node.operands]
    texts = {key: value.text for key, value in node.attributes.items() if value != GRAPH}
    if node.is_operator:
        call = f"{node.op}({', '.join(operands + [f'{k}={text}' for k, text in texts.items()])})"
        return call if names.get(node, "^") == "^" else f"{names[node]} = {call}"
    words = [node.role, texts.pop("key"), names[node] if node.role == PARAMETER else ""]
    words += [texts.pop("type", ""), *(f"{key}={text}" for key, text in texts.items())]
    return " ".join(filter(None, words + [f"= {each}" for each in operands]))


def _rank_in_body(member: Node) -> tuple[int, int]:
    return (1, 0) if member.is_operator else (2 if member.role == RESULT else 0, int(member.key))


def _names(nodes: Sequence[Node]) -> dict[Node, str]:
    """No value of a constant or an attribute goes into a name, so a new one changes one line."""
    names, shapes = {node: f"${node.key}" for node in nodes if node.role == INPUT}, {}
    last: dict[tuple[Node | None, str], Node] = {}  # the operator before, in each body
    for node in nodes:
        forms = [each.form if isinstance(each, Literal) else each.slot for each in node.operands]
        key = "" if node.is_operator else node.key
        shapes[node] = f"{node.op} {node.branch} {key} {' '.join(map(str, forms))}"
        if node.is_operator:
            before, last[node.owner, node.branch] = last.get((node.owner, node.branch)), node
            is_plain = before and not before.members and "(outputs)" not in before.attributes
            if before and is_plain and {reader for reader, _ in before.readers} == {node}:
                names[before] = "^"
    for _ in range(_NAMING_DEPTH - 1):
        shapes = {
            node: digest("|".join([own, *(shapes[w.source] for _, w in node.wires)]).encode())
            for node, own in shapes.items()
        }
    uses = Counter[str]()
    for node in nodes:
        if node.role == PARAMETER or (node.is_operator and node.readers and node not in names):
            kind = re.sub(r"[^a-z0-9]", "", node.op.rpartition("::")[2].lower())
            stem = f"%{kind}_{shapes[node][:_NAME_DIGITS]}"
            stem = stem if node.is_operator else f"%arg{node.key}"
            uses[stem] += 1
            names[node] = stem if uses[stem] == 1 else f"{stem}_{uses[stem]}"
    return names


def read_snapshot(path: Path) -> tuple[list[str], int]:
    """Its lines, however git or an editor ends them, and its format. A missing file has none."""
    with reading(path):
        if not path.exists():
            return [], FORMAT_VERSION
        text = path.read_text("utf-8-sig", errors="replace")
    lines = [line.rstrip() for line in text.strip().split("\n")]
    if not (first := re.fullmatch(rf"{_FIRST_WORDS} (\d{{1,9}})", lines[0])):
        raise OnnxpostError(
            f'{path} does not begin with "{_FIRST_WORDS}", so it is no snapshot, or not UTF-8. '
            "Remove it, or choose another name"
        )
    check_version(int(first[1]), FORMAT_VERSION, path)
    return lines, int(first[1])


def line_changes(stored: list[str], model: CanonicalModel) -> Iterator[str]:
    """A unified diff, in which each new line also says what the model calls its node."""
    lines = lines_of(model)
    # difflib is slow and inexact among many equal lines, so spare it what both begin and end with.
    first = max(len(commonprefix([stored, lines])) - _CONTEXT, 0)  # noqa: RUF071
    last = max(len(commonprefix([stored[first:][::-1], lines[first:][::-1]])) - _CONTEXT, 0)  # noqa: RUF071
    old, new, annotated = (x[first : len(x) - last] for x in (stored, lines, lines_of(model, True)))
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        yield f"@@ line {first + group[0][1] + 1}"
        for tag, start, stop, new_start, new_stop in group:
            yield from (f"{' ' if tag == 'equal' else '-'} {line}" for line in old[start:stop])
            yield from (f"+ {line}" for line in annotated[new_start:new_stop] if tag != "equal")
