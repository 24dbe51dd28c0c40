import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxpost
from onnxpost.cli.describe import as_flags
from onnxpost.cli.evaluate import MEASURING
from onnxpost.cli.flags import AsJson, flag, output_flag, with_flags
from onnxpost.cli.output import say, say_fields, say_json, say_table

if TYPE_CHECKING:
    from onnxpost.workflows.tune import Tuning

_BEST_FEW = 5


@with_flags(
    output=Annotated[Path, output_flag("Write the chosen model.")],
    save_options=flag(Path, "FILE", "Write the choice for attach's --options."),
    goal=flag(str, "ap|f1", "What to make highest. Default: ap."),
    precision=flag(float, "NUMBER", "The best recall at this precision."),
    recall=flag(float, "NUMBER", "The best precision at this recall."),
    seed=flag(int, "N", "Decides which images are held out. Default: 0."),
    **MEASURING,
)
def tune(
    model: Annotated[Path, typer.Argument(help="The detector. NMS inside it is replaced.")],
    every: Annotated[bool, typer.Option("--all", help="List every setting tried.")] = False,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Choose the suppression and its thresholds from labelled images.

    Half of the images choose a setting, and it replaces the default only if the other half confirms
    its gain. Goals other than ap also choose the score threshold, for each class where that helps.
    An option of attach that you give is not searched.
    """
    result, output = onnxpost.tune(model, progress=True, **keywords), keywords.get("output")
    reading = {name: keywords.get(name) for name in ("head", "outputs")}
    words = ["onnxpost", "attach", str(model), "-o", str(output or "detector.onnx")]
    command = shlex.join(words + as_flags(reading | result.options))
    if as_json:
        say_json(result, command=command, output=output)
        return
    say_table(_rows(result, len(result.trials) if every else _BEST_FEW))
    say("")
    parts = f"{result.choosing_images} images choose and {result.held_out_images} are held out"
    overall = " and ".join(f"{each:.3f} {role}" for role, each in result.on_all_images.items())
    say_fields(
        [
            ("Goal", f"{result.goal}; {len(result.trials)} settings tried; {parts}"),
            ("Held out", [f"{name} {each}" for name, each in result.held_out.items()]),
            ("Gain", [*_verdicts(result)]),
            ("All images", f"{result.goal.figure} {overall}, as eval measures it"),
            ("Attach", command),
            ("Note", result.notes),
            ("Wrote", [keywords[k] for k in ("output", "save_options", "plot") if k in keywords]),
        ]
    )


def _rows(result: "Tuning", most: int) -> list[Sequence[object]]:
    """The best on the images that choose, with the default and the chosen setting."""
    figure, names = result.goal.figure, list(result.held_out)
    header = ["nms", "iou", "sigma", "classes", "score", f"choosing {figure}"]
    rows: list[Sequence[object]] = [[*header, f"held-out {names[0]}", *names[1:], "ms", ""]]
    ranked = sorted(enumerate(result.trials), key=lambda each: -each[1].merit(figure))
    for index, trial in ranked[:most] + [e for e in ranked[most:] if e[0] in (0, result.chosen)]:
        options = trial.options
        shown = {name: f"{value:g}" for name, value in options.thresholds.items()}
        row: list[object] = [options.nms, shown.get("iou"), shown.get("sigma")]
        row.append("multi-label" if options.multi_label else "best-class")
        if trial.choosing and trial.held_out:
            score = "by class" if options.class_score else shown["score"]
            row += [score, trial.choosing[figure], *map(trial.held_out.get, names)]
        else:
            row += [None] * (2 + len(names))
        roles = [role for role, at in (("chosen", result.chosen), ("default", 0)) if at == index]
        rows.append([*row, f"{trial.milliseconds:.2f}", ", ".join(roles)])
    return rows


def _verdicts(result: "Tuning") -> Iterator[str]:
    if not result.gain:
        yield "the default cannot meet the goal" if result.best else "none: the default is best"
    for gain, source, doubt, otherwise in (
        (result.gain, "over the default", result.doubt, "the default"),
        (result.class_gain, "from class thresholds", result.class_doubt, "one threshold"),
    ):
        if gain:
            outcome = f"{doubt}, so {otherwise} is kept" if doubt else "more than noise"
            yield f"{result.goal.figure} {gain:+} {source}: {outcome}"
