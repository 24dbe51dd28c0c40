"""Seeded disguises and mutations, of random graphs and of a spliced detector."""

import difflib
import random
import sys

import pytest

import onnxpost
from onnxpost.model.structure import all_nodes
from tests.support.helpers import SHAPES
from tests.support.mutations import MUTATIONS, chain, disguised, fan, mutated, random_model


@pytest.fixture(scope="module")
def spliced():
    return onnxpost.attach(SHAPES, nms="soft-gaussian", verify=False)


def test_a_disguise_is_no_difference(spliced):
    for seed in range(100):
        rng = random.Random(seed)
        model = random_model(rng) if seed % 50 else spliced
        other = disguised(model, rng)
        assert other.SerializeToString() != model.SerializeToString()
        assert onnxpost.diff(model, other).equal, seed
        assert onnxpost.dump(model) == onnxpost.dump(other), seed


def assert_placed(model, mutant, changes):
    """One of a run of equal operators is as good as another: only names tell them apart."""
    if not any(mutant.place in change.places for change in changes):
        operators = {n.name: n.op_type for m in (model, mutant.model) for n in all_nodes(m)}
        named = {operators.get(place) for change in changes for place in change.places}
        assert operators[mutant.place] in named


@pytest.mark.parametrize("kind", MUTATIONS)
def test_a_mutation_of_a_splice_is_one_change_at_its_place(spliced, kind):
    inside_loops = 0
    for seed in range(8):
        rng = random.Random(seed)
        mutant = mutated(spliced, kind, rng)
        other = disguised(mutant.model, rng, keep_node_names=True)
        (change,) = onnxpost.diff(spliced, other).changes
        assert_placed(spliced, mutant, [change])
        inside_loops += "Loop" in change.inside
    assert inside_loops


@pytest.mark.parametrize("kind", MUTATIONS)
def test_a_mutation_among_twins_and_dead_nodes_is_found(kind):
    counts = []
    for seed in range(40):
        rng = random.Random(seed)
        model = random_model(rng)
        mutant = mutated(model, kind, rng)
        other = disguised(mutant.model, rng, keep_node_names=True)
        changes = onnxpost.diff(model, other).changes
        assert changes, seed
        assert onnxpost.dump(model) != onnxpost.dump(other), seed
        assert_placed(model, mutant, changes)
        counts.append(len(changes))
    # The fewest edits are hard to find in general: a deletion among twins may count as two.
    assert counts.count(1) >= (38 if kind == "delete" else 39)


def test_two_mutations_are_at_most_two_changes(spliced):
    for seed in range(12):
        rng = random.Random(seed)
        first = mutated(spliced, rng.choice(MUTATIONS), rng)
        second = mutated(first.model, rng.choice(MUTATIONS), rng)
        assert 1 <= len(onnxpost.diff(spliced, disguised(second.model, rng)).changes) <= 2, seed


@pytest.mark.parametrize(("kind", "most"), [("attribute", 1), ("operator", 12), ("insert", 16)])
def test_a_small_change_changes_few_lines(spliced, kind, most):
    before, sizes = onnxpost.dump(spliced).splitlines(), []
    for seed in range(11):
        after = onnxpost.dump(mutated(spliced, kind, random.Random(seed)).model).splitlines()
        sizes.append(sum(line[0] == "+" for line in difflib.unified_diff(before, after)) - 1)
    assert min(sizes) >= 1
    assert sorted(sizes)[-2] <= most


def test_a_chain_far_longer_than_pythons_stack():
    half = ["Relu"] * 2_500
    (change,) = onnxpost.diff(chain(half + half), chain([*half, "Neg", *half])).changes
    assert (change.kind, change.places) == ("added", ["t2500"])


@pytest.mark.parametrize("shape", [chain, fan, lambda operators: fan(operators, joined=False)])
def test_the_work_on_equal_nodes_grows_linearly(shape):
    def calls(size):
        old = shape(["Abs"] * size)
        new = shape(["Abs"] * (size // 3) + ["Neg"] + ["Abs"] * (size // 3) + ["Exp"])
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert onnxpost.diff(old, new)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(800) < 8.5 * calls(100)
