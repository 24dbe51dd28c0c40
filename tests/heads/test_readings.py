"""What a file states, and what follows from it for a single reading."""

from dataclasses import replace

from onnxpost.graphs import Graph, ops
from onnxpost.heads.enumeration import of_families, with_stock_sizes
from onnxpost.heads.facts import Facts
from onnxpost.model.probe import Probe
from tests.support.networks import fitted, form, network


def test_a_remainder_by_division_gives_the_number_of_classes():
    graph = Graph()
    boxes, table = graph.input("boxes", [1, 20, 4]), graph.input("table", [1, 140])
    scores, places = ops.top_k(table, 20)
    seven = places.like(7)
    labels = places - graph.op("Mul", graph.op("Div", places, seven), seven)
    for name, value in {"a": boxes * 2, "b": scores, "c": labels}.items():
        graph.output(name, value)
    assert Facts(Probe(graph.to_model(), ["a", "b", "c"]), False).modulus == 7


def reading_of(head, **arrangement):
    detector = network(head, shuffled=False, **arrangement)
    facts = Facts(Probe(detector, [each.name for each in detector.graph.output]), True)
    return next(of_families([head], facts, any_axes=False))


def test_an_export_without_its_softmax_still_takes_its_familys_pixels():
    reading = replace(reading_of(fitted("ultraface-raw", 2), joined=True), family=None)
    assert reading.changed(activation="softmax").makers.name == "ultraface-raw"
    assert reading.changed(y_first=True).makers is None


def test_stock_anchors_suit_a_coding_whether_or_not_the_scores_are_logits():
    stock = with_stock_sizes(reading_of(fitted(form("yolov5-raw", 2), 3, (16, 32))))
    assert {each.head.priors.sizes[0][0] for each in stock} >= {(10, 14), (23, 27), (12, 18)}
