import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxpost
from onnxpost.cli.evaluate import Images, Labels, NamesFlag, Plot, SkipMissing, say_table
from onnxpost.cli.flags import AsJson, HeadFlag, OutputsFlag, split_list, with_options
from onnxpost.cli.output import say_fields, say_json

if TYPE_CHECKING:
    from onnxpost.accuracy.search import Estimate
    from onnxpost.workflows.tune import Tuning

_OFF = {"multi_label": "--best-class", "agnostic": "--per-class"}


@with_options
def tune(
    model: Annotated[Path, typer.Argument(help="The bare detector.")],
    images: Images,
    labels: Labels,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Write the chosen model.")
    ] = None,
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
    skip_missing: SkipMissing = False,
    plot: Plot = None,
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
    command = shlex.join(words + _flags(reading | result.options))
    if as_json:
        say_json(result, command=command, output=output)
        return
    say_table(_rows(result))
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
    ranked = []
    for index, trial in enumerate(result.trials):
        options, merit = trial.options, trial.choosing[figure] if trial.choosing else None
        shown = {name: f"{value:g}" for name, value in options.thresholds.items()}
        marks = ["chosen"] * (index == result.chosen) + ["default"] * (index == 0)
        row = [
            *(options.nms, shown.get("iou"), shown.get("sigma")),
            "multi-label" if options.multi_label else "best-class",
            *(shown["score"] if trial.choosing else None, merit),
            *(trial.held_out[name] if trial.held_out else None for name in names),
            *(f"{trial.milliseconds:.2f}", ", ".join(marks)),
        ]
        ranked.append((1 if merit is None else -merit, index, row))
    header += [f"held-out {names[0]}", *names[1:], "ms", ""]
    return [header, *(row for *_, row in sorted(ranked))]


def _interval(estimate: "Estimate", sign: str = "") -> str:
    value, low, high = (f"{each:{sign}.3f}" for each in vars(estimate).values())
    return f"{value} (95% interval {low} to {high})"


def _verdict(result: "Tuning") -> str:
    if result.gain is None:
        return "the default cannot meet the goal" if result.chosen else "none: the default is best"
    gain = f"{result.goal.figure} {_interval(result.gain, '+')} over the default"
    if result.clear_gain:
        return f"{gain}: more than noise"
    return f"{gain}: {'keep the default' if result.gain.high < 0 else 'this may be noise'}"


def _flags(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            words += [flag] if value else [_OFF[name]] if name in _OFF else []
        elif value is not None:
            words += [flag, ",".join(value) if isinstance(value, list) else str(value)]
    return words
