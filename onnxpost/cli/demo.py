from pathlib import Path
from typing import Annotated

import onnxpost
from onnxpost.cli.flags import AsJson, output_flag
from onnxpost.cli.output import say, say_json


def demo(
    output: Annotated[Path, output_flag("The PNG.")] = Path("demo.png"),
    as_json: AsJson = False,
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
