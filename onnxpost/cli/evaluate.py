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
    option_fields,
    split_list,
    with_options,
)
from onnxpost.cli.output import say, say_fields, say_json, say_table
from onnxpost.errors import OnnxpostError

if TYPE_CHECKING:
    from onnxpost.evaluation.metrics import Metrics


@with_options
def evaluate(
    model: Annotated[Path, typer.Argument(help="A spliced model, or a bare detector.")],
    images: ImagesFlag,
    labels: LabelsFlag,
    names: NamesFlag = None,
    skip_missing: SkipMissingFlag = False,
    keypoint_sigmas: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="For keypoints other than COCO's 17.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the detections as COCO JSON.")
    ] = None,
    plot: PlotFlag = None,
    head: HeadFlag = "auto",
    outputs: OutputsFlag = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure AP and AR on labelled images.

    A bare detector is measured at score 0.001, multi-label, with 100 detections, unless attach's
    options say otherwise.
    """
    try:
        sigmas = [float(each) for each in split_list(keypoint_sigmas) or ()] or None
    except ValueError:
        raise OnnxpostError("--keypoint-sigmas should be numbers, as 0.05,0.1") from None
    result = onnxpost.evaluate(
        model,
        images,
        labels,
        names=names,
        skip_missing=skip_missing,
        keypoint_sigmas=sigmas,
        save=save,
        plot=plot,
        progress=True,
        head=head,
        outputs=split_list(outputs),
        **options,
    )
    if as_json:
        say_json(result)
        return
    kinds = {"boxes": result, "masks": result.masks, "keypoints": result.keypoints}
    measured = {kind: metrics for kind, metrics in kinds.items() if metrics}
    for table in (_by_class(measured), _overall(measured)):
        say_table(table)
        say("")
    objects = sum(each.objects for each in result.classes)
    counts = f"{result.images} images, {objects} objects, {result.detections} detections"
    say_fields([("Data", counts), *option_fields(result.options), ("Note", result.notes)])
    say_fields([("Wrote", [path for path in (save, plot) if path])])


def _by_class(measured: dict[str, "Metrics"]) -> list[Sequence[object]]:
    others = {
        f"{kind} AP": {each.name: each.AP for each in metrics.classes}
        for kind, metrics in measured.items()
        if kind != "boxes"
    }
    rows: list[Sequence[object]] = [["class", "objects", "AP", "AP50", "AP75", "AR", *others]]
    for each in measured["boxes"].classes:
        more = [column.get(each.name) for column in others.values()]
        rows.append([each.name, each.objects, each.AP, each.AP50, each.AP75, each.AR, *more])
    return rows


def _overall(measured: dict[str, "Metrics"]) -> list[Sequence[object]]:
    rows: list[Sequence[object]] = [["", *measured]]
    for name in vars(measured["boxes"]):
        figures = [getattr(metrics, name, None) for metrics in measured.values()]
        if name.startswith(("AP", "AR")) and any(each is not None for each in figures):
            rows.append([name.replace("_", " "), *figures])
    return rows
