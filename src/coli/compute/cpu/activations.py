"""What an expert does between its projections. Each is a C function, so one kernel serves every family."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from coli.compute.cpu.intrinsics import address_of, call, copy_bytes, view
from coli.compute.cpu.isa import LANES
from coli.compute.cpu.jit import Ints, Rows, c_function, helper
from coli.compute.cpu.operation import operation
from coli.compute.cpu.thread_pool import ceil_div, parallel_for, task
from coli.compute.cpu.vector import Vector, absolute, exp, load, maximum, minimum, store, where

_SWIGLU, _CLAMPED, _SITU = range(3)
_TASK_VALUES = 8192


@dataclass(frozen=True)
class Activation:
    kind: int
    limits: tuple[float, float] = (0.0, 0.0)  # of gate and up

    @property
    def address(self) -> int:
        """Of a function (gate, up, count) that leaves its results in `gate`."""
        return _compiled(self.kind, *self.limits)


def swiglu() -> Activation:
    """gate = silu(gate) * up."""
    return Activation(_SWIGLU)


def clamped_swiglu(limit: float) -> Activation:
    """The same, with gate and up no more than `limit`, and up no less than its negative."""
    return Activation(_CLAMPED, (limit, limit))


def situ(gate_limit: float, up_limit: float) -> Activation:
    """Like SwiGLU, but gate and up bend towards their limits."""
    return Activation(_SITU, (gate_limit, up_limit))


@helper
def formula(kind: int, gate: Vector, up: Vector, gate_limit: float, up_limit: float) -> Vector:
    if kind == _SITU:
        return bend(gate, gate_limit) / (1 + exp(0 - gate)) * bend(up, up_limit)
    if kind == _CLAMPED:
        gate, up = minimum(gate, gate_limit), maximum(minimum(up, up_limit), -up_limit)
    return gate / (1 + exp(0 - gate)) * up


@cache
def _compiled(kind: int, gate_limit: float, up_limit: float) -> int:
    def activate(gate_address: int, up_address: int, count: int) -> None:
        gate, up = view(gate_address, count, np.float32), view(up_address, count, np.float32)
        for i in range(0, count, LANES):
            store(gate, i, formula(kind, load(gate, i), load(up, i), gate_limit, up_limit))

    limits = np.array([gate_limit, up_limit], np.float64).tobytes().hex()
    return c_function(activate, f"activation_{kind}_{limits}").address


@helper
def bend(x: Vector, limit: Vector | float) -> Vector:
    """limit * tanh(x / limit)."""
    share = x / limit
    square = share * share
    near_zero = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return where(absolute(share) < 0.2, near_zero, (1 - 2 / (1 + exp(share * 2))) * limit)


@task
def _activate_some(index: int, activation: int, gate: Rows, up: Rows, out: Rows) -> None:
    first, count = 4 * index * _TASK_VALUES, min(_TASK_VALUES, gate.size - index * _TASK_VALUES)
    copy_bytes(address_of(out) + first, address_of(gate) + first, 4 * count)
    call(activation, (address_of(out) + first, address_of(up) + first, count))


@operation()
def gated(pool: Ints, activation: int, gate: Rows, up: Rows, out: Rows) -> None:
    """For a dense MLP."""
    parallel_for(pool, ceil_div(gate.size, _TASK_VALUES), _activate_some(activation, gate, up, out))
