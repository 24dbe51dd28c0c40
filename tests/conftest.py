import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["YOLO_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# With `-n auto` each core has a process, so further threads would only wait for it.
os.environ.setdefault("ORT_INTRA_OP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from onnxpost.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def zoo():
    if not os.environ.get("ONNXPOST_ZOO"):
        pytest.skip("ONNXPOST_ZOO does not name a folder of real detectors")
    return Path(os.environ["ONNXPOST_ZOO"]).absolute()


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        return Result(exit_.value.code, *capsys.readouterr())

    return run
