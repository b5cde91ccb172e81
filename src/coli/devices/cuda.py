"""NVIDIA's cards, through numba-cuda."""

import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numba import cuda
from numba.cuda.core import config

from coli.checkpoint.files import replace_privately
from coli.devices import COPY_BYTES, Buffer, Device, Kernel, Launch, Queue, Words
from coli.kernels.gpu import cuda as language
from coli.kernels.gpu.program import MOST_ARGUMENTS
from coli.kernels.jit import Bytes

SIGNATURE = f"void(uint32[::1], uint32[::1]{', uint32' * MOST_ARGUMENTS})"
LEAST_CAPABILITY = (7, 5)
SIMULATED = bool(config.ENABLE_CUDASIM)
_OUT_OF_MEMORY = 2  # the driver's code
_PIECE = COPY_BYTES // 4

config.CUDA_LOW_OCCUPANCY_WARNINGS = False


def function_of(kernel: Kernel, folder: Path) -> tuple[Any, bool]:
    """The kernel in Python, and whether it has a file in `folder`, without which Numba can't cache it."""
    kernel.write(program := language.Cuda(kernel.threads))
    source = program.source(language.SIMULATED if SIMULATED else language.COMPILED)
    instructions = Path(language.__file__).with_name("ptx.py").read_bytes()
    path = folder / f"coli_kernel_{xxhash.xxh3_64_hexdigest(source.encode() + instructions)}.py"
    with suppress(OSError):  # that costs only time
        if not path.exists():
            folder.mkdir(exist_ok=True)
            replace_privately(path, source.encode())
    module = sys.modules[path.stem] = type(sys)(path.stem)
    exec(compile(source, path, "exec"), vars(module))  # our own text, never the file's
    return module.main, path.exists()


class CudaDevice(Device):
    kind, software, largest_buffer_bytes = "cuda", SIMULATED, 1 << 30

    def __init__(self, gpu: Any, folder: Path) -> None:
        """Compiled kernels are kept in `folder`."""
        super().__init__()
        self._gpu, self._folder = gpu, folder
        self.name = "Numba's simulator" if SIMULATED else f"{gpu.name} #{gpu.id}"
        with self.in_use():
            self.unified = SIMULATED or bool(gpu.INTEGRATED)
            if not SIMULATED and tuple(gpu.compute_capability) < LEAST_CAPABILITY:
                raise ValueError("its compute capability is under 7.5. Try --device wgpu")

    def _context(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._gpu
        return context

    def _compile(self, kernel: Kernel) -> Any:
        function, has_file = function_of(kernel, self._folder)
        return cuda.jit(SIGNATURE, cache=has_file)(function)

    def free_bytes(self) -> int | None:
        with self.in_use():
            free = cuda.current_context().get_memory_info().free
        return int(free) if math.isfinite(free) else None

    def allocate(self, size_bytes: int) -> Buffer | None:
        with self.in_use():
            try:
                return cuda.device_array(size_bytes // 4, np.uint32)
            except Exception as error:
                if getattr(error, "code", None) != _OUT_OF_MEMORY:
                    raise
        return None

    def free(self, buffers: list[Buffer]) -> None:
        with self.in_use():
            cuda.synchronize()
            buffers.clear()
            if not SIMULATED:
                cuda.current_context().deallocations.clear()

    def queue(self, work: Buffer, words: int) -> Queue:
        with self.in_use():
            return _Queue(self, work, words)


class _Queue(Queue):
    """Weights cross on a stream of their own, by two pinned pieces: one fills as the other is sent."""

    def __init__(self, device: CudaDevice, work: Buffer, words: int) -> None:
        self.device, self.words, self._work = device, words, work
        self._stream, self._copies = cuda.stream(), cuda.stream()
        self._mirror = cuda.pinned_array(words, np.uint32)
        self._pieces = [(cuda.pinned_array(_PIECE, np.uint32), cuda.event()) for _ in range(2)]
        self._part = lru_cache(256)(lambda start, stop: work[start:stop])  # Numba's slicing is slow
        self._wanted, self._written, self._running = 0, False, False

    def write(self, buffer: Buffer, place: int, data: Bytes) -> None:
        with self.device.in_use():
            for first in range(0, len(words := data.view(np.uint32)), _PIECE):
                self._pieces.reverse()
                (pinned, sent), piece = self._pieces[0], words[first : first + _PIECE]
                sent.synchronize()
                pinned[: len(piece)] = piece
                buffer[place + first : place + first + len(piece)].copy_to_device(
                    pinned[: len(piece)], self._copies
                )
                sent.record(self._copies)
                self._written = True

    def read(self, buffer: Buffer, place: int, words: int) -> Words:
        with self.device.in_use():
            self._copies.synchronize()
            found: Words = buffer[place : place + words].copy_to_host()
            return found

    def start(self, given: Sequence[Words], launches: Sequence[Launch], wanted: int) -> None:
        stream, size, first = self._stream, sum(map(len, given)), self.words - wanted
        with self.device.in_use():
            if self._running:
                stream.synchronize()
            if self._written:
                self._pieces[0][1].wait(stream)
            self._wanted, self._written, self._running = wanted, False, True
            self._part(0, size).copy_to_device(np.concatenate(given, out=self._mirror[:size]), stream)
            for kernel, weights, columns, jobs, arguments in launches:
                launch = self.device.compiled(kernel)[(columns, jobs), kernel.threads, stream]
                launch(weights, self._work, *_padded(arguments))
            self._part(first, self.words).copy_to_host(self._mirror[first:], stream)

    def finish(self) -> Words:
        with self.device.in_use():
            self._stream.synchronize()
        self._running = False
        result: Words = self._mirror[self.words - self._wanted :]
        return result


def _padded(arguments: tuple[int, ...]) -> list[np.uint32]:
    return [np.uint32(each) for each in (*arguments, *[0] * (MOST_ARGUMENTS - len(arguments)))]
