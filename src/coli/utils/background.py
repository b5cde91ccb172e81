"""Work on files that the thread which runs the model must not wait for."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar
from weakref import WeakSet

R = TypeVar("R")


class Background:
    """One thread, which works in the order of submission. The interpreter lets it finish before it exits."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._start_afresh()
        _all.add(self)

    def _start_afresh(self) -> None:
        self._executor = ThreadPoolExecutor(1, self._name)
        self._futures = WeakSet[Future[Any]]()  # a result may be large, and is its caller's to let go

    def submit(self, work: Callable[[], R]) -> Future[R]:
        try:
            future = self._executor.submit(work)
        except RuntimeError:  # the interpreter is exiting, and starts no thread
            self.flush()
            future = Future[R]()
            future.set_result(work())
        self._futures.add(future)
        return future

    def flush(self) -> None:
        wait(list(self._futures))


_all = WeakSet[Background]()


def _before_fork() -> None:
    for each in list(_all):
        each.flush()


def _after_fork() -> None:
    for each in list(_all):
        each._start_afresh()


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
