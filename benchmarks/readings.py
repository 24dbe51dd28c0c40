"""How many wrong heads and wrong image preparations are caught, for each detector of the zoo.

Every reading that fits a model's shapes is tried as if the user had written it into a head file,
and every usual preparation as if it had been given by flags. A reading is wrong if its best boxes
overlap those of the established one by less than 0.75 on average.
Arguments, if any, choose the models whose names contain them.
"""

import sys

import numpy as np
import onnx

from benchmarks.harness import print_table, zoo
from onnxpost.heads.enumeration import of_families, of_parts
from onnxpost.heads.experiment import MORE_PICTURES, Trial
from onnxpost.heads.facts import read_facts
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.finding import find_head
from onnxpost.heads.head_files import look_up
from onnxpost.heads.measurement import overlaps
from onnxpost.heads.named import beats
from onnxpost.heads.preparation_choice import choose_preparation
from onnxpost.heads.ranking import Tested
from onnxpost.heads.search import Search
from onnxpost.model.probe import Probe
from onnxpost.rewrite.restoring import restore

BEST = 50


def likeness(found, right):
    """The mean IoU of the best boxes with their nearest among the right ones."""
    table = overlaps(found.boxes[:BEST], right.boxes)
    table = table * (found.pictures[:BEST, None] == right.pictures)
    return np.nan_to_num(table).max(1).mean() if table.size else 0


def count(path):
    model = restore(onnx.load(path)).model
    probe = Probe(model, [value.name for value in model.graph.output])
    facts = read_facts(probe, ordered=False)
    search = Search(probe, facts, {}, ())
    right = find_head(search)
    if not right.best.measurement.confirmed:
        return [path.stem, *[None] * 5]
    experiment, preparation = search.experiment, right.choice.preparation
    trial = Trial(experiment, experiment.drawn(MORE_PICTURES), preparation)
    boxes, run = trial.detections(right.best.reading), trial.first_run
    readings = of_families(RECOGNISABLE, facts, any_axes=True)
    readings += of_parts(facts, lambda each: not run.against_scores(each))
    wrong = [each for each in readings if likeness(trial.detections(each), boxes) < 0.75]
    tested = [Tested(each, ()).measured(trial) for each in wrong]
    missed = [each for each in tested if not beats(right, each, look_up(each.reading.head))]

    others = search.candidates(right.best.reading).preparations
    others, confirmed = [each for each in others if each != preparation], 0
    for other in others:
        given = Search(probe, facts, other._asdict(), ())
        given.experiment = experiment
        confirmed += choose_preparation(given, right.best).confirmed
    passing = sum(each.measurement.confirmed for each in missed)
    return [path.stem, len(wrong), len(wrong) - len(missed), passing, len(others), confirmed]


if __name__ == "__main__":
    paths = sorted([*zoo().glob("models/*.onnx"), *zoo().glob("wild/*.onnx")])
    chosen = [p for p in paths if any(word in p.stem for word in sys.argv[1:] or [""])]
    header = ["Model", "Wrong heads", "Refused", "Confirmed", "Wrong preparations", "Confirmed"]
    print_table(header, [count(path) for path in chosen])
