"""What the commands print: text on stdout, and everything else on stderr."""

import json
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from coli.decoding.events import Done, Event
from coli.progress import StderrProgress
from coli.settings import Settings
from coli.terminal import note, printable

if TYPE_CHECKING:
    from coli.engine import Engine


def start_engine(settings: Settings) -> "Engine":
    from coli.engine import Engine
    from coli.kernels.isa import NATIVE

    def announce(engine: Engine) -> None:
        threads = f"{engine.threads} thread{'s' * (engine.threads > 1)}"
        note(f"{engine.name}: {engine.precision}; {threads}, {NATIVE.name}\nmemory {engine.plan}")

    return Engine(settings, StderrProgress(), announce)


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, so that an answer ends in good order. A second one interrupts as usual."""
    cancel = threading.Event()

    def interrupt(*_: object) -> None:
        cancel.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield cancel
    finally:
        signal.signal(signal.SIGINT, previous)


def follow(events: Iterator[Event], show: bool = True) -> Done:
    """Print an answer as it comes, and return how it ended."""
    last = "\n"
    try:
        for event in events:
            if isinstance(event, Done):
                return event
            if show:
                print(printable(event.text) if sys.stdout.isatty() else event.text, end="", flush=True)
                last = event.text
    finally:
        if not last.endswith("\n"):
            print(flush=True)
    raise AssertionError("an answer ends with Done")


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content), flush=True)
