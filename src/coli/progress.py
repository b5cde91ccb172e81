"""Progress and time left, on stderr, for work that turns out to be slow."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from coli.terminal import note, printable
from coli.units import format_duration

Advance = Callable[[float], None]
QUIET_SECONDS = 0.7
SECONDS_BETWEEN_LINES = 10.0
# A start is slower than the rest, so an estimate waits for either of these.
ESTIMATE_SHARE, ESTIMATE_SECONDS = 0.02, 20.0


class Progress:
    """Shows nothing. Subclass it to follow slow work in your own way."""

    @contextmanager
    def task(self, label: str, total: float) -> Iterator[Advance]:
        """Yield a function to call with each amount of the total that gets done. 0 is an unknown total."""
        yield lambda _amount: None

    def notice(self, message: str) -> None:
        """Something that the user should know, and that stops nothing."""


class StderrProgress(Progress):
    """A bar on a terminal, and a line now and then in a log."""

    def notice(self, message: str) -> None:
        note(message)

    @contextmanager
    def task(self, label: str, total: float) -> Iterator[Advance]:
        start = time.monotonic()
        due, done = start + QUIET_SECONDS, 0.0
        bar: Callable[[float, str], None] | None = None

        def advance(amount: float) -> None:
            nonlocal due, done, bar
            done, now = done + amount, time.monotonic()
            if now < due or (done >= total > 0 and not bar):
                return
            share = min(1, done / total) if total else 0
            status = status_text(share, now - start)
            if sys.stderr.isatty():
                bar = bar or cleanup.enter_context(_bar(label))
                bar(share, status)
            else:
                note(f"{label}: {status}")
                due = now + SECONDS_BETWEEN_LINES

        with ExitStack() as cleanup:
            yield advance


def status_text(share: float, elapsed: float) -> str:
    if share >= ESTIMATE_SHARE or (share and elapsed >= ESTIMATE_SECONDS):
        return f"{share:.0%}, {format_duration(elapsed * (1 - share) / share)} left"
    return f"{format_duration(elapsed)} so far"


@contextmanager
def _bar(label: str) -> Iterator[Callable[[float, str], None]]:
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=30),
        progress.TextColumn("{task.fields[status]}"),
    )
    stderr = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=stderr, transient=True, redirect_stdout=False, refresh_per_second=4
    ) as display:
        task = display.add_task(printable(label), total=1, status="")
        yield lambda share, status: display.update(task, completed=share, status=status)
