"""Long-lived buffers: page-aligned for direct reads, and costing nothing until they are touched."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from coli.errors import ColiError
from coli.kernels.jit import Bytes
from coli.units import format_size


def allocate(size: int) -> Bytes:
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, max(size, 1))
        else:
            memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ColiError(
            f"The system refused {format_size(size)} of memory. Lower --ram, --expert-cache or --ctx."
        ) from error
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)
