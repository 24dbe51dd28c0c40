"""The command line: thin shells over the public functions, which load only when one runs."""

import io
import sys

import typer

from onnxpost.cli import attach, chain, demo, diff, dump, evaluate, inspect, run, tune, verify
from onnxpost.cli.output import complain
from onnxpost.errors import OnnxpostError, VerificationError

app = typer.Typer(
    help="Splice verified box decoding, NMS and Soft-NMS onto ONNX detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(inspect.inspect)
app.command()(attach.attach)
app.command()(chain.chain)
app.command()(verify.verify)
app.command()(run.run)
app.command()(diff.diff)
app.command()(dump.dump)
app.command("eval")(evaluate.evaluate)
app.command()(tune.tune)


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 if all is well, 1 if a check found a difference, and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="onnxpost")
    except VerificationError as error:
        complain(f"{error}\nNothing was written")
        sys.exit(1)
    except OnnxpostError as error:
        complain(str(error))
        sys.exit(2)
    except MemoryError:
        complain("there is not enough memory: use a smaller batch, image size or --max-det")
        sys.exit(2)
