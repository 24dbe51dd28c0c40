"""The example of `onnxpost.splice`, with its NumPy check and its snapshot."""

import numpy as np

import onnxpost
from examples.count_in_zone import count_in_zone, count_in_zone_with_numpy
from onnxpost.scenes import generate_scene
from tests.support.helpers import SHAPES, passthrough, session


def test_the_count_equals_numpys():
    run = session(onnxpost.splice(onnxpost.attach(SHAPES, preprocess=True), count_in_zone))
    frames = np.stack([generate_scene(seed).image for seed in range(8)])
    totals = []
    for zone in np.float32([[0, 0, 160, 160], [0, 0, 80, 120], [0, 0, 0, 0]]):
        found = run(image=frames, zone=zone)
        assert found["in_zone"].tolist() == count_in_zone_with_numpy(found, zone)
        totals.append(found["in_zone"].sum())
    assert totals[0] > totals[1] > totals[2] == 0


def test_the_graph(graph_snapshot):
    shapes, names = [[1, 5, 4], [1, 5]], ["boxes", "labels"]
    graph_snapshot(onnxpost.splice(passthrough(shapes, names=names), count_in_zone))
