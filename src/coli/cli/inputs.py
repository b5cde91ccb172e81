"""Text from a file or a pipe, however it was saved."""

import codecs
import os
import select
import stat
import sys
from pathlib import Path

from coli.errors import ColiError
from coli.terminal import note
from coli.units import format_size

MAX_TEXT_BYTES = 16_000_000
STDIN = "-"
QUIET_SECONDS, PATIENT_SECONDS = 1.0, 20.0


def read_beside_prompt() -> str:
    """What a pipe or a redirected file adds to a prompt that was given as an argument."""
    if sys.stdin is None:
        return ""
    mode = os.fstat(sys.stdin.fileno()).st_mode
    if not (stat.S_ISREG(mode) or (stat.S_ISFIFO(mode) and _pipe_speaks())):
        return ""
    text = read_input(STDIN)
    if text.strip():
        note(f"Appended {len(text):,} characters from standard input to the prompt.")
    return text


def _pipe_speaks() -> bool:
    if sys.platform == "win32":  # it can wait only for sockets
        return True
    # Scripts often leave a pipe open that nobody writes to, and waiting for ever would hang them.
    if select.select([sys.stdin], [], [], QUIET_SECONDS)[0]:
        return True
    note(f"Waiting for the pipe, up to {PATIENT_SECONDS:.0f} s; </dev/null skips it.")
    if select.select([sys.stdin], [], [], PATIENT_SECONDS - QUIET_SECONDS)[0]:
        return True
    note(
        "Nothing has come through the pipe, so it is left out. To wait for it without limit, add `--file -`."
    )
    return False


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
