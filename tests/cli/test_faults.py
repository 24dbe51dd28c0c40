"""Kills, full disks and absurd sizes, each in a real process."""

import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from onnx import helper

from tests.support.helpers import SHAPES, constant_detector, passthrough

resource = pytest.importorskip("resource")
MEMORY = 3 << 30


def command(*arguments, limit=(resource.RLIMIT_DATA, MEMORY), before=""):
    code = f"import resource; resource.setrlimit({limit[0]}, [{limit[1]}] * 2)\n{before}\n"
    code += "from onnxpost.cli import main; main()"
    line = [sys.executable, "-B", "-c", code, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=120)


@pytest.fixture
def earlier(tmp_path):
    path = tmp_path / "mon modèle.onnx"
    path.write_text("an earlier result")
    return path


def test_a_full_disk_loses_nothing(earlier):
    done = command("attach", SHAPES, "-o", earlier, limit=(resource.RLIMIT_FSIZE, 100_000))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot write" in done.stderr
    assert earlier.read_text() == "an earlier result"
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_kill_in_the_middle_of_a_write_loses_nothing(earlier):
    # Passing the size limit now kills the process, with 100,000 bytes written.
    fatal = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    fatal += "; resource.setrlimit(resource.RLIMIT_CORE, [0, 0])"
    limit = resource.RLIMIT_FSIZE, 100_000
    done = command("attach", SHAPES, "-o", earlier, limit=limit, before=fatal)
    assert done.returncode == -signal.SIGXFSZ
    assert earlier.read_text() == "an earlier result"


def nested(depth):
    """Ifs within Ifs, written as bytes: protobuf will not build so deep a message."""

    def field(number, payload):
        size, length = len(payload), b""
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([number << 3 | 2]) + length + bytes([size]) + payload

    graph = b""
    for _ in range(depth):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    return passthrough([[1, 84, 21]]).SerializeToString() + field(7, graph)


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        (SHAPES.read_bytes(), ["--max-det", 10**9], "100000"),
        (SHAPES.read_bytes(), ["--top-k", 10**12], "10000000"),
        (SHAPES.read_bytes(), ["--preprocess", "--size", "99999,99999"], "16384"),
        (SHAPES.read_bytes(), ["--preprocess", "--size", "8192,8192"], "33,554,432 pixels"),
        (
            constant_detector([[1.0]], (1, 3, 10**5, 10**5)).SerializeToString(),
            [],
            "over the limit",
        ),
        (nested(2000), [], "nested"),
    ],
    ids=["max-det", "top-k", "size", "pixels", "input", "nesting"],
)
def test_sizes_past_the_limits_are_refused_in_little_memory(tmp_path, model, flags, cause):
    (tmp_path / "in.onnx").write_bytes(model)
    done = command("attach", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx", *flags)
    assert done.returncode == 2, done.stderr
    assert cause in done.stderr


def test_running_out_of_memory_is_no_traceback(tmp_path):
    model = onnx.load(SHAPES)
    helper.set_model_props(model, {"imgsz": "[16384, 16384]"})
    onnx.save(model, tmp_path / "in.onnx")
    done = command("attach", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx")
    assert done.returncode == 2, done.stderr
    assert "memory" in done.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_during_a_write_leaves_no_temporary_file(earlier, name):
    stop = f"import os, signal as s; s.signal(s.{name}, s.SIG_DFL)"
    stop += f"; os.fsync = lambda _: os.kill(os.getpid(), s.{name})"
    done = command("attach", SHAPES, "-o", earlier, "--no-verify", before=stop)
    assert (done.returncode, done.stderr) == (128 + signal.Signals[name], "")
    assert earlier.read_text() == "an earlier result"
    assert list(earlier.parent.iterdir()) == [earlier]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no full device")
@pytest.mark.parametrize("arguments", [("dump", SHAPES), ("--version",)], ids=["long", "short"])
def test_a_full_standard_output_is_no_traceback(arguments):
    done = command(*arguments, before="import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left" in done.stderr
