"""Some of a layer's experts on a device, while the CPU computes others."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from coli.compute.cpu.fused_moe import Form, FusedMoe, Projection
from coli.compute.cpu.jit import IntRows, Ints
from coli.compute.encodings import TILE, Encoding
from coli.compute.gpu import Launch, Queue
from coli.compute.gpu.allocator import DeviceAddress, DeviceBuffer
from coli.compute.gpu.jobs import MOST_ROWS, MOST_WORDS_A_ROW, Jobs, rows_of_jobs
from coli.compute.gpu.kernels.intermediate import Intermediate


class _Run(NamedTuple):
    """Rows that chose one expert, as a range of the fused MoE's pairs."""

    expert: int
    address: DeviceAddress
    first: int
    rows: int


def pair_bytes(encoding: Encoding, hidden: int, width: int) -> int:
    """Of a queue's buffer, for each choice of an expert by a row."""
    outputs = 2 * _padded(width) + _padded(hidden) + 3 * MOST_WORDS_A_ROW
    return encoding.activation_bytes(hidden) + encoding.activation_bytes(width) + 4 * outputs


def _padded(length: int) -> int:
    return length + -length % TILE


def _add_products(
    jobs: Jobs, matrix: Projection, shape: tuple[int, int], base: DeviceBuffer, records: Ints, *sides: IntRows
) -> None:
    (sources, targets), biases = sides, records + matrix.bias // 4 if matrix.bias else None
    jobs.add(matrix.encoding, shape, base, records + matrix.start // 4, sources, targets, biases)


class DeviceExperts:
    """Work goes to the device in rounds that fit its queue. Each round's outputs join the MoE's sums."""

    def __init__(self, queue: Queue, moe: FusedMoe) -> None:
        self._queue, self._moe, layout = queue, moe, moe.layout
        self._inputs_of = layout.forms[0][0].encoding  # all of a layer's encodings take the same
        self._has_gate = layout.forms[0][0] != layout.forms[0][1]
        self._most = min(
            MOST_ROWS, 4 * queue.words // pair_bytes(self._inputs_of, layout.hidden, layout.width)
        )
        self._rounds = deque[list[_Run]]()
        self._under_way: Ints | None = None  # its pairs

    @property
    def rounds_left(self) -> int:
        """That have yet to begin."""
        return len(self._rounds)

    def add(self, experts: Iterable[tuple[int, DeviceAddress]]) -> None:
        room, bounds = 0, self._moe.bounds
        for expert, address in experts:
            first, stop = bounds[expert : expert + 2].tolist()
            while first < stop:
                if not room:
                    self._rounds.append([])
                    room = self._most
                self._rounds[-1].append(_Run(expert, address, first, count := min(room, stop - first)))
                first, room = first + count, room - count

    def advance(self) -> bool:
        """Wait for the round that is under way, and begin the next. False if there is none."""
        if self._under_way is not None:
            outputs = self._queue.finish().view(np.float32).reshape(len(self._under_way), -1)
            self._moe.add_outputs(self._under_way, outputs)
        self._under_way = self._begin(self._rounds.popleft()) if self._rounds else None
        return self._under_way is not None

    def _begin(self, runs: list[_Run]) -> Ints:
        moe, layout = self._moe, self._moe.layout
        pairs = np.concatenate([moe.pairs[run.first : run.first + run.rows] for run in runs])
        inputs, rows, every = moe.inputs, pairs // moe.choices, np.arange(len(pairs))
        if len(inputs) > len(pairs):
            inputs, rows = inputs[rows], every
        width, hidden, intermediate = (
            _padded(layout.width),
            _padded(layout.hidden),
            layout.intermediate_bytes // 4,
        )
        outputs = self._queue.words - len(pairs) * hidden
        intermediates = outputs - len(pairs) * intermediate
        gates = intermediates - len(pairs) * 2 * width
        ups = gates + width * self._has_gate

        alike, start = defaultdict[tuple[DeviceBuffer, Form], list[tuple[int, int, int]]](list), 0
        for expert, (base, word), _, count in runs:
            alike[base, layout.forms[expert]].append((word, start, count))
            start += count
        gate_up_jobs, down_jobs, shape = Jobs(), Jobs(), (layout.width, layout.hidden)
        for (base, (gate, up, down)), members in alike.items():
            records, starts, counts = np.array(members).T
            owners, own = rows_of_jobs(starts, counts)
            records, sources = records[owners], rows[own] * (layout.input_bytes // 4)
            for matrix, side in {gate: gates, up: ups}.items():
                _add_products(gate_up_jobs, matrix, shape, base, records, sources, side + own * 2 * width)
            sides = intermediates + own * intermediate, outputs + own * hidden
            _add_products(down_jobs, down, shape[::-1], base, records, *sides)

        given, kernel = [inputs.ravel().view(np.uint32)], Intermediate(layout.activation, self._inputs_of)
        arguments = gates, ups, 2 * width, layout.width, intermediates, intermediate
        between = Launch(
            kernel, runs[0].address.base.buffer, -(-layout.width // kernel.threads), len(pairs), arguments
        )
        launches = [*gate_up_jobs.lay_out(given), between, *down_jobs.lay_out(given)]
        self._queue.start(given, launches, len(pairs) * hidden)
        return pairs
