"""`coli chat`: a conversation at the terminal."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

from coli.cli.options import Effort, System, Thinking, with_generation, with_settings
from coli.cli.output import follow, interruptible, start_engine
from coli.decoding.events import Done
from coli.errors import ColiError, ContextOverflow
from coli.settings import Settings
from coli.terminal import note

if TYPE_CHECKING:
    from prompt_toolkit.history import History

    from coli.engine import Engine

HELP = (
    ":reset starts anew, :more continues a cut-off answer, :q quits. "
    "Ctrl-C ends an answer; Alt-Enter adds a line."
)


@with_generation
@with_settings
def chat(
    *,
    system: System = None,
    thinking: Thinking = None,
    effort: Effort = None,
    settings: Settings,
    generation: dict[str, Any],
) -> None:
    """Talk with a model."""
    switches, typed, failed = {"thinking": thinking, "effort": effort}, sys.stdin.isatty(), False
    with start_engine(settings, switches) as engine:
        conversation = Conversation(engine, system, generation, switches)
        note(HELP)
        for line in _typed_lines(settings.home_folder) if typed else _piped_lines():
            if line.strip() in (":q", ":quit"):
                break
            try:
                conversation.handle(line)
            except ColiError as error:
                kept = " The conversation is kept; :reset starts anew." * isinstance(error, ContextOverflow)
                note(f"coli: {error}{kept}")
                failed = True
            except KeyboardInterrupt:
                note("Interrupted. The conversation is as it was before this message.")
    if failed and not typed:  # a script has no other way to notice
        raise Exit(2)


class Conversation:
    def __init__(
        self, engine: "Engine", system: str | None, generation: dict[str, Any], switches: dict[str, Any]
    ) -> None:
        self._engine, self._generation, self._switches = engine, generation, switches
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = self._opening
        self._cut_off: Done | None = None

    def handle(self, line: str) -> None:
        command = line.strip()
        if command == ":reset":
            self._messages, self._cut_off = self._opening, None
            note("Started anew.")
        elif command == ":more" and self._cut_off:
            self._answer(self._messages[:-1], self._cut_off)
        elif command == ":more":
            note("There is no cut-off answer to continue.")
        elif command.startswith(":") and command[1:].isalpha() and len(command) > 2:
            note(HELP if command == ":help" else f"There is no command {command}. {HELP}")
        elif command:
            self._answer([*self._messages, {"role": "user", "content": line}], None)

    def _answer(self, messages: list[dict[str, str]], begun: Done | None) -> None:
        engine = self._engine
        with interruptible() as cancel:
            if begun:
                done = follow(engine.generate(begun, cancel=cancel, **self._generation))
            else:
                done = follow(engine.chat(messages, cancel=cancel, **self._switches, **self._generation))
        reasoning = {"reasoning_content": done.reasoning} if done.reasoning else {}
        self._messages = [*messages, {"role": "assistant", "content": done.answer, **reasoning}]
        self._cut_off = done if done.reason in ("length", "cancelled") else None
        if done.reason == "context":
            more = engine.way_to_fit(engine.plan.ctx + 1)
            note(f"The conversation has filled the context. :reset starts anew; for more, {more}.")
        note(f"{done.stats}{' | cut off, :more continues' if self._cut_off else ''}")


def _piped_lines() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    return (line.removesuffix("\n") for line in sys.stdin)


def _typed_lines(home: Path) -> Iterator[str]:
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


def _history(home: Path) -> "History":
    from prompt_toolkit.history import FileHistory, InMemoryHistory

    path = home / "chat-history-v1"
    try:
        home.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        note(f"What you type won't be remembered: can't write {path} ({error.strerror}).")
        return InMemoryHistory()
    return FileHistory(path)
