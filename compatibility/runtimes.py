"""The runtimes, each in a process and an installation of its own."""

import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_MOST_SECONDS = 600


@dataclass(frozen=True)
class Runtime:
    name: str
    version: str
    command: Sequence[str | Path]
    environment: dict[str, str]
    needs_static: bool = False

    def answers(self, folders: Sequence[Path]) -> list[dict[str, Any]]:
        """One for each case. A case that takes the process down does not stop the others."""
        files = [folder / "answer.json" for folder in folders]
        while pending := [file for file in files if not file.exists()]:
            worker = subprocess.run(
                [*self.command, *(file.parent for file in pending)],
                env=os.environ | self.environment | {"ORT_DISABLE_TELEMETRY": "1"},
                capture_output=True,
                text=True,
                timeout=_MOST_SECONDS,
            )
            if fatal := next((file for file in pending if not file.exists()), None):
                detail = f"exit status {worker.returncode}: {worker.stderr[-300:]}"
                fatal.write_text(json.dumps({"failure": "crashes", "detail": detail}))
        return [json.loads(file.read_text()) for file in files]


def installed(root: Path) -> list[Runtime]:
    """This environment's onnxruntime, and those that `.ci/runtimes` put in `root`."""
    worker, modules = _HERE / "worker.py", root / "node_modules"

    def apart(name: str, kind: str, folder: str) -> Runtime:
        (package,) = importlib.metadata.distributions(
            name={"opencv": "opencv-python-headless"}.get(kind, kind), path=[str(root / folder)]
        )
        command = [sys.executable, "-S", "-P", str(worker), kind]
        environment = {"PYTHONPATH": str(root / folder)}
        return Runtime(name, package.version, command, environment, kind == "opencv")

    own = importlib.metadata.version("onnxruntime")
    web = json.loads((modules / "onnxruntime-web" / "package.json").read_text())["version"]
    return [
        Runtime("ORT", own, [sys.executable, worker, "onnxruntime"], {}),
        apart("ORT", "onnxruntime", "onnxruntime-1.20"),
        apart("ORT", "onnxruntime", "onnxruntime-1.16"),
        Runtime(".ort", own, [sys.executable, worker, "ort"], {}),
        Runtime("Web", web, ["node", _HERE / "worker.cjs"], {"NODE_PATH": str(modules)}),
        apart("OpenVINO", "openvino", "openvino"),
        apart("OpenCV", "opencv", "opencv"),
    ]
