"""python -m compatibility [--part] [--runtime NAME]... [WORD]: the table, or its rows with WORD.

Exits with 1 unless each runtime gets right the graphs that the manual promises for it.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from benchmarks.harness import print_table
from compatibility.cases import Case, build_cases
from compatibility.runtimes import GRAPHS, Runtime, installed
from compatibility.verdicts import BUILDS, RIGHT, Verdict, judge
from compatibility.worker import encode

# With --part, each row has only its first model, and emulators and converters get only these rows.
_PART = ("soft-gaussian NMS", "`--portable`, hard NMS", "`--portable`, soft-gaussian NMS")


def try_all(runtime: Runtime, cases: Sequence[Case], part: bool) -> dict[str, list[Verdict]]:
    """The verdicts on each row that the runtime is promised to get right."""
    cases = [case for case in cases if case.graph in runtime.graphs]
    if runtime.fails_on_frames:
        cases = [case for case in cases if not case.recipe.options.preprocess]
    if part and runtime.slow:
        cases = [case for case in cases if case.row in _PART]
    verdicts = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(index)) for index in range(len(cases))]
        for folder, case in zip(folders, cases, strict=True):
            folder.mkdir()
            (folder / "model.onnx").write_bytes(case.model.SerializeToString())
            task = {"outputs": list(case.expected[0]), "frames": list(map(encode, case.frames))}
            task["on_npu"] = case.on_npu
            (folder / "case.json").write_text(json.dumps(task))
        for case, answer in zip(cases, runtime.answers(folders), strict=True):
            verdicts[case.row].append(verdict := judge(case, answer, runtime.float16))
            if verdict.word not in (RIGHT, BUILDS):
                place = f"{runtime.name} {runtime.version}, {case.row}, {case.variant}"
                print(f"{place}: {verdict.word}: {verdict.detail}", file=sys.stderr, flush=True)
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--part", action="store_true")
    parser.add_argument("--runtime", action="append")
    asked = parser.parse_args()
    if not os.environ.get("ONNXPOST_RUNTIMES"):
        sys.exit("Run .ci/runtimes, or set ONNXPOST_RUNTIMES to a folder that it has filled.")
    runtimes = installed(Path(os.environ["ONNXPOST_RUNTIMES"]).absolute())
    runtimes = [each for each in runtimes if each.name in (asked.runtime or [each.name])]
    with ProcessPoolExecutor(os.cpu_count()) as builders:
        build = partial(build_cases, word=asked.word, most=1 if asked.part else None)
        cases = [*chain.from_iterable(builders.map(build, GRAPHS))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # The slowest runtimes come last in the table, and start first.
        tried = pool.map(lambda runtime: try_all(runtime, cases, asked.part), runtimes[::-1])
        columns = list(tried)[::-1]
    titles = [f"{each.name} {'.'.join(each.version.split('.')[:2])}" for each in runtimes]
    rows = dict.fromkeys(case.row for case in cases)
    print_table(
        ["Graph", *titles], ([row, *(_cell(each[row]) for each in columns)] for row in rows)
    )
    verdicts = [each.word for column in columns for row in column.values() for each in row]
    broken = sum(word not in (RIGHT, BUILDS) for word in verdicts)
    print(f"{len(verdicts)} trials of {len(cases)} models; {broken} broken promises.")
    sys.exit(1 if broken or not verdicts else 0)


def _cell(verdicts: Sequence[Verdict]) -> str:
    """A wrong result is worse than any refusal."""
    words = [verdict.word for verdict in verdicts]
    return max(words, key=lambda word: (word == "wrong", word not in (RIGHT, BUILDS)), default="")


if __name__ == "__main__":
    main()
