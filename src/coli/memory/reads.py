"""The order of reads: what is needed now, then what soon will be, and prefetches when idle."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from enum import IntEnum
from functools import partial

from coli.checkpoint.store import Stored
from coli.compute.cpu.jit import Bytes
from coli.memory.reader import Reader
from coli.utils.errors import ColiError, EngineFailure
from coli.utils.settings import READ_THREADS

IDLE_DEPTH = 2  # optional reads begin while fewer than this are under way, so the drive never runs dry
_WATCH_SECONDS = 0.5

Job = Callable[[], object]


class Stalled(EngineFailure):
    """A read was left behind, and may write to its buffer at any time. Only new buffers are safe."""

    def __init__(self) -> None:
        super().__init__("A drive has stopped answering, and another copy takes its place. Try again.")


class Priority(IntEnum):
    NEEDED = 0
    SOON = 1
    PREFETCH = 2
    WARMING = 3


class Read:
    """Its jobs may run side by side."""

    __slots__ = ("begun", "done", "error", "failure", "jobs", "priority", "unfinished")

    def __init__(self, jobs: Sequence[Job], priority: Priority) -> None:
        self.jobs, self.unfinished, self.priority = jobs, len(jobs), priority
        self.begun = self.done = False
        self.failure: BaseException | None = None  # of a job, while others may still write to the buffer
        self.error: BaseException | None = None

    def end_job(self, failure: BaseException | None) -> None:
        self.unfinished, self.failure = self.unfinished - 1, self.failure or failure
        if not (self.unfinished or self.done):
            self.error, self.done = self.failure, True

    @property
    def arrived(self) -> bool:
        return self.done and not self.error

    def check(self) -> None:
        if self.error:
            raise self.error


class ReadQueue:
    """Threads that work for a `Reader`. They are daemons, so a dead drive can't keep the process alive."""

    def __init__(self, reader: Reader, threads: int = READ_THREADS) -> None:
        self.reader, self.threads = reader, threads
        self._queues = [deque[Read]() for _ in Priority]
        self._begun = deque[tuple[Read, Job]]()  # the other jobs of reads that have begun, which go first
        self._running: dict[int, tuple[Read, Job]] = {}  # by thread
        self._closed = False
        self.stalled = False  # no read is accepted until the owner has left its buffers, and cleared this
        self.waited = 0.0  # seconds that `wait` has taken
        self._start_afresh()
        _open_queues.add(self)

    def _start_afresh(self) -> None:
        lock = threading.Lock()
        self._work, self._finished = threading.Condition(lock), threading.Condition(lock)
        self._started = 0

    def submit(self, record: Stored, buffer: Bytes, priority: Priority = Priority.NEEDED) -> Read:
        return self._add(Read([partial(each.fill, self.reader, buffer) for each in record.pieces], priority))

    def run(self, job: Job, priority: Priority = Priority.NEEDED) -> Read:
        return self._add(Read([job], priority))

    def _add(self, read: Read) -> Read:
        if self.stalled:
            raise Stalled
        with self._work:
            self._queues[read.priority].append(read)
            self._wake()
        return read

    def hasten(self, read: Read) -> None:
        """It is needed now."""
        with self._work:
            if not read.begun and read.priority:
                read.priority = Priority.NEEDED  # its old entry is skipped when its turn comes
                self._queues[Priority.NEEDED].append(read)
                self._wake()

    def cancel(self, read: Read) -> bool:
        """False if it has begun: then its buffer is in use until it is done."""
        with self._work:
            if read.begun:
                return False
            read.error, read.begun, read.done = CancelledError(), True, True
            return True

    def wait(self, reads: Collection[Read]) -> list[Read]:
        """Those of the reads that are done, once any is."""
        began = time.perf_counter()
        with self._finished:
            self._wake()
            while not (done := [read for read in reads if read.done]):
                self._leave_stalled()
                self._finished.wait(_WATCH_SECONDS)
        self.waited += time.perf_counter() - began
        return done

    def _leave_stalled(self) -> None:
        """A read can't be taken back, so its thread is replaced."""
        if not (threads := self.reader.abandon_stalled()):
            return self.reader.refuse_if_stalled()
        self.stalled = True
        for thread in threads & self._running.keys():
            read, _ = self._running.pop(thread)
            read.error, read.done, self._started = Stalled(), True, self._started - 1
        self._begun = deque(each for each in self._begun if not each[0].done)
        raise Stalled

    def finish(self, read: Read) -> None:
        self.hasten(read)
        self.wait([read])
        read.check()

    def abandon(self, reads: Collection[Read]) -> None:
        """Afterwards none of them touches its buffer."""
        for read in [read for read in reads if not self.cancel(read)]:
            self.wait([read])

    def drain(self) -> None:
        """Abandon every read."""
        with self._work:
            reads = [read for queue in self._queues for read in queue]
            reads += [read for read, _ in (*self._begun, *self._running.values())]
        self.abandon(reads)

    def _wake(self) -> None:
        if self._closed:
            raise ColiError("This engine is closed. Load the model again.")
        while self._started < self.threads:
            threading.Thread(target=self._serve, name=f"coli-reader-{self._started}", daemon=True).start()
            self._started += 1
        if self._has_work():
            self._work.notify()

    def _has_work(self) -> bool:
        return len(self._running) < self.threads if self._begun else bool(self._turn())

    def _turn(self) -> deque[Read] | None:
        """The queue whose first read may begin."""
        for priority, queue in enumerate(self._queues):
            while queue and queue[0].begun:
                queue.popleft()
            if queue:
                depth = self.threads if priority <= Priority.SOON else min(IDLE_DEPTH, self.threads)
                return queue if len(self._running) < depth else None
        return None

    def _serve(self) -> None:
        thread = threading.get_ident()
        while self._take(thread):
            failure = self._work_on(thread)
            with self._finished:
                if thread not in self._running:  # it had stalled
                    return
                read = self._running.pop(thread)[0]
                read.end_job(failure)
                if read.done:
                    self._finished.notify_all()

    def _work_on(self, thread: int) -> BaseException | None:
        """Apart, so that no idle thread holds on to a job and its buffer."""
        read, job = self._running[thread]
        try:
            if not read.failure:
                job()
        except BaseException as error:
            return error
        return None

    def _take(self, thread: int) -> bool:
        with self._work:
            while not self._closed:
                if self._has_work():
                    if not self._begun and (queue := self._turn()):
                        read = queue.popleft()
                        self._begun += [(read, job) for job in read.jobs]
                        read.begun, read.jobs = True, ()
                    self._running[thread] = self._begun.popleft()
                    if self._has_work():
                        self._work.notify()
                    return True
                self._work.wait()
        return False

    def _forked(self) -> None:
        self._start_afresh()
        self.reader.forked()
        self._begun += self._running.values()
        self._running.clear()

    def close(self) -> None:
        with suppress(ColiError):  # a stalled read is left behind
            self.drain()
        with self._work:
            self._closed = True
            for queue in self._queues:
                queue.clear()
            self._begun.clear()
            self._work.notify_all()
        self.reader.close()


_open_queues: weakref.WeakSet[ReadQueue] = weakref.WeakSet()


def _after_fork() -> None:
    for queue in _open_queues:
        queue._forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
