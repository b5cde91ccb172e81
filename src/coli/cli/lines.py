"""A chat's messages, from the keyboard or from a pipe."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from coli.terminal import note

if TYPE_CHECKING:
    from prompt_toolkit.history import History


def piped_lines() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    return (line.removesuffix("\n") for line in sys.stdin)


def typed_lines(home: Path | None) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    output = create_output(always_prefer_tty=True)  # so that stdout can be saved to a file
    session = PromptSession[str]("> ", history=_history(home), key_bindings=keys, output=output)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _history(home: Path | None) -> "History":
    from prompt_toolkit.history import FileHistory, InMemoryHistory

    from coli.conversations import TYPED_LINES

    if home is None:
        return InMemoryHistory()
    path = home / TYPED_LINES
    try:
        home.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        note(f"What you type won't be remembered: can't write {path} ({error.strerror}).")
        return InMemoryHistory()
    return FileHistory(path)
