"""Which GGUF model a file or a folder stands for."""

import shlex
import textwrap
from pathlib import Path

from coli.checkpoint.gguf.files import PART, is_gguf
from coli.utils.errors import ColiError
from coli.utils.files import reading

# In the names of files that lie beside a model: vision towers, importance matrices and draft models.
NO_MODELS = ("mmproj", "imatrix", "mtp-", "dspark-", "eagle3-", "dflash-")


def find_gguf(path: Path) -> Path | None:
    """The file to open, if that is a GGUF, or a folder with one such model and no safetensors."""
    if not path.is_dir():
        return _by_its_own_name(path) if _is_meant(path) else None
    with reading(path):
        files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    if any(".safetensors" in file.suffixes for file in files):
        return None
    models: dict[object, Path] = {}
    for file in files:
        if not any(word in file.name for word in NO_MODELS) and _is_meant(file):
            part = PART.fullmatch(file.name)
            models.setdefault(part.group("stem", "count") if part else file, file)
    found = list(models.values())
    if len(found) > 1:
        names = textwrap.shorten(", ".join(file.name for file in found), 400, placeholder=" ...")
        raise ColiError(
            f"{path} holds {len(found):,} GGUF models: {names}. Give one, as in {shlex.quote(str(found[0]))}."
        )
    return _by_its_own_name(found[0]) if found else None


def _is_meant(file: Path) -> bool:
    """By its suffix too, so that one that is cut off or no GGUF at all is told so."""
    return (file.suffix == ".gguf" and not file.is_dir()) or is_gguf(file)


def _by_its_own_name(file: Path) -> Path:
    """A split file's name leads to its other parts. The hub's cache keeps that name on a link to a blob."""
    named = file
    while named.exists() and named.is_symlink() and not PART.fullmatch(named.name):
        named = named.parent / named.readlink()
    named = named if PART.fullmatch(named.name) else file
    return named.parent.resolve() / named.name
