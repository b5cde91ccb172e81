"""The engine's process. Its first thread runs the passes, while others listen, tokenise and watch."""

import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

from coli.chat.answer import Answer
from coli.decoding.events import Done
from coli.dialects.ask import ApiError, Ask, Fields
from coli.dialects.reply import Accepted, PromptProgress, scored_tokens
from coli.engine import Engine
from coli.errors import ColiError
from coli.memory.plan import BudgetTooSmall
from coli.progress import Advance, Progress, StderrProgress
from coli.server import wire
from coli.server.gauges import Gauges, about
from coli.terminal import note

COMPLETION_TOKENS = 16  # unless the request says, as at OpenAI
_SHORT_STEP, _GATHERED = 0.05, 0.08  # seconds: after such steps, updates gather for so long
_BETWEEN_REPORTS = 0.2  # of a prompt's progress


@dataclass(eq=False)
class _Request:
    id: int
    cancel: threading.Event = field(default_factory=threading.Event)
    queued: deque[tuple[int, Answer]] = field(default_factory=deque)  # its choices that have no slot yet


class Worker:
    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._source, self._sink, self._sending = source, sink, threading.Lock()
        self._start: wire.Start = self._receive()
        self._requests: dict[int, _Request] = {}
        self._queue, self._running = deque[_Request](), dict[Answer, tuple[_Request, int]]()
        self._outbox, self._sent = wire.Updates(), 0.0
        self._wake, self._closing, self._watched = threading.Event(), threading.Event(), threading.Event()
        self._intake = ThreadPoolExecutor(2, "coli-intake")

    def run(self, give_up: Callable[[], object] = lambda: None) -> None:
        """Until the server closes the pipe. If the model is still loading then, it calls `give_up`."""
        threading.Thread(target=self._listen, args=(give_up,), daemon=True).start()
        try:
            self._engine = Engine(self._start.settings, StderrProgress(), self._planned)
        except BudgetTooSmall as error:
            return self._send(wire.LoadFailed(str(error.beside(wire.SERVER_BYTES, self._start.ram))))
        except ColiError as error:
            return self._send(wire.LoadFailed(str(error)))
        with (
            self._engine as engine,
            self._intake,
            Gauges(engine, self._queued, self._watched, self._send) as gauges,
        ):
            self._send(wire.Ready(engine.batcher.slots, about(engine)))
            while not self._closing.is_set():
                self._turn(gauges)

    def _planned(self, engine: Engine) -> None:
        """A missing tokenizer or a wrong switch shouldn't wait for the weights."""
        note(engine.summary)
        tokenizer, switches = engine.tokenizer, self._start.switches
        if any(value is not None for value in switches.values()):
            tokenizer.encode_chat([{"role": "user", "content": "?"}], **switches)

    def _listen(self, give_up: Callable[[], object]) -> None:
        while message := self._receive():
            match message:
                case wire.Submit(id, ask):
                    self._requests[id] = request = _Request(id)
                    self._intake.submit(self._prepare, request, ask)
                case wire.Cancel(id) if id in self._requests:
                    self._requests.pop(id).cancel.set()
                case wire.Watch(True):
                    self._watched.set()
                case wire.Watch(False):
                    self._watched.clear()
        for request in self._requests.values():
            request.cancel.set()
        self._closing.set()
        self._wake.set()
        if not hasattr(self, "_engine"):
            give_up()

    def _prepare(self, request: _Request, ask: Ask) -> None:
        tokenizer, start = self._engine.tokenizer, self._start
        defaults = dict(start.defaults)
        if "prompt" in ask.prompts[0] and defaults.get("max_tokens") is None:
            defaults["max_tokens"] = COMPLETION_TOKENS
        try:
            for choice, fields in enumerate(ask.requests(tokenizer.efforts, defaults, start.switches)):
                if ask.only_count:
                    return self._send([(request.id, Accepted(self._count(fields)))])
                if request.cancel.is_set():
                    return
                answer = self._engine.answer(fields | {"cancel": request.cancel})
                request.queued.append((choice, answer))
            wordings = [answer.wording for _, answer in request.queued]
            echoes = [
                _text_of(ask.prompts[n // ask.n]["prompt"], self._engine)
                for n in range(ask.choices * ask.echo)
            ]
        except Exception as error:
            return self._send([(request.id, _reported(error))])
        self._send([(request.id, Accepted(len(wordings[0].prompt), wordings[0].thinking, echoes))])
        self._queue.append(request)
        self._wake.set()

    def _count(self, fields: Fields) -> int:
        names = ("messages", "tools", "thinking", "effort", "tool_choice", "prefill")
        prompt = self._engine.tokenizer.encode_chat(
            **{name: fields[name] for name in names if name in fields}
        )
        return sum(1 for _ in prompt)

    def _turn(self, gauges: Gauges) -> None:
        self._wake.clear()
        self._admit()
        if not self._running:
            self._engine.batcher.step()  # a parked block may have waited long enough
            self._wake.wait(1)
            return
        began = time.monotonic()
        with gauges.stepping([answer.job for answer in self._running]):
            self._engine.batcher.step()
        running = len(self._running)
        for answer in [answer for answer in self._running if answer.has_news()]:
            self._collect(answer)
        now = time.monotonic()
        if len(self._running) < running or now - began > _SHORT_STEP or now - self._sent > _GATHERED:
            self._flush()

    def _admit(self) -> None:
        while self._queue and len(self._running) < self._engine.batcher.slots:
            request = self._queue[0]
            if request.cancel.is_set() or not request.queued:
                self._queue.popleft()
                continue
            choice, answer = request.queued.popleft()
            self._running[answer] = request, choice
            answer.job.progress = Progress() if choice else _Reporter(request.id, answer, self._outbox)
            answer.begin()
            if not choice:
                self._send([(request.id, wire.Started())])

    def _queued(self) -> int:
        return sum(len(request.queued) for request in list(self._queue) if not request.cancel.is_set())

    def _collect(self, answer: Answer) -> None:
        request, choice = self._running[answer]
        try:
            for event in answer.news():
                spellings = {token: self._engine.tokenizer.bytes_of(token) for token in scored_tokens(event)}
                self._outbox.append((request.id, wire.Said(choice, event, spellings)))
                if isinstance(event, Done):
                    del self._running[answer]
        except Exception as error:
            request.cancel.set()
            del self._running[answer]
            self._outbox.append((request.id, _reported(error)))

    def _flush(self) -> None:
        if self._outbox:
            self._send(self._outbox)
            self._outbox.clear()
            self._sent = time.monotonic()

    def _send(self, message: object) -> None:
        content = wire.packed(message)
        with self._sending, suppress(OSError):  # the listener notices if the server is gone
            self._sink.write(content)
            self._sink.flush()

    def _receive(self) -> Any:
        with suppress(OSError, EOFError):
            length = int.from_bytes(self._source.read(wire.LENGTH_BYTES))
            return wire.unpacked(content) if len(content := self._source.read(length)) == length else None
        return None


class _Reporter(Progress):
    def __init__(self, id: int, answer: Answer, outbox: wire.Updates) -> None:
        self._id, self._length, self._outbox = id, answer.job.prompt_length, outbox

    @contextmanager
    def task(self, label: str, total: float) -> Iterator[Advance]:
        began, due, done, cached = time.monotonic(), 0.0, 0.0, self._length - int(total)

        def advance(amount: float) -> None:
            nonlocal due, done
            done, now = min(total, done + amount), time.monotonic()
            if now >= due:
                due, left = now + _BETWEEN_REPORTS, (now - began) * (total - done) / done if done else None
                self._outbox.append(
                    (self._id, PromptProgress(self._length, cached, cached + round(done), left))
                )

        advance(0)
        yield advance


def _text_of(prompt: str | list[int], engine: Engine) -> str:
    return (
        prompt
        if isinstance(prompt, str)
        else engine.tokenizer.backend.decode(prompt, skip_special_tokens=False)
    )


def _reported(error: Exception) -> ApiError:
    reported = ApiError.of(error)
    if not isinstance(error, ColiError):  # where it happened, but not its message, which may quote a prompt
        note(f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}")
    elif reported.status >= 500:
        note(f"coli: {error}")
    return reported


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # they reach the whole group, and the server ends in order
        signal.signal(number, signal.SIG_IGN)
    source, sink = (os.fdopen(os.dup(number), mode) for number, mode in ((0, "rb"), (1, "wb")))
    os.dup2(2, 1)  # whatever a library prints must stay out of the pipe
    sys.stderr.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = 1
    try:
        Worker(source, sink).run(give_up=lambda: os._exit(0))
        status = 0
    except Exception as error:
        _reported(error)
    finally:
        os._exit(status)  # the listener may be within a read, which a normal exit would wait for


if __name__ == "__main__":
    main()
