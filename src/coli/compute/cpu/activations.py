"""What an expert does between its projections. Each is a C function, so one kernel serves every family."""

from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from coli.compute.cpu.intrinsics import address_of, call, copy_bytes, view
from coli.compute.cpu.isa import LANES
from coli.compute.cpu.jit import Ints, Rows, c_function, helper
from coli.compute.cpu.operation import operation
from coli.compute.cpu.thread_pool import ceil_div, parallel_for, task
from coli.compute.cpu.vector import Vector, absolute, exp, load, maximum, minimum, store, where

_TASK_VALUES = 8192
_GELU_SLOPE = (8 / np.pi) ** 0.5  # (1 + tanh(x)) / 2 is sigmoid(2x)


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate + cubic * gate³) * (up + shift), with gate and up kept to their limits."""

    slope: float = 1.0  # an infinite one makes the sigmoid a step
    cubic: float = 0.0
    shift: float = 0.0
    gate_limit: float = np.inf  # from above
    up_limit: float = np.inf  # from both sides
    soft: bool = False  # whether both bend towards their limits, while the sigmoid takes the gate as it is

    @property
    def address(self) -> int:
        """Of a function (gate, up, count) that leaves its results in `gate`."""
        return _compiled(self)


def swiglu() -> Activation:
    return Activation()


def clamped_swiglu(limit: float, alpha: float = 1.0, shift: float = 0.0) -> Activation:
    """gpt-oss's has an alpha, and a shift of 1."""
    return Activation(slope=alpha, shift=shift, gate_limit=limit, up_limit=limit)


def situ(gate_limit: float, up_limit: float) -> Activation:
    return Activation(gate_limit=gate_limit, up_limit=up_limit, soft=True)


def geglu() -> Activation:
    """With the tanh form of GELU."""
    return Activation(slope=_GELU_SLOPE, cubic=0.044715 * _GELU_SLOPE)


def reglu() -> Activation:
    """It is ReLU² in an expert without a gate, whose up stands for both."""
    return Activation(slope=np.inf)


@helper
def formula(activation: Activation, gate: Vector, up: Vector) -> Vector:
    """The activation is a constant, so no branch is left of it. GPU kernels are written by this too."""
    slope, cubic, shift, gate_limit, up_limit, soft = activation
    limited = gate
    if soft:
        limited, up = bend(gate, gate_limit), bend(up, up_limit)
    elif min(gate_limit, up_limit) < np.inf:
        limited = gate = minimum(gate, gate_limit)
        up = maximum(minimum(up, up_limit), -up_limit)
    if shift:
        up = up + shift
    if slope == np.inf:
        return maximum(limited, 0) * up
    logit = gate * (slope + gate * gate * cubic) if cubic else gate * slope
    return limited / (1 + exp(0 - logit)) * up


@cache
def _compiled(activation: Activation) -> int:
    def activate(gate_address: int, up_address: int, count: int) -> None:
        gate, up = view(gate_address, count, np.float32), view(up_address, count, np.float32)
        for i in range(0, count, LANES):
            store(gate, i, formula(activation, load(gate, i), load(up, i)))

    return c_function(activate, f"activation_{xxhash.xxh3_64_hexdigest(repr(activation).encode())}").address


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
