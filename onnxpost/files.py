"""Writing files so that a failure leaves what was there."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from onnxpost.errors import OnnxpostError

PathLike: TypeAlias = str | os.PathLike[str]


def check_destination(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse, before any work is done, a path that cannot be written or that is an input."""
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            raise OnnxpostError(f"cannot write {path}: it is not a file. Give a file name")
        if not path.parent.is_dir():
            raise OnnxpostError(f"cannot write {path}: there is no folder {path.parent}. Make it")
        if path.exists() and any(Path(each).exists() and path.samefile(each) for each in inputs):
            raise OnnxpostError(f"{path} is an input and would be overwritten: choose another name")
    except OSError as error:
        raise _unwritable(path, error) from None


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` once they are whole and on disk."""
    check_destination(path)
    target = Path(path).resolve()
    draft = target.with_name(f".onnxpost-{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as stream:
            try:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
                stream.close()
                draft.replace(target)
            except BaseException:
                draft.unlink(missing_ok=True)
                raise
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: PathLike, error: OSError) -> OnnxpostError:
    return OnnxpostError(f"cannot write {path}: {error.strerror}. Choose another place")
