"""A reading: a head, the outputs that it reads, and how far it is from the known families."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

from onnxpost.heads.facts import Facts, Output
from onnxpost.heads.families import HEADS, RECOGNISABLE, Traits, traits_of
from onnxpost.heads.parts import Sizes
from onnxpost.heads.shapes import grids
from onnxpost.heads.tuning import MOST_QUERIES, SEVERE, SLIGHT
from onnxpost.spec.head import FACTORS, Head

# What it costs that a reading differs from a family in a part. Others cost 1.
_COSTS = dict.fromkeys(["axes", "levels", "bins", "layers"], SLIGHT) | {"anchors": 2 * SLIGHT}
_COSTS |= dict.fromkeys(["number of rows", "columns", "box coding"], SEVERE / 2)
# A detector that differs from a family only in these comes from the same makers' code.
_SAME_MAKERS = {"axes", "levels", "bins", "scores", "units", "anchors"}
# A reading with a doubt is not chosen without an experiment, but may be named.
DOUBT, FATAL = 1, math.inf
# Where the sizes of priors come from. Placeholders stand in for ones that are yet to be found.
_Origin = Literal["own", "stock", "placeholder", "fitted"]


class Objection(NamedTuple):
    text: str
    cost: float = SEVERE
    beside_boxes: bool = False  # it is about other columns, so that good boxes do not answer it


@dataclass(frozen=True, eq=False)
class Reading:
    head: Head  # with nothing left to read from the model
    outputs: tuple[Output, ...]  # in the head's order
    facts: Facts
    family: Head | None = None  # that it was made from; None if it was put together from parts
    sizes: _Origin = "own"
    named: bool = False  # by the user, or by post-processing that was removed
    fixed: bool = False  # and so are its anchors and its keypoints' coding
    objections: tuple[Objection, ...] = ()

    @property
    def is_blind(self) -> bool:
        """Whether some output only passes an input on or is all 0, so that values say nothing."""
        return not all(output.is_telling for output in self.outputs)

    @property
    def is_opposed(self) -> bool:
        """Whether there is more against it than a doubt."""
        return any(each.cost > DOUBT for each in self.objections)

    @property
    def is_stated(self) -> bool:
        """Whether the file settles it, with decoded boxes and the classes that it names."""
        return self.cost < 1 and self.has_named_classes and not self.head.coded

    @cached_property
    def rows(self) -> int:
        """Of one image, over all levels."""
        head, first = self.head, self.head.tensors[0]
        outputs = (level[0][1] for level in head.by_level(self.outputs))
        shapes = (output.shapes_seen[0]["B" in first.axes :] for output in outputs)
        return sum(map(math.prod, shapes)) // head.row_width(first)

    @property
    def is_dense(self) -> bool:
        """Whether it has too many rows for queries, so that neighbours see the same object."""
        return self.head.priors is not None or self.rows > MOST_QUERIES

    @property
    def has_open_sizes(self) -> bool:
        """Whether its priors have sizes in pixels that training may have changed."""
        priors = self.head.priors
        in_pixels = priors is not None and not (priors.relative or priors.offsets)
        return in_pixels and _is_anchored(self.head) and not self.fixed

    @cached_property
    def score_key(self) -> Hashable:
        """Equal for readings whose rows and scores are equal, however they decode boxes."""
        head = self.head
        widths = head.num_classes, head.bins, head.keypoints, head.shared_classes
        formula = head.activation, head.background, head.square_root, head.powers
        tensors = tuple((tensor.axes, tensor.columns) for tensor in head.tensors)
        return self.outputs, tensors, widths, formula, self.family and head.name

    def changed(self, **keys: Any) -> "Reading":
        return replace(self, head=self.head.model_copy(update=keys))

    def with_sizes(self, sizes: Sizes, origin: _Origin) -> "Reading":
        assert self.head.priors is not None
        priors = self.head.priors.model_copy(update={"sizes": tuple(map(tuple, sizes))})
        return replace(self.changed(priors=priors), sizes=origin)

    @cached_property
    def nearest(self) -> Head:
        """The family that this reading differs least from."""
        return self.family or self._nearest_built_in

    @cached_property
    def _nearest_built_in(self) -> Head:
        return min(RECOGNISABLE, key=lambda family: _cost(self._differences(family)))

    @property
    def traits(self) -> Traits:
        return traits_of(self.nearest)

    @cached_property
    def differences(self) -> list[str]:
        """The parts in which it is not like that family."""
        return self._differences(self.nearest)

    @cached_property
    def makers(self) -> Head | None:
        """The family whose conventions it follows, if one is really identified."""
        is_built_in = any(self.family is each for each in (*RECOGNISABLE, *HEADS.values()))
        family = self.nearest if is_built_in else self._nearest_built_in
        alike = (is_built_in and self.named) or {*self._differences(family)} <= _SAME_MAKERS
        marked = (each for each in RECOGNISABLE if self._has_marks_of(each))
        known = chain([family] * alike, [HEADS.get(self.head.extends or "")], marked)
        return next((each for each in known if each and not traits_of(each).takes_any_values), None)

    def _has_marks_of(self, family: Head) -> bool:
        marks = traits_of(family).marks
        if marks is None or not marks <= self.facts.marks or self.head.coded:
            return False
        found = grids(family.priors, self.facts)
        pyramids = (grid.levels for grid in found if grid.priors and len(grid.priors.levels) > 1)
        return self.rows in (sum(level.anchors[0] for level in levels) for levels in pyramids)

    @cached_property
    def unread(self) -> list[Output]:
        """The outputs that it leaves out, apart from RKNN's sums of the scores."""
        others = [output for output in self.facts.outputs if output not in self.outputs]
        return [output for output in others if "ReduceSum" not in output.last_operators]

    @cached_property
    def cost(self) -> float:
        """How unlikely it is before any experiment: how far from a family that explains all."""
        facts, place = self.facts, self.facts.outputs.index
        skips_one = any(place(a) < place(b) for a in self.unread for b in self.outputs)
        miscounts = bool(facts.named_classes) and not self.has_named_classes
        unexplained = min(len(self.unread), SEVERE) + skips_one  # auxiliary heads come last
        unsized = _COSTS["anchors"] * (self.sizes in ("placeholder", "fitted"))
        against = sum(each.cost for each in self.objections)
        return _cost(self.differences) + unexplained + miscounts + unsized + against

    @property
    def has_named_classes(self) -> bool:
        """Whether the metadata names as many classes as it has, with or without a background."""
        reported = self.head.foreground
        return self.facts.named_classes in (self.head.num_classes, reported.stop - reported.start)

    def _differences(self, family: Head) -> list[str]:
        own, traits = self._parts, traits_of(family)
        usual = _FAMILY_PARTS.get(id(family)) or _parts_of(family)
        levels = len(self.head.priors.levels) if self.head.priors else 0
        unusual = {
            "number of rows": family.defaults.get("nms") == "none" and self.is_dense,
            "levels": traits.levels and levels not in traits.levels,
            "bins": traits.bins and self.head.bins not in traits.bins,
            "layers": traits.lacks in self.facts.marks,
            "inputs": traits.reads_text != self.facts.reads_text,
        }
        found = [name for name, part in usual.items() if part not in (None, own[name])]
        return found + [name for name, differs in unusual.items() if differs]

    @cached_property
    def _parts(self) -> dict[str, Any]:
        return _parts_of(self.head)

    def like_its_nearest(self) -> "Reading":
        """Put together from parts, it takes the name and the conventions of the nearest family."""
        family, keys = self.nearest, ["name", "defaults", "clip"]
        if all(self.head.has(factor) == family.has(factor) for factor in FACTORS):
            keys += ["square_root", "powers"]
        taken = {key: getattr(family, key) for key in keys}
        if self.is_dense and family.defaults.get("nms") == "none":
            taken["defaults"] = family.defaults | {"nms": "hard"}
        return self.changed(**taken)


