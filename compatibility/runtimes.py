"""The runtimes, each in a process and an installation of its own."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_MOST_SECONDS = 1800
GRAPHS = ("default", "static", "portable")


@dataclass(frozen=True)
class Runtime:
    name: str
    version: str
    command: Sequence[str | Path]
    environment: dict[str, str] = field(default_factory=dict)
    graphs: Sequence[str] = GRAPHS  # those that it must get right
    slow: bool = False  # an emulator or a converter, which takes seconds for each model
    float16: bool = False
    fails_on_frames: bool = False  # by a fault of its own, which faults.py shows

    def answers(self, folders: Sequence[Path]) -> list[dict[str, Any]]:
        """One for each case. A case that takes the process down does not stop the others."""
        files = [folder / "answer.json" for folder in folders]
        while pending := [file for file in files if not file.exists()]:
            worker = subprocess.run(
                [*self.command, *(file.parent for file in pending)],
                env=os.environ | self.environment | {"ORT_DISABLE_TELEMETRY": "1"},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_MOST_SECONDS,
            )
            fatal = next((file for file in pending if not file.exists()), None)
            if fatal and (worker.returncode or fatal == pending[0]):
                detail = f"exit status {worker.returncode}: {worker.stderr[-300:]}"
                fatal.write_text(json.dumps({"failure": "crashes", "detail": detail}))
        return [json.loads(file.read_text()) for file in files]


def installed(root: Path) -> list[Runtime]:
    """This environment's onnxruntime, and those that `.ci/runtimes` put in `root`."""
    worker, modules = _HERE / "worker.py", root / "node_modules"

    def version(package: str, folder: Path) -> str:
        (found,) = importlib.metadata.distributions(name=package, path=[str(folder)])
        return found.version

    def apart(name: str, kind: str, package: str = "", folder: str = "", **traits: Any) -> Runtime:
        home = root / (folder or kind)
        command = [sys.executable, "-S", "-P", str(worker), kind]
        environment = {"PYTHONPATH": str(home)}
        return Runtime(name, version(package or kind, home), command, environment, **traits)

    def on_the_web(name: str, build: str, **traits: Any) -> Runtime:
        package = json.loads((modules / "onnxruntime-web" / "package.json").read_text())
        browser = shutil.which(os.environ.get("CHROMIUM", "chromium")) or ""
        environment = {"NODE_PATH": str(modules), "CHROMIUM": browser}
        command = ["node", _HERE / "worker.cjs", build]
        return Runtime(name, package["version"], command, environment, **traits)

    own, litert = importlib.metadata.version("onnxruntime"), root / "litert"
    converter: dict[str, Any] = {"graphs": ("portable",), "slow": True}
    return [
        Runtime("ORT", own, [sys.executable, worker, "onnxruntime"]),
        apart("ORT", "onnxruntime", folder="onnxruntime-1.20"),
        apart("ORT", "onnxruntime", folder="onnxruntime-1.16"),
        Runtime(".ort", own, [sys.executable, worker, "ort"]),
        on_the_web("Web", "wasm"),
        apart("OpenVINO", "openvino"),
        apart("OpenCV", "opencv", "opencv-python-headless", graphs=GRAPHS[1:]),
        apart("tract", "tract", **converter),
        apart("MNN", "mnn", **converter),
        apart("TensorRT-RTX", "tensorrt", "tensorrt-rtx-cu13-libs", **converter),
        Runtime(
            "LiteRT",
            version("ai-edge-litert", next(litert.glob("lib/*/site-packages"))),
            [litert / "bin" / "python", "-I", worker, "litert"],
            {"PATH": f"{litert / 'bin'}{os.pathsep}{os.environ['PATH']}"},
            **converter,
        ),
        apart("QNN", "qnn", "onnxruntime-qnn", slow=True, float16=True),
        on_the_web("WebGPU", "ort.webgpu.min.mjs", slow=True),
        on_the_web("WebGPU (JSEP)", "ort.min.mjs", slow=True, fails_on_frames=True),
    ]
