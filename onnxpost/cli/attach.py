from pathlib import Path
from typing import Annotated, Any

import typer

from onnxpost.cli.describe import describe_head, option_fields, unused_field
from onnxpost.cli.flags import BUILDING, AsJson, output_flag, with_flags
from onnxpost.cli.output import say, say_fields, say_json
from onnxpost.spec.flags import spelled_value

EXAMPLES = """\b
Examples:
  onnxpost attach yolov8n.onnx -o detector.onnx
  onnxpost attach yolov8n.onnx -o camera.onnx --preprocess --pixels bgr \\
      --nms soft-gaussian --classes person,car
"""
_CROSSWISE = "The upright frames lie across --size, so objects shrink: exchange its two sides"


@with_flags(**BUILDING)
def attach(
    model: Annotated[Path, typer.Argument(help="The exported detector.")],
    output: Annotated[Path, output_flag("The model to write.")],
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Add box decoding and NMS to a detector, verify the result, and write it.

    An option that you leave out gets the value that suits the detector. The values are printed.
    """
    from onnxpost.model.interface import unknown_inputs
    from onnxpost.workflows.attach import attach_and_report

    result = attach_and_report(model, output, **keywords)
    recipe, fusion, int8 = result.recipe, result.fusion, result.quantisation
    confirmation = result.prepared.exported.recognition.confirmation
    rewritten = fusion or int8 or result.prepared.detector is not result.prepared.exported
    timing = result.time() if rewritten and result.verification is not None else None
    if as_json:
        report = {"output": output, "recipe": recipe, "verification": result.verification}
        report["confirmation"] = confirmation
        report |= {"quantisation": int8} if int8 else {}
        say_json(report | ({"fusion": fusion, "timing": timing} if rewritten else {}))
        return
    say_fields(
        [
            ("Model", result.prepared.restored.notes),
            ("Head", describe_head(recipe.head.name, recipe.head.known_classes)),
            ("Reads", ", ".join(recipe.outputs)),
            *confirmation.fields(),
            *option_fields(recipe.options),
            unused_field(keywords, recipe.options),
            ("You feed", unknown_inputs(result.prepared.detector.model)),
            ("Renamed", [f"{old} to {new}" for old, new in recipe.renamed.items()]),
            ("Int8", list(int8.lines()) if int8 else []),
            ("Fused", [fusion] if fusion else []),
            ("Left as is", fusion.left if fusion else []),
            ("Time", [timing] if timing else []),
            ("Note", [_CROSSWISE] if result.is_crosswise else []),
            ("Faster", _less_padding(result.tight_size, recipe.options.frame)),
        ]
    )
    say("Not verified" if result.verification is None else result.verification)
    say(f"Wrote {output}")


def _less_padding(size: tuple[int, int] | None, frame: tuple[int, int] | None) -> list[str]:
    if size is None:
        return []
    advice = f"--size {spelled_value(size)} skips the padding of"
    if frame:
        return [f"{advice} these frames"]
    return [
        f"{advice} 16:9 frames, and --frame H,W suits a camera of one size",
        "--fit tight skips it for any frame, but makes the detector dynamic, which most "
        "accelerators refuse",
    ]
