import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxpost
from onnxpost.cli.flags import (
    AsJson,
    HeadFlag,
    ImagesFlag,
    LabelsFlag,
    NamesFlag,
    OutputsFlag,
    PlotFlag,
    SkipMissingFlag,
    as_flags,
    output_flag,
    split_list,
    with_options,
)
from onnxpost.cli.output import say, say_fields, say_json, say_table

if TYPE_CHECKING:
    from onnxpost.evaluation.search import Estimate
    from onnxpost.workflows.tune import Tuning


@with_options
def tune(
    model: Annotated[Path, typer.Argument(help="The bare detector.")],
    images: ImagesFlag,
    labels: LabelsFlag,
    output: Annotated[Path | None, output_flag("Write the chosen model.")] = None,
    goal: Annotated[
        str | None, typer.Option(metavar="ap|f1", help="What to make highest. Default: ap.")
    ] = None,
    precision: Annotated[
        float | None, typer.Option(metavar="NUMBER", help="The best recall at this precision.")
    ] = None,
    recall: Annotated[
        float | None, typer.Option(metavar="NUMBER", help="The best precision at this recall.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides which images are held out.")] = 0,
    names: NamesFlag = None,
    skip_missing: SkipMissingFlag = False,
    plot: PlotFlag = None,
    head: HeadFlag = "auto",
    outputs: OutputsFlag = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Choose the suppression and its thresholds from labelled images.

    Half of the images choose, and the other half judge the choice. An option of attach that you
    give is not searched.
    """
    result = onnxpost.tune(
        model,
        images,
        labels,
        output,
        goal=goal,
        precision=precision,
        recall=recall,
        seed=seed,
        names=names,
        skip_missing=skip_missing,
        plot=plot,
        progress=True,
        head=head,
        outputs=split_list(outputs),
        **options,
    )
    reading = {"head": None if head == "auto" else head, "outputs": outputs}
    words = ["onnxpost", "attach", str(model), "-o", str(output or "detector.onnx")]
    command = shlex.join(words + as_flags(reading | result.options))
    if as_json:
        say_json(result, command=command, output=output)
        return
    say_table(_rows(result))
    say("")
    parts = f"{result.choosing_images} images choose and {result.held_out_images} are held out"
    say_fields(
        [
            ("Goal", f"{result.goal}; {parts}"),
            ("Held out", [f"{name} {_interval(each)}" for name, each in result.held_out.items()]),
            ("Gain", _verdict(result)),
            ("Attach", command),
            ("Note", result.notes),
            ("Wrote", [path for path in (output, plot) if path]),
        ]
    )


def _rows(result: "Tuning") -> list[Sequence[object]]:
    """Best first, by the images that choose."""
    figure, names = result.goal.figure, list(result.held_out)
    header = ["nms", "iou", "sigma", "classes", "score", f"choosing {figure}"]
    rows: list[Sequence[object]] = [[*header, f"held-out {names[0]}", *names[1:], "ms", ""]]
    for index, trial in sorted(enumerate(result.trials), key=lambda each: -each[1].merit(figure)):
        options = trial.options
        shown = {name: f"{value:g}" for name, value in options.thresholds.items()}
        row: list[object] = [options.nms, shown.get("iou"), shown.get("sigma")]
        row.append("multi-label" if options.multi_label else "best-class")
        if trial.choosing and trial.held_out:
            row += [shown["score"], trial.choosing[figure], *map(trial.held_out.get, names)]
        else:
            row += [None] * (2 + len(names))
        marks = [mark for mark, at in (("chosen", result.chosen), ("default", 0)) if at == index]
        rows.append([*row, f"{trial.milliseconds:.2f}", ", ".join(marks)])
    return rows


def _interval(estimate: "Estimate", sign: str = "") -> str:
    low, high = f"{estimate.low:{sign}.3f}", f"{estimate.high:{sign}.3f}"
    return f"{estimate.value:{sign}.3f} (95% interval {low} to {high})"


def _verdict(result: "Tuning") -> str:
    if result.gain is None:
        return "the default cannot meet the goal" if result.chosen else "none: the default is best"
    gain = f"{result.goal.figure} {_interval(result.gain, '+')} over the default"
    if result.clear_gain:
        return f"{gain}: more than noise"
    return f"{gain}: {'keep the default' if result.gain.high < 0 else 'this may be noise'}"
