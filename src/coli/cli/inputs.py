"""What a command takes in beside its arguments: a pipe's text, and a grammar."""

import os
import re
import select
import stat
import sys
from contextlib import suppress
from pathlib import Path

from coli.errors import ColiError
from coli.grammar.definition import Grammar
from coli.terminal import note
from coli.textfile import STDIN as STDIN
from coli.textfile import read_input as read_text_input

QUIET_SECONDS, PATIENT_SECONDS = 1.0, 20.0
_MEDIA = {
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|\0...ftyp(hei|avif)",
    "audio": rb"RIFF....WAVE|ID3[\2-\4]|\xff[\xfb\xf3\xf2]|fLaC\0|OggS\0|\0...ftypM4A",
}
_TELLING_BYTES = 16


def read_input(name: str) -> str:
    """A prompt. An image or a recording is called that, and not text in the wrong encoding."""
    start = b""
    with suppress(OSError, AttributeError):  # reading it says what is wrong
        if name == STDIN:
            start = sys.stdin.buffer.peek(_TELLING_BYTES)  # type: ignore[union-attr]
        elif Path(name).is_file():
            with Path(name).open("rb") as file:
                start = file.read(_TELLING_BYTES)
    try:
        return read_text_input(name)
    except ColiError:
        if kind := next((kind for kind, magic in _MEDIA.items() if re.match(magic, start, re.DOTALL)), None):
            label = "Standard input" if name == STDIN else name
            raise ColiError(f"{label} is {kind}, and coli takes only text. Give a text instead.") from None
        raise


def chosen_grammar(file: str | None, json_schema: str | None, regex: str | None) -> Grammar | None:
    """From `--grammar`, `--json-schema` (a file, or the schema itself) or `--regex`. It needs no model."""
    flags = {"--grammar": file, "--json-schema": json_schema, "--regex": regex}
    given = [flag for flag, value in flags.items() if value is not None]
    if len(given) > 1:
        raise ColiError(f"An answer follows one grammar, but there are {' and '.join(given)}. Keep one.")
    if given and not flags[given[0]]:
        raise ColiError(f"{given[0]} is empty. Give it a value, or leave it out.")
    if regex:
        return Grammar.regex(regex)
    if not json_schema:
        return Grammar.from_file(file) if file else None
    if json_schema.lstrip().startswith("{") and not os.path.exists(json_schema):  # noqa: PTH110 - Path's may raise
        return Grammar.json_schema(json_schema)
    return Grammar.from_file(json_schema, "JSON Schema")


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
