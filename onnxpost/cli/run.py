import math
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxpost
from onnxpost.cli.flags import PROVIDER_OPTION, AsJson
from onnxpost.cli.output import complain, plain, say, say_json, say_table
from onnxpost.errors import INCOMPLETE, IncompleteWarning
from onnxpost.utils.text import counted

if TYPE_CHECKING:
    from onnxpost.workflows.run import ImageReport

Threshold = Annotated[str | None, typer.Option(metavar="NUMBER", help="For a --tunable model.")]
ProviderFlag = Annotated[list[str] | None, PROVIDER_OPTION]
NetworkFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The network, if the model is from split.")
]


def run(
    model: Annotated[Path, typer.Argument(help="A model that attach, chain or split wrote.")],
    images: Annotated[list[Path], typer.Argument(help="Photos, or folders of them.")],
    network: NetworkFlag = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save pictures of the detections here.")
    ] = None,
    score: Threshold = None,
    iou: Threshold = None,
    sigma: Threshold = None,
    provider: ProviderFlag = None,
    as_json: AsJson = False,
) -> None:
    """Detect objects in photos.

    A file that cannot be read is reported and the rest go on; the exit status is then 2.
    """
    thresholds: dict[str, Any] = {"score": score, "iou": iou, "sigma": sigma}  # Options parses them
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # about large photos and odd metadata
        warnings.filterwarnings("ignore", category=IncompleteWarning)  # each image says so below
        reports = onnxpost.run(
            model,
            images,
            network=network,
            draw=draw,
            progress=True,
            providers=provider,
            **thresholds,
        )
    if as_json:
        say_json({"images": reports})
    else:
        for report in reports:
            if report.error is None:
                _say_report(report)
    errors = [report.error for report in reports if report.error]
    for error in errors:
        complain(error)
    raise typer.Exit(2 if errors else 0)


def _say_report(report: "ImageReport") -> None:
    found = counted(len(report.detections), "detection") if report.detections else "no detections"
    drawn = f", drawn in {report.drawn}" if report.drawn else ""
    say(f"{report.image} ({report.width}x{report.height}): {found}{drawn}")
    if not report.complete:
        say(f"  Incomplete: {INCOMPLETE}")
    if rows := [_cells(detection) for detection in report.detections]:
        say_table([list(rows[0]), *(list(row.values()) for row in rows)], indent="  ")


def _cells(detection: dict[str, Any]) -> dict[str, str]:
    name = plain(" ".join(str(detection["name"] or detection["label"]).split()))
    cells = {"class": name, "score": f"{detection['score']:.3f}"}
    for corner, value in zip(("x1", "y1", "x2", "y2"), detection["box"], strict=True):
        cells[corner] = f"{value:.1f}"
    if "angle" in detection:
        cells["degrees"] = f"{math.degrees(detection['angle']):.1f}"
    if "mask" in detection:
        cells["mask pixels"] = str(sum(detection["mask"]["counts"][1::2]))
    return cells
