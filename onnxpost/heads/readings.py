"""A reading: a head, the outputs that it reads, and how far it is from the known families."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from onnxpost.heads.facts import Facts, Output
from onnxpost.heads.families import RECOGNISABLE, USUAL_COUNTS
from onnxpost.spec.head import FACTORS, Head

_MOST_QUERIES = 1500
# How much it counts that a reading differs from a family in a part. Others count 1.
_DISTANCES = {
    "axes": 0.25,
    "levels": 0.25,
    "bins": 0.5,
    "number of rows": 2,
    "columns": 1.5,
    "box coding": 1.5,
}


@dataclass(frozen=True, eq=False)
class Reading:
    head: Head  # with nothing left to read from the model
    outputs: tuple[Output, ...]  # in the head's order
    facts: Facts
    family: Head | None = None  # that it was made from; None if it was put together from parts
    guessed_sizes: bool = False  # its priors' sizes only stand in for ones that are yet to be found
    fixed: bool = False  # the user has set its anchors and its keypoints' coding

    @property
    def is_blind(self) -> bool:
        """Whether some output only passes an input on or is all 0, so that values say nothing."""
        return any(output.mean is None for output in self.outputs)

    @property
    def is_transposed(self) -> bool:
        """Whether its one flat tensor has the columns where its family has the anchors."""
        axes = {each.tensors[0].axes for each in (self.head, self.nearest)}
        return len(self.head.tensors) == 1 and axes == {"BNC", "BCN"}

    @property
    def is_dense(self) -> bool:
        """Whether it has too many rows for queries, so that neighbours see the same object."""
        first = self.head.tensors[0]
        shape = self.outputs[0].shapes_seen[0]
        rows = math.prod(shape[1:] if "B" in first.axes else shape) // self.head.row_width(first)
        return self.head.priors is not None or rows > _MOST_QUERIES

    @property
    def has_anchors(self) -> bool:
        """Whether its priors have sizes in pixels that training may have changed."""
        priors = self.head.priors
        in_pixels = priors is not None and not (priors.relative or priors.offsets)
        return in_pixels and is_anchored(self.head)

    @cached_property
    def score_key(self) -> Hashable:
        """Equal for readings whose rows and scores are equal, however they decode boxes."""
        head = self.head
        widths = head.num_classes, head.bins, head.keypoints, head.shared_classes
        formula = head.name, head.activation, head.background, head.square_root, head.powers
        return self.outputs, tuple((t.axes, t.columns) for t in head.tensors), widths, formula

    def changed(self, **keys: Any) -> "Reading":
        return replace(self, head=self.head.model_copy(update=keys))

    @cached_property
    def nearest(self) -> Head:
        """The family that this reading differs least from."""
        if self.family:
            return self.family
        return min(RECOGNISABLE, key=lambda family: _distance(self._differences(family)))

    @cached_property
    def differences(self) -> list[str]:
        """The parts in which it is not like that family."""
        return self._differences(self.nearest)

    @property
    def is_trained_alike(self) -> bool:
        """Whether it is that family, at most at another size or cut elsewhere for the export."""
        return {*self.differences} <= {"axes", "levels", "bins", "scores"}

    @cached_property
    def unread(self) -> list[Output]:
        """The outputs that it leaves out, apart from RKNN's sums of the scores."""
        others = [output for output in self.facts.outputs if output not in self.outputs]
        return [output for output in others if "ReduceSum" not in output.last_operators]

    @property
    def may_miss_columns(self) -> bool:
        """Whether an unread output could belong to it. Feature maps add nothing to plain rows."""
        head = self.head
        if head.coded or head.priors is None or any(each.is_map for each in head.tensors):
            return bool(self.unread)
        rows = {
            output.shapes_seen[0][tensor.axes.index("N")]
            for level in head.by_level(self.outputs)
            for tensor, output in level
        }
        return any(rows & {*each.shapes_seen[0]} for each in self.unread)

    @cached_property
    def oddness(self) -> float:
        """How far it is from a family that explains all outputs."""
        return _distance(self.differences) + self.unread_cost

    @cached_property
    def unread_cost(self) -> int:
        """What the unread outputs add to the oddness. Auxiliary heads come last."""
        place = self.facts.outputs.index
        skips_one = any(place(a) < place(b) for a in self.unread for b in self.outputs)
        return min(len(self.unread), 3) + (1 if skips_one else 0)

    def _differences(self, family: Head) -> list[str]:
        own, usual = self._parts, _parts_of_family(family)
        found = [name for name, part in usual.items() if part not in (None, own[name])]
        counts = {
            "levels": self.head.priors and len(self.head.priors.levels),
            "bins": self.head.bins,
        }
        if family.defaults.get("nms") == "none" and self.is_dense:
            found.append("number of rows")
        counted = USUAL_COUNTS.get(family.name, {})
        return found + [name for name, count in counted.items() if counts[name] not in count]

    @cached_property
    def _parts(self) -> dict[str, Any]:
        return _parts_of(self.head)

    def finished(self) -> Head:
        """The head, validated, with the name and the conventions of the nearest family."""
        family, head = self.nearest, self.head
        if self.family is None:
            taken = ["defaults", "clip", "name"]
            if all(head.has(factor) == family.has(factor) for factor in FACTORS):
                taken += ["square_root", "powers"]
            head = head.model_copy(update={key: getattr(family, key) for key in taken})
            if self.is_dense and head.defaults.get("nms") == "none":
                head = head.model_copy(update={"defaults": head.defaults | {"nms": "hard"}})
        return Head.parse(head.model_dump())


def _distance(differences: Sequence[str]) -> float:
    return sum(_DISTANCES.get(name, 1) for name in differences)


def _parts_of(head: Head) -> dict[str, Any]:
    priors = head.priors
    return {
        "columns": (sorted(tensor.columns for tensor in head.tensors), head.shared_classes),
        "axes": {tensor.axes.lstrip("B") for tensor in head.tensors},
        "box coding": (head.box, head.coding, head.weights, head.bins == 1),
        "units": head.normalised,
        "order of x and y": head.y_first,
        "grid": priors and (head.coded or priors.in_first_cell),
        "priors": head.coded and priors and (priors.offset, priors.step, priors.in_first_cell),
        "anchors": priors.sizes or () if head.coded and priors else (),
        "scores": head.activation,
        "background": head.background,
    }


_FAMILY_PARTS = {id(head): _parts_of(head) for head in RECOGNISABLE}  # a Head has no hash


def _parts_of_family(family: Head) -> dict[str, Any]:
    """None for the parts that a family leaves open."""
    usual = _FAMILY_PARTS.get(id(family)) or _parts_of(family)
    return usual | {"anchors": None} if needs_sizes(family) else usual


def is_yolo_coding(head: Head) -> bool:
    """Whether a sigmoid keeps a box's centre near its cell."""
    return head.coded and head.box != "distances" and "sigmoid" in head.box_coding.centre


def is_anchored(head: Head) -> bool:
    return is_yolo_coding(head) or head.weights != (1, 1, 1, 1)


def needs_sizes(head: Head) -> bool:
    """Whether it has no sizes, or priors of one pixel that only say how many a cell has."""
    sizes = head.priors.sizes if head.priors else None
    return is_anchored(head) and (sizes is None or sizes[0][0] == (1, 1))
