from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxpost
from onnxpost.cli.describe import option_fields
from onnxpost.cli.flags import AsJson, HeadFlag, NamesFlag, OutputsFlag, split_list, with_options
from onnxpost.cli.output import say, say_fields, say_json, say_table
from onnxpost.cli.run import NetworkFlag, ProviderFlag
from onnxpost.errors import OnnxpostError

if TYPE_CHECKING:
    from onnxpost.check.evaluation.metrics import Metrics
    from onnxpost.workflows.evaluate import Evaluation

_RATES = ("precision", "recall", "F1")
ImagesFlag = Annotated[
    Path | None, typer.Option("--images", metavar="DIR", help="The images, unless data.yaml says.")
]
LabelsFlag = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="data.yaml, COCO JSON, or a folder of YOLO or VOC files."),
]
SplitFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help="The part of the data set to use. Default: val.")
]
SkipMissingFlag = Annotated[
    bool, typer.Option("--skip-missing", help="Leave out labels whose image is missing or damaged.")
]
PlotFlag = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a PNG, SVG or PDF plot.")]


@with_options
def evaluate(
    model: Annotated[Path, typer.Argument(help="A spliced model, or a bare detector.")],
    folder: ImagesFlag = None,
    labels: LabelsFlag = None,
    network: NetworkFlag = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="MODEL", help="Exit with 1 if AP is below this model's beyond noise."),
    ] = None,
    min_ap: Annotated[
        float | None, typer.Option(metavar="NUMBER", help="Exit with 1 if AP is below this.")
    ] = None,
    split: SplitFlag = None,
    names: NamesFlag = None,
    skip_missing: SkipMissingFlag = False,
    keypoint_sigmas: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="For keypoints other than COCO's 17.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the detections as COCO JSON.")
    ] = None,
    plot: PlotFlag = None,
    provider: ProviderFlag = None,
    head: HeadFlag = "auto",
    outputs: OutputsFlag = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure AP, AR, precision, recall and F1 on labelled images.

    A bare detector is measured at score 0.001, multi-label, with 100 detections, unless attach's
    options say otherwise.
    """
    try:
        sigmas = [float(each) for each in split_list(keypoint_sigmas) or ()] or None
    except ValueError:
        raise OnnxpostError("--keypoint-sigmas should be numbers, as 0.05,0.1") from None
    result = onnxpost.evaluate(
        model,
        folder,
        labels,
        network=network,
        baseline=baseline,
        min_ap=min_ap,
        split=split,
        names=names,
        skip_missing=skip_missing,
        keypoint_sigmas=sigmas,
        save=save,
        plot=plot,
        providers=provider,
        progress=True,
        head=head,
        outputs=split_list(outputs),
        **options,
    )
    if as_json:
        say_json(result)
    else:
        _report(result, [path for path in (save, plot) if path])
    raise typer.Exit(1 if result.failures else 0)


def _report(result: "Evaluation", wrote: list[Path]) -> None:
    kinds = {"boxes": result, "masks": result.masks, "keypoints": result.keypoints}
    measured = {kind: metrics for kind, metrics in kinds.items() if metrics}
    for table in (_by_class(measured), _overall(measured)):
        say_table(table)
        say("")
    objects = sum(each.objects for each in result.classes)
    counts = f"{result.images} images, {objects} objects, {result.detections} detections"
    rates = ", ".join(f"{name} {getattr(result, name):.3f}" for name in _RATES)
    threshold = (
        f"score {result.score:g}{' or the class-score' if result.options.class_score else ''}"
    )
    say_fields([("In an app", f"{rates} (above {threshold}, at IoU 0.5)"), ("Data", counts)])
    say_fields([*option_fields(result.options), ("Note", result.notes), ("Wrote", wrote)])
    if old := result.baseline:
        verdict = "within" if old.difference.low <= 0 <= old.difference.high else "more than"
        summary = f"AP {old.AP:.3f}; the difference is {old.difference:+}, {verdict} noise"
        say_fields([("Baseline", summary), ("Moved most", old.moved())])
    say_fields([("Failed", result.failures)])


def _by_class(measured: dict[str, "Metrics"]) -> list[Sequence[object]]:
    others = {
        f"{kind} AP": {each.name: each.AP for each in metrics.classes}
        for kind, metrics in measured.items()
        if kind != "boxes"
    }
    columns = ("objects", "AP", "AP50", "AP75", "AR", *_RATES)
    rows: list[Sequence[object]] = [["class", *columns, *others]]
    for each in measured["boxes"].classes:
        more = [column.get(each.name) for column in others.values()]
        rows.append([each.name, *(getattr(each, name) for name in columns), *more])
    return rows


def _overall(measured: dict[str, "Metrics"]) -> list[Sequence[object]]:
    rows: list[Sequence[object]] = [["", *measured]]
    for name in vars(measured["boxes"]):
        figures = [getattr(metrics, name, None) for metrics in measured.values()]
        if name.startswith(("AP", "AR")) and any(each is not None for each in figures):
            rows.append([name.replace("_", " "), *figures])
    return rows