def _cost(differences: Sequence[str]) -> float:
    return sum(_COSTS.get(name, 1) for name in differences)


def _parts_of(head: Head) -> dict[str, Any]:
    """None for those that a family leaves open."""
    priors = head.priors
    sizes = (head.coded and priors and priors.sizes) or ()
    return {
        "columns": (sorted(t.columns for t in head.tensors), head.shared_classes, head.query_masks),
        "axes": {tensor.axes.lstrip("B") for tensor in head.tensors},
        "box coding": (head.box, head.coding, head.weights, head.bins == 1),
        "units": head.normalised,
        "order of x and y": head.y_first,
        "grid": priors and (head.coded or priors.in_first_cell),
        "priors": head.coded and priors and (priors.offset, priors.step, priors.in_first_cell),
        "anchors": None if needs_sizes(head) else sizes,
        "priors in a cell": [*map(len, sizes)] or None,
        "scores": head.activation,
        "background": head.background,
    }


def is_yolo_coding(head: Head) -> bool:
    """Whether a sigmoid keeps a box's centre near its cell."""
    return head.box.startswith("yolo") or bool(head.coding and "sigmoid" in head.coding.centre)


def _is_anchored(head: Head) -> bool:
    return is_yolo_coding(head) or head.weights != (1, 1, 1, 1)


def needs_sizes(head: Head) -> bool:
    return _is_anchored(head) and not (head.priors and head.priors.sizes)


_FAMILY_PARTS = {id(head): _parts_of(head) for head in RECOGNISABLE}  # a Head has no hash
