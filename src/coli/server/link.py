"""The server's end of the engine: its process, which is restarted if it dies, and the requests in it."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from coli.decoding.events import Done
from coli.dialects.ask import ApiError, Ask, Fields
from coli.errors import ColiError
from coli.server import wire
from coli.terminal import note

_LONGEST_PAUSE = 30.0  # seconds before another start, after several have failed
_SECONDS_TO_END = 60.0  # for a layer of a long prompt, and for saving what was learned


@dataclass
class _Open:
    unfinished: int  # choices
    updates: asyncio.Queue[wire.Update] = field(default_factory=asyncio.Queue)


class Link:
    def __init__(self, start: wire.Start, max_queue: int) -> None:
        self._start, self.max_queue = start, max_queue
        self.state: Literal["loading", "ready", "restarting", "stopping"] = "loading"
        self.about: Fields = {}
        self.figures: Fields = {}
        self.restarts = self._slots = self._watchers = 0
        self.changed = (
            asyncio.Event()
        )  # it is set, and replaced, with each change of the state or the figures
        self._open, self._ids = dict[int, _Open](), count()
        self._writer: asyncio.StreamWriter | None = None

    async def keep_running(self) -> None:
        """Until `stop`. Only a first start that fails is an error."""
        pause = 0.0
        while True:
            failure = await self._run_once()
            was_ready = self.state == "ready"
            if self.state == "stopping":
                return
            if self.state == "loading":
                raise ColiError(failure)
            self._become("restarting", "The engine has died, and is being restarted. Try again.")
            self.restarts, pause = self.restarts + 1, 0 if was_ready else min(_LONGEST_PAUSE, 2 * pause + 1)
            note(f"coli: {failure} Starting it again{f' in {pause:.0f} s' * bool(pause)}.")
            with suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), pause)
            if self.stopping:
                return

    @property
    def stopping(self) -> bool:
        return self.state == "stopping"

    async def _run_once(self) -> str:
        """Why the engine has ended."""
        command, pipe = (sys.executable, "-P", "-m", "coli.server.worker"), asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        assert process.stdin and process.stdout
        try:
            failure = await self.converse(process.stdout, process.stdin)
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 1)
            if process.returncode is None:
                process.kill()
        status = await process.wait()
        memory = " The system may have killed it for memory: lower --ram." * (status == -9)
        return failure or f"The engine's process ended with status {status}.{memory}"

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str | None:
        """With a worker, until it ends. Returns why it couldn't load, if that is the cause."""
        self._writer = writer
        try:
            async with asyncio.timeout(None) as self._deadline:
                self._send(self._start)
                self._send(wire.Watch(bool(self._watchers)))
                while not (self.stopping and self._deadline.when() is None):
                    length = int.from_bytes(await reader.readexactly(wire.LENGTH_BYTES))
                    if isinstance(
                        message := wire.unpacked(await reader.readexactly(length)), wire.LoadFailed
                    ):
                        return message.message
                    self._take(message)
        except (asyncio.IncompleteReadError, ConnectionError, TimeoutError):
            pass
        finally:
            self._writer = None
            writer.close()
        return None

    def _take(self, message: wire.Ready | wire.Figures | wire.Updates) -> None:
        if isinstance(message, wire.Ready):
            self._slots, self.about = message
            self._become("ready")
        elif isinstance(message, wire.Figures):
            self.figures = message.values
            self._announce()
        else:
            for id, update in message:
                if request := self._open.get(id):
                    request.updates.put_nowait(update)
                    request.unfinished -= isinstance(update, wire.Said) and isinstance(update.event, Done)

    def stop(self) -> None:
        """The requests that are open fail, and the engine ends once it has saved its state."""
        if not self.stopping:
            self._become("stopping", "The server is shutting down. Try again once it is back.")
            if writer := self._writer:
                self._writer = None
                writer.write_eof()
                self._deadline.reschedule(asyncio.get_running_loop().time() + _SECONDS_TO_END)

    def _become(self, state: Literal["ready", "restarting", "stopping"], failure: str | None = None) -> None:
        if not self.stopping:
            self.state = state
        for request in self._open.values():
            if failure and request.unfinished:
                request.updates.put_nowait(ApiError(failure, status=503))
                request.unfinished = 0
        self._announce()

    def _announce(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()

    @property
    def requests(self) -> int:
        """That hold a place. One whose answer is complete has none, however slowly its client reads."""
        return sum(bool(request.unfinished) for request in self._open.values())

    def check_ready(self) -> None:
        if self.state != "ready":
            raise ApiError(f"The engine is {self.state}. Try again in a moment.", status=503, code=self.state)

    @contextmanager
    def submitted(self, ask: Ask) -> Iterator[asyncio.Queue[wire.Update]]:
        """What becomes of the request. On leaving, whatever remains of it is cancelled."""
        self.check_ready()
        if self.requests >= self._slots + self.max_queue and not ask.only_count:
            full = f"All {self._slots} slots are busy, and {self.max_queue} requests wait for one."
            raise ApiError(f"{full} Try again later, or raise --max-queue.", status=429, code="queue_full")
        self._open[id := next(self._ids)] = request = _Open(ask.choices)
        self._send(wire.Submit(id, ask))
        try:
            yield request.updates
        finally:
            del self._open[id]
            self._send(wire.Cancel(id))

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._watchers += 1
        self._send(wire.Watch(True))
        try:
            yield
        finally:
            self._watchers -= 1
            self._send(wire.Watch(bool(self._watchers)))

    def _send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(wire.packed(message))
