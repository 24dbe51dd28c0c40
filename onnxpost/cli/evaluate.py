from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxpost
from onnxpost.cli.describe import option_fields
from onnxpost.cli.diff import NETWORKS
from onnxpost.cli.flags import OPTIONS, READING, AsJson, flag, output_flag, switch, with_flags
from onnxpost.cli.output import say, say_fields, say_json, say_table
from onnxpost.cli.run import ProviderFlag
from onnxpost.errors import OnnxpostError
from onnxpost.spec.schema import split_list

if TYPE_CHECKING:
    from onnxpost.workflows.evaluate import Evaluation

_RATES = ("precision", "recall", "F1")
# The flags that `tune` has too.
MEASURING = {
    "images": flag(Path, "DIR", "The images, unless data.yaml says."),
    "labels": flag(Path, "PATH", "data.yaml, COCO JSON, or a folder of YOLO or VOC files."),
    "split": flag(str, "NAME", "The part of the data set to use. Default: val."),
    "skip_missing": switch("--skip-missing", "Leave out labels whose image is missing or damaged."),
    "plot": flag(Path, "FILE", "Draw a PNG, SVG or PDF plot."),
    **READING,
    **OPTIONS,
}


@with_flags(
    network=NETWORKS,
    baseline=flag(Path, "MODEL", "Exit with 1 if AP is below this model's beyond noise."),
    min_ap=flag(float, "NUMBER", "Exit with 1 if AP is below this."),
    keypoint_sigmas=flag(str, "A,B,...", "For keypoints other than COCO's 17."),
    save=Annotated[Path, output_flag("Write the detections as COCO JSON.", ("--save",))],
    **MEASURING,
)
def evaluate(
    model: Annotated[Path, typer.Argument(help="A spliced model, or a bare detector.")],
    provider: ProviderFlag = None,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Measure AP, AR, precision, recall and F1 on labelled images.

    A bare detector is measured at score 0.001, multi-label, with 100 detections, unless attach's
    options say otherwise.
    """
    try:
        if sigmas := keywords.get("keypoint_sigmas"):
            keywords["keypoint_sigmas"] = [float(each) for each in split_list(sigmas) or ()]
    except ValueError:
        raise OnnxpostError("--keypoint-sigmas should be numbers, as 0.05,0.1") from None
    result = onnxpost.evaluate(model, providers=provider, progress=True, **keywords)
    if as_json:
        say_json(result)
    else:
        _report(result, [keywords[name] for name in ("save", "plot") if name in keywords])
    raise typer.Exit(1 if result.failures else 0)


def _report(result: "Evaluation", wrote: list[Path]) -> None:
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
