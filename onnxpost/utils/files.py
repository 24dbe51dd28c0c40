"""Reading and writing files so that a failure is explained, and leaves what was there."""

import os
import re
import secrets
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, TypeAlias

from onnxpost.errors import OnnxpostError
from onnxpost.utils.text import notice_names

PathLike: TypeAlias = str | os.PathLike[str]


def visible_files(folder: PathLike, suffixes: Container[str]) -> list[Path]:
    """At any depth and by name, without what macOS and notebooks leave under names with a dot.

    Linked folders are followed. Each folder is listed once, under its own name if it has one here.
    """
    files, pending = [], deque([Path(folder)])
    seen = {*Path(folder).resolve().parents}
    while pending:
        if (real := (current := pending.popleft()).resolve()) in seen:
            continue
        seen.add(real)
        with reading(current, "Restore that folder, or remove it"):
            notice_names(names := sorted(each.name for each in current.iterdir()))
            for path in (current / name for name in names if name[0] != "."):
                if path.is_dir():
                    (pending.append if path.is_symlink() else pending.appendleft)(path)
                elif path.suffix.lower() in suffixes and (path.is_file() or not path.exists()):
                    files.append(path)  # a broken link is reported when it is read
                elif not path.suffix:
                    path.stat()  # raises for a link to a folder that is gone
    return sorted(files, key=natural_order)


def natural_order(path: Path) -> tuple[list[str], Path]:
    """A key that sorts f2 before f10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts], path


def files_among(*sources: object) -> list[Path]:
    """Of arguments that may each be a name, an object, a path or a list of those, the files."""
    items = (x for each in sources for x in (each if isinstance(each, list | tuple) else [each]))
    paths = (each for each in items if isinstance(each, str | os.PathLike))
    return [Path(path) for path in filter(os.path.isfile, paths)]


def check_destinations(paths: Iterable[PathLike | None], *inputs: object) -> None:
    """Refuse, before any work is done, a path that cannot be written, or would replace an input.

    Those that are None are passed over. `inputs` are as for `files_among`.
    """
    wanted = [Path(path) for path in paths if path is not None]
    for path in wanted:
        with _writing(path):
            if path.exists() and not path.is_file():
                raise OnnxpostError(f"cannot write {path}: it is not a file. Give a file name")
            if not (folder := path.parent).is_dir():
                raise OnnxpostError(f"cannot write {path}: there is no folder {folder}. Make it")
    refuse_inputs(wanted, *inputs)
    if len({path.resolve() for path in wanted}) < len(wanted):
        raise OnnxpostError(f"{wanted[0]} is named for two files: give each its own name")


def refuse_inputs(paths: Iterable[Path], *inputs: object) -> None:
    """Raise if one of `paths` is among the `inputs`, under whatever name."""
    identity = attrgetter("st_dev", "st_ino")
    existing = {identity(path.stat()): path for path in files_among(*paths)}
    for each in files_among(*inputs) if existing else ():
        if path := existing.get(identity(each.stat())):
            raise OnnxpostError(f"{path} is an input and would be overwritten: write elsewhere")


@contextmanager
def reading(path: PathLike, fix: str = "Check the path") -> Iterator[None]:
    """Within, a file that cannot be read is bad input."""
    try:
        yield
    except OSError as error:
        name = error.filename or path
        raise OnnxpostError(f"cannot read {name}: {error.strerror}. {fix}") from None


@contextmanager
def _writing(path: PathLike, verb: str = "write") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OnnxpostError(f"cannot {verb} {path}: {error.strerror}. Try another place") from None


def make_folder(folder: Path) -> None:
    with _writing(folder, "make the folder"):
        folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` once they are whole and on disk."""
    check_destinations([path])
    target = Path(path).resolve()
    draft = target.with_name(f".onnxpost-{secrets.token_hex(4)}.tmp")
    with _writing(path), ExitStack() as cleanup:
        with draft.open("xb") as stream:
            cleanup.callback(draft.unlink, missing_ok=True)
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)


def read_bytes(path: PathLike, most_bytes: int, fix: str) -> bytes:
    with reading(path, fix), Path(path).open("rb") as stream:
        if os.fstat(stream.fileno()).st_size > most_bytes:
            raise OnnxpostError(f"{path} is over the limit of {most_bytes:,} bytes. {fix}")
        return stream.read(most_bytes)


def read_text(path: PathLike, most_bytes: int = 1 << 26, fix: str = "Check the path") -> str:
    """A UTF-8 file, with or without a byte order mark."""
    try:
        return read_bytes(path, most_bytes, fix).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise OnnxpostError(f"{path} is not UTF-8 text: save it as UTF-8") from None
