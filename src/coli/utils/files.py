"""Reading and writing a model folder's files, with a message for each way in which that goes wrong."""

import errno
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from coli.utils.errors import ColiError
from coli.utils.units import format_size

MAX_SMALL_FILE_BYTES = 200_000_000
FETCH_AGAIN = "Download or copy it again."
USE_SAFETENSORS = "coli reads safetensors and GGUF: give it the hub id or folder of the original model."
_SPACE_MARGIN = 10_000_000  # for the manifest, and the file system's own needs
_FOREIGN = {
    b"GGUF": "is a GGUF file. Give that file itself as the model.",
    b"PK\x03\x04": f"is a PyTorch archive, which could run code when opened. {USE_SAFETENSORS}",
    b"version https://git-lfs": "is only a Git LFS pointer. Run `git lfs pull` in its folder.",
}


Stamp = tuple[int, int]  # a file's size and date


def stamp_of(file: Path | int) -> Stamp:
    """Of a path or an open descriptor."""
    status = os.fstat(file) if isinstance(file, int) else file.stat()
    return status.st_size, status.st_mtime_ns


def refuse_foreign(path: Path | str, start: bytes) -> None:
    for magic, message in _FOREIGN.items():
        if start.startswith(magic):
            raise ColiError(f"{path} {message}")


def unreadable(path: Path, error: OSError, remedy: str) -> ColiError:
    if isinstance(error, FileNotFoundError):
        return ColiError(f"{path} is missing. {remedy}")
    return ColiError(f"Can't read {path}: {error.strerror}. Check the drive and the file's permissions.")


@contextmanager
def reading(path: Path, remedy: str = FETCH_AGAIN) -> Iterator[None]:
    """Explains a failure to read the file."""
    try:
        yield
    except OSError as error:
        raise unreadable(path, error, remedy) from error


def read_text(path: Path, remedy: str = FETCH_AGAIN) -> str:
    try:
        if path.stat().st_size > MAX_SMALL_FILE_BYTES:
            raise ColiError(f"{path} is over the limit of {format_size(MAX_SMALL_FILE_BYTES)}. {remedy}")
        with path.open("rb") as file:
            refuse_foreign(path, file.read(32))
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise unreadable(path, error, remedy) from error
    except UnicodeError as error:
        raise ColiError(f"{path} is not UTF-8 text. {remedy}") from error


def read_json(path: Path, remedy: str = FETCH_AGAIN, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path, remedy))
    except (ValueError, RecursionError) as error:
        raise ColiError(f"{path} is not valid JSON ({error}). {remedy}") from error
    if not isinstance(content, dict):
        raise ColiError(f"{path} should hold a JSON object. {remedy}")
    return content


def json_checksum(content: dict[str, Any]) -> str:
    """For a JSON file to carry, of all its other keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def existing_parent(folder: Path) -> Path:
    return next(path for path in (folder, *folder.resolve().parents) if path.exists())


def require_space(folder: Path, needed: int, what: str, elsewhere: str) -> None:
    free = shutil.disk_usage(existing_parent(folder)).free
    if needed and free < needed + _SPACE_MARGIN:
        raise ColiError(
            f"{what} needs {format_size(needed + _SPACE_MARGIN)} of disk space in {folder}, which has "
            f"{format_size(free)} free. Free some space, or {elsewhere}."
        )


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Explains a failure to write in the folder."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "The disk is full. Free some space and run the same command: it resumes."
        else:
            remedy = f"{error.strerror}. Choose a folder that you can write to (COLI_HOME moves coli's own)."
        raise ColiError(f"Can't write to {folder}: {remedy}") from error


def scratch_name(name: str) -> str:
    return f".{name}.writing"


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """It takes its name once it is whole and on the drive."""
    scratch = path.with_name(scratch_name(path.name))
    with scratch.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def replace_privately(path: Path, content: bytes) -> None:
    """Atomically, though other processes do the same, and so that only the user can read it."""
    descriptor, scratch = tempfile.mkstemp(".writing", f".{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(scratch).replace(path)
    finally:
        Path(scratch).unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    if sys.platform == "win32":  # where a folder can't be opened
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
