"""python -m compatibility [WORD]: the table, or its rows that contain WORD.

Exits with 1 unless every graph is right on every runtime. OpenCV need run only the static ones.
"""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from benchmarks.harness import print_table
from compatibility.cases import Case, build_cases
from compatibility.runtimes import Runtime, installed
from compatibility.verdicts import RIGHT, Verdict, judge
from compatibility.worker import encode


def try_all(runtime: Runtime, cases: Sequence[Case]) -> list[Verdict]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(index)) for index in range(len(cases))]
        for folder, case in zip(folders, cases, strict=True):
            folder.mkdir()
            (folder / "model.onnx").write_bytes(case.model.SerializeToString())
            task = {"outputs": list(case.expected[0]), "frames": list(map(encode, case.frames))}
            (folder / "case.json").write_text(json.dumps(task))
        return list(map(judge, cases, runtime.answers(folders)))


def main(word: str = "") -> None:
    if not os.environ.get("ONNXPOST_RUNTIMES"):
        sys.exit("Run .ci/runtimes, or set ONNXPOST_RUNTIMES to a folder that it has filled.")
    runtimes = installed(Path(os.environ["ONNXPOST_RUNTIMES"]).absolute())
    with ProcessPoolExecutor(2) as builders:
        cases = [*chain.from_iterable(builders.map(build_cases, (False, True), (word, word)))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # The slowest runtimes come last in the table, and start first.
        columns = list(pool.map(lambda runtime: try_all(runtime, cases), runtimes[::-1]))[::-1]
    titles = [f"{each.name} {'.'.join(each.version.split('.')[:2])}" for each in runtimes]
    rows: dict[str, list[str]] = {case.row: [RIGHT] * len(runtimes) for case in cases}
    broken = 0
    for index, (runtime, verdicts) in enumerate(zip(runtimes, columns, strict=True)):
        for case, verdict in zip(cases, verdicts, strict=True):
            if verdict.word == RIGHT:
                continue
            if rows[case.row][index] != "wrong":  # which is worse than any refusal
                rows[case.row][index] = verdict.word
            promised = case.static or not runtime.needs_static
            broken += promised
            if promised:
                place = f"{titles[index]}, {case.row}, {case.variant}"
                print(f"{place}: {verdict.word}: {verdict.detail}", file=sys.stderr)
    print_table(["Graph", *titles], ([row, *cells] for row, cells in rows.items()))
    print(f"{len(cases)} models on {len(runtimes)} runtimes; {broken} broken promises.")
    sys.exit(1 if broken or not cases else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
