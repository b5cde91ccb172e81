"""Text from a file or a pipe, however it was saved."""

import codecs
import sys
from pathlib import Path

from coli.errors import ColiError
from coli.units import format_size

MAX_TEXT_BYTES = 16_000_000
STDIN = "-"


def read_input(name: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Lines end in a plain newline."""
    label = "Standard input" if name == STDIN else name
    try:
        with sys.stdin.buffer if name == STDIN else Path(name).open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ColiError(f"Can't read {label}: {error.strerror}. Give the path of a text file.") from error
    if len(content) > MAX_TEXT_BYTES:
        raise ColiError(f"{label} is over the limit of {format_size(MAX_TEXT_BYTES)}. Give a part of it.")
    try:
        text = content.decode(
            "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ColiError(f"{label} is not UTF-8 text (line {line}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ColiError(f"{label} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
