"""The lines of a text file, however it was saved."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from coli.checkpoint.files import unreadable
from coli.errors import ColiError
from coli.units import format_size


def numbered_lines(path: Path, limit: int, remedy: str) -> Iterator[tuple[int, str]]:
    """Those that aren't blank, stripped. UTF-8, or UTF-16 with a byte order mark; `limit` is in bytes."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise unreadable(path, error, remedy) from error
    if len(content) > limit:
        raise ColiError(f"{path} is over the limit of {format_size(limit)}. {remedy}")
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    # A byte that is no text fails in the caller's parser, which can name its line.
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(content), encoding, "replace"), 1):
        if stripped := line.strip():
            yield number, stripped
