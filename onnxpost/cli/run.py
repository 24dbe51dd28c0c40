"""The commands that run a model: `run`, `verify` and `demo`."""

import math
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxpost
from onnxpost.cli.flags import EVIDENCE, PROVIDER, AsJson, flag, output_flag, with_flags
from onnxpost.cli.output import complain, say, say_json, say_table
from onnxpost.errors import INCOMPLETE, IncompleteWarning
from onnxpost.utils.text import counted


@with_flags(
    network=flag(Path, "FILE", "The network, if the model is from split."),
    draw=flag(Path, "DIR", "Save pictures of the detections here."),
    **dict.fromkeys(["score", "iou", "sigma"], flag(str, "NUMBER", "For a --tunable model.")),
)
def run(
    model: Annotated[Path, typer.Argument(help="A model that attach, chain or split wrote.")],
    images: Annotated[list[Path], typer.Argument(help="Photos, or folders of them.")],
    provider: Annotated[list[str] | None, PROVIDER] = None,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Detect objects in photos.

    A file that cannot be read is reported and the rest go on; the exit status is then 2.
    """
    with warnings.catch_warnings(action="ignore", category=IncompleteWarning):  # reports say so
        reports = onnxpost.run(model, images, progress=True, providers=provider, **keywords)
    if as_json:
        say_json({"images": reports})
    for report in reports:
        if report.error:
            complain(report.error)
        elif not as_json:
            _say_report(report)
    raise typer.Exit(2 if any(report.error for report in reports) else 0)


def _say_report(report: "onnxpost.ImageReport") -> None:
    found = counted(len(report.detections), "detection") if report.detections else "no detections"
    drawn = f", drawn in {report.drawn}" if report.drawn else ""
    say(f"{report.image} ({report.width}x{report.height}): {found}{drawn}")
    if not report.complete:
        say(f"  Incomplete: {INCOMPLETE}")
    rows = []
    for each in report.detections:
        name = " ".join(str(each["name"] or each["label"]).split())
        rows.append(cells := {"class": name, "score": each["score"]})
        for corner, value in zip(("x1", "y1", "x2", "y2"), each["box"], strict=True):
            cells[corner] = f"{value:.1f}"
        if "angle" in each:
            cells["degrees"] = f"{math.degrees(each['angle']):.1f}"
        if "mask" in each:
            cells["mask pixels"] = sum(each["mask"]["counts"][1::2])
    if rows:
        say_table([list(rows[0]), *(list(row.values()) for row in rows)], indent="  ")


@with_flags(expect=EVIDENCE["expect"], provider=Annotated[str, PROVIDER])
def verify(
    original: Annotated[Path, typer.Argument(help="The detector as it was exported.")],
    spliced: Annotated[Path, typer.Argument(help="The model that attach wrote.")],
    images: Annotated[list[Path] | None, typer.Argument(help="Photos or folders to try.")] = None,
    photos: Annotated[list[Path] | None, typer.Option("--images", hidden=True)] = None,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Check a spliced model against the NumPy reference.

    With --provider, it also runs on that device, and is compared with the CPU.
    """
    images = [*(photos or ()), *(images or ())]
    report = onnxpost.verify(original, spliced, images, **keywords)
    if as_json:
        say_json(report, ok=report.ok)
    else:
        say(report)
    raise typer.Exit(0 if report.ok else 1)


def demo(
    output: Annotated[Path, output_flag("The PNG.")] = Path("demo.png"), as_json: AsJson = False
) -> None:
    """Compare NMS and Soft-NMS on the bundled detector, in a picture."""
    result = onnxpost.demo(output)
    if as_json:
        say_json(result)
        return
    say(f"The scene has {result.objects} objects.")
    for kind, count in result.detections.items():
        say(f"--nms {kind:<14}{count:>3} boxes. {result.verifications[kind]}")
    say(f"Wrote {result.picture}")
