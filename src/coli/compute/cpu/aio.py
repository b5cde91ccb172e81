"""The loop behind `memory/aio.py`, which runs without the GIL."""

import errno

import numpy as np

from coli.compute.cpu.intrinsics import address_of, call_for_result, stack, view
from coli.compute.cpu.jit import ByteRows, Ints, kernel

DEPTH = 128
# The words of an iocb and of an io_event. Those that stay 0 ask for a plain read.
_REQUEST_WORDS, _TAG, _FILE, _BUFFER, _SIZE, _START = 8, 0, 2, 3, 4, 5
_EVENT_WORDS, _RESULT = 4, 2
_REQUESTS, _EVENTS, _INTERRUPTED = DEPTH * _REQUEST_WORDS, DEPTH * _EVENT_WORDS, errno.EINTR


@kernel
def read_together(calls: Ints, context: int, file: int, buffers: ByteRows, starts: Ints, sizes: Ints) -> int:
    """Returns how many came before one that was short or failed, or -1 if some may still be under way.

    `calls` has the addresses of `syscall` and `__errno_location`, and the numbers of `io_submit` and
    `io_getevents`.
    """
    syscall, errno_location, io_submit, io_getevents = calls
    count, pointers = min(len(starts), len(buffers), DEPTH), stack(DEPTH, np.int64)
    requests = view(address_of(stack(_REQUESTS, np.int64)), (count, _REQUEST_WORDS), np.int64)
    events = view(address_of(stack(_EVENTS, np.int64)), (count, _EVENT_WORDS), np.int64)
    for n in range(count):
        for word in range(_REQUEST_WORDS):
            requests[n, word] = 0
        requests[n, _TAG], requests[n, _FILE], requests[n, _BUFFER] = n, file << 32, address_of(buffers[n])
        requests[n, _SIZE], requests[n, _START] = min(sizes[n], buffers.shape[1]), starts[n]
        pointers[n] = address_of(requests[n])
    whole = left = max(0, call_for_result(syscall, (io_submit, context, count, address_of(pointers))))
    while left:
        ended = call_for_result(syscall, (io_getevents, context, left, left, address_of(events), 0))
        if ended < 0 and view(call_for_result(errno_location, (0,)), 1, np.int32)[0] != _INTERRUPTED:
            return -1
        for n in range(ended):
            left -= 1
            if events[n, _RESULT] != sizes[events[n, _TAG]]:
                whole = min(whole, events[n, _TAG])
    return whole
