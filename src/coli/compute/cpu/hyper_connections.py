"""Hyper-connections: a sublayer reads a blend of several residual streams, and writes to them all.

A row's logits are one for each stream to read, one for each to write, and a square that mixes the streams.
"""

import numpy as np

from coli.compute.cpu.intrinsics import stack
from coli.compute.cpu.isa import LANES
from coli.compute.cpu.jit import Float32, Floats, Ints, Rows, Vectors, helper
from coli.compute.cpu.operation import operation
from coli.compute.cpu.rowwise import exponentiate, largest
from coli.compute.cpu.thread_pool import parallel_for, task
from coli.compute.cpu.vector import exp, load, splat, store

MAX_STREAMS = LANES
_SQUARE = MAX_STREAMS**2


@task
def _read_row(row: int, x: Vectors, logits: Rows, eps: float, out: Rows) -> None:
    weights = stack(MAX_STREAMS, np.float32)
    store(weights, 0, 1 / (1 + exp(0 - load(logits[row], 0))) + eps)
    for column in range(0, x.shape[2], LANES):
        total = splat(0)
        for i in range(x.shape[1]):
            total += load(x[row, i], column) * weights[i]
        store(out[row], column, total)


@operation()
def read_streams(pool: Ints, x: Vectors, logits: Rows, eps: Float32, out: Rows) -> None:
    """Σ (sigmoid(logits[i]) + eps) * x[i]."""
    parallel_for(pool, len(x), _read_row(x, logits, eps, out))


@helper
def _balance(logits: Floats, size: int, rounds: int, eps: float, square: Floats) -> None:
    """Sinkhorn's method: a softmax of each row, and then columns and rows are scaled in turn."""
    for first in range(0, size * size, size):
        line, out = logits[first : first + size], square[first : first + size]
        total = exponentiate(line, largest(line), out)
        store(out, 0, load(out, 0) / total + eps)
    for turn in range(2 * rounds - 1):
        across, along = (size, 1) if turn % 2 else (1, size)
        for number in range(size):
            weight = np.float32(0)
            for i in range(size):
                weight += square[number * across + i * along]
            for i in range(size):
                square[number * across + i * along] /= weight + eps


@task
def _write_row(row: int, x: Vectors, y: Rows, logits: Rows, rounds: int, eps: float, out: Vectors) -> None:
    streams, shares = x.shape[1], stack(MAX_STREAMS, np.float32)
    square, before = stack(_SQUARE, np.float32), stack(_SQUARE, np.float32)
    store(shares, 0, 2 / (1 + exp(0 - load(logits[row], streams))))
    _balance(logits[row][2 * streams :], streams, rounds, eps, square)
    for column in range(0, x.shape[2], LANES):
        for i in range(streams):
            store(before, i * LANES, load(x[row, i], column))
        for j in range(streams):
            total = load(y[row], column) * shares[j]
            for i in range(streams):
                total += load(before, i * LANES) * square[i * streams + j]
            store(out[row, j], column, total)


@operation()
def write_streams(
    pool: Ints, x: Vectors, y: Rows, logits: Rows, rounds: int, eps: Float32, out: Vectors
) -> None:
    """out[j] = 2 sigmoid(logit) * y + Σ square[i, j] * x[i], once the square is balanced."""
    parallel_for(pool, len(x), _write_row(x, y, logits, rounds, eps, out))
