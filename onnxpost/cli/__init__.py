"""The command line: thin shells over the public functions, which load only when one runs."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

from onnxpost.cli import attach, diff, evaluate, inspect, run
from onnxpost.cli.flags import GroupedCommand
from onnxpost.cli.output import complain
from onnxpost.errors import OnnxpostError, VerificationError
from onnxpost.utils.text import notice_names

app = typer.Typer(
    help="Splice verified box decoding, NMS and Soft-NMS onto ONNX detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.demo)
app.command(cls=GroupedCommand)(inspect.inspect)
app.command(cls=GroupedCommand, epilog=attach.EXAMPLES)(attach.attach)
app.command(cls=GroupedCommand, epilog=attach.SPLIT_EXAMPLES)(attach.split)
app.command(cls=GroupedCommand)(attach.chain)
app.command()(run.verify)
app.command()(run.run)
app.command()(diff.diff)
app.command()(diff.dump)
app.command("eval", cls=GroupedCommand)(evaluate.evaluate)
app.command(cls=GroupedCommand)(evaluate.tune)


@app.callback(invoke_without_command=True)
def _common(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"onnxpost {metadata.version('onnxpost')}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 if all is well, 1 if a check found a difference, and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    notice_names(typed := sys.argv[1:] if arguments is None else arguments)
    try:
        if "" in typed:  # which as a path would be the current folder
            raise OnnxpostError("an argument is empty: check your shell's variables")
        with _ending_by_exceptions(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # of photos that it reads all the same
            warnings.showwarning = lambda message, *_: complain(str(message))
            try:
                app(arguments, prog_name="onnxpost")
            finally:
                sys.stdout.flush()
    except OSError as error:  # files are guarded where they are used, so this is standard output
        # Python flushes once more as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        complain(f"cannot write {error.filename or 'the report'}: {error.strerror}")
        sys.exit(2)
    except (OnnxpostError, VerificationError) as error:
        complain(str(error))
        sys.exit(1 if isinstance(error, VerificationError) else 2)
    except MemoryError:
        complain("there is not enough memory: use a smaller batch, image size or --max-det")
        sys.exit(2)


@contextmanager
def _ending_by_exceptions() -> Iterator[None]:
    """An exception, unlike a signal's default action, lets a half-written file be removed."""
    with ExitStack() as restore:
        for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup has SIGHUP ignored
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield
