"""The commands that need labelled images: `eval` and `tune`."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxpost
from onnxpost.cli import flags
from onnxpost.cli.describe import option_fields
from onnxpost.cli.flags import AsJson, flag, output_flag, switch, with_flags
from onnxpost.cli.output import say, say_fields, say_json, say_table
from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import as_flags
from onnxpost.spec.schema import split_list

_RATES = ("precision", "recall", "F1")
_BEST_FEW = 5
_MEASURING = {
    "images": flag(Path, "DIR", "The images, unless data.yaml says."),
    "labels": flag(Path, "PATH", "data.yaml, COCO JSON, or a folder of YOLO or VOC files."),
    "split": flag(str, "NAME", "The part of the data set to use. Default: val."),
    "skip_missing": switch("--skip-missing", "Leave out labels whose image is missing or damaged."),
    "plot": flag(Path, "FILE", "Draw a PNG, SVG or PDF plot."),
    **flags.READING,
    **flags.OPTIONS,
}


@with_flags(
    network=flags.NETWORKS,
    baseline=flag(Path, "MODEL", "Exit with 1 if AP is below this model's beyond noise."),
    min_ap=flag(float, "NUMBER", "Exit with 1 if AP is below this."),
    keypoint_sigmas=flag(str, "A,B,...", "For keypoints other than COCO's 17."),
    save=Annotated[Path, output_flag("Write the detections as COCO JSON.", ("--save",))],
    **_MEASURING,
)
def evaluate(
    model: Annotated[Path, typer.Argument(help="A spliced model, or a bare detector.")],
    provider: Annotated[list[str] | None, flags.PROVIDER] = None,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Measure AP, AR, precision, recall and F1 on labelled images.

    A bare detector is measured at score 0.001, multi-label, with 100 detections, unless attach's
    options say otherwise.
    """
    try:
        if sigmas := keywords.get("keypoint_sigmas"):
            keywords["keypoint_sigmas"] = [float(each) for each in split_list(sigmas)]
    except ValueError:
        raise OnnxpostError("--keypoint-sigmas should be numbers, as 0.05,0.1") from None
    result = onnxpost.evaluate(model, providers=provider, progress=True, **keywords)
    if as_json:
        say_json(result)
    else:
        _report(result, [keywords[name] for name in ("save", "plot") if name in keywords])
    raise typer.Exit(1 if result.failures else 0)


def _report(result: "onnxpost.Evaluation", wrote: list[Path]) -> None:
    kinds = {kind: each for kind in ("masks", "keypoints") if (each := getattr(result, kind))}
    others = [{each.name: each.AP for each in metrics.classes} for metrics in kinds.values()]
    columns = ("name", "objects", "AP", "AP50", "AP75", "AR", *_RATES)
    by_class = [["class", *columns[1:], *(f"{kind} AP" for kind in kinds)]]
    for each in result.classes:
        by_class.append([getattr(each, c) for c in columns] + [ap.get(each.name) for ap in others])
    overall = [["", "boxes", *kinds]]
    for name in (name for name in vars(result) if name.startswith(("AP", "AR"))):
        figures = [getattr(metrics, name) for metrics in (result, *kinds.values())]
        if any(each is not None for each in figures):
            overall.append([name.replace("_", " "), *figures])
    for table in (by_class, overall):
        say_table(table)
        say("")
    objects = sum(each.objects for each in result.classes)
    counts = f"{result.images} images, {objects} objects, {result.detections} detections"
    rates = ", ".join(f"{name} {getattr(result, name):.3f}" for name in _RATES)
    threshold = f"score {result.score:g}" + " or the class-score" * bool(result.options.class_score)
    say_fields([("In an app", f"{rates} (above {threshold}, at IoU 0.5)"), ("Data", counts)])
    say_fields([*option_fields(result.options), ("Note", result.notes), ("Wrote", wrote)])
    if old := result.baseline:
        verdict = "within" if old.difference.low <= 0 <= old.difference.high else "more than"
        summary = f"AP {old.AP:.3f}; the difference is {old.difference:+}, {verdict} noise"
        say_fields([("Baseline", summary), ("Moved most", old.moved())])
    say_fields([("Failed", result.failures)])


@with_flags(
    output=Annotated[Path, output_flag("Write the chosen model.")],
    save_options=flag(Path, "FILE", "Write the choice for attach's --options."),
    goal=flag(str, "f1|ap", "What to make highest: f1 (default) for an app, ap for a benchmark."),
    precision=flag(float, "NUMBER", "The best recall at this precision."),
    recall=flag(float, "NUMBER", "The best precision at this recall."),
    seed=flag(int, "N", "Decides which images are held out. Default: 0."),
    **_MEASURING,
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
    fields = [
        ("Goal", f"{result.goal}; {len(result.trials)} settings tried; {parts}"),
        ("Held out", [f"{name} {each}" for name, each in result.held_out.items()]),
        ("Gain", [*_verdicts(result)]),
        ("All images", f"{result.goal.figure} {overall}, as eval measures it"),
        ("Attach", command),
        ("Note", result.notes),
        ("Wrote", [keywords[k] for k in ("output", "save_options", "plot") if k in keywords]),
    ]
    say_fields(fields)


def _rows(result: "onnxpost.Tuning", most: int) -> list[Sequence[object]]:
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


def _verdicts(result: "onnxpost.Tuning") -> Iterator[str]:
    if not result.gain:
        yield "the default cannot meet the goal" if result.best else "none: the default is best"
    for gain, source, doubt, otherwise in (
        (result.gain, "over the default", result.doubt, "the default"),
        (result.class_gain, "from class thresholds", result.class_doubt, "one threshold"),
    ):
        if gain:
            outcome = f"{doubt}, so {otherwise} is kept" if doubt else "more than noise"
            yield f"{result.goal.figure} {gain:+} {source}: {outcome}"
