"""Room for llguidance's compiler, which recurses along a grammar and kills the process on a short stack."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

STACK_BYTES = 128 << 20  # only what is touched takes memory, and only until the thread ends

_Result = TypeVar("_Result")
_size_lock = threading.Lock()  # the size is one setting for the whole process


def on_deep_stack(work: Callable[[], _Result]) -> _Result:
    with ThreadPoolExecutor(1, "coli-grammar") as pool:
        with _size_lock:
            usual = threading.stack_size(STACK_BYTES)
            try:
                future = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()
