"""What an expert does between its projections. Each is a C function, so one kernel serves every family."""

from typing import Any

import numpy as np

from coli.kernels.isa import LANES
from coli.kernels.jit import c_function, helper
from coli.kernels.native import view
from coli.kernels.vector import Vector, absolute, exp, load, maximum, minimum, store, where


def _swiglu(gate_address: int, up_address: int, count: int) -> None:
    gates, ups = view(gate_address, count, np.float32), view(up_address, count, np.float32)
    for i in range(0, count, LANES):
        gate = load(gates, i)
        store(gates, i, gate / (1 + exp(0 - gate)) * load(ups, i))


def swiglu() -> Any:
    """gate = silu(gate) * up."""
    return c_function(_swiglu, "swiglu")


def clamped_swiglu(limit: float) -> Any:
    """The same, with gate and up no more than `limit`, and up no less than its negative."""

    def activate(gate_address: int, up_address: int, count: int) -> None:
        gates, ups = view(gate_address, count, np.float32), view(up_address, count, np.float32)
        for i in range(0, count, LANES):
            gate, up = minimum(load(gates, i), limit), maximum(minimum(load(ups, i), limit), -limit)
            store(gates, i, gate / (1 + exp(0 - gate)) * up)

    return c_function(activate, _name("clamped_swiglu", limit))


def situ(gate_limit: float, up_limit: float) -> Any:
    """Like SwiGLU, but gate and up bend towards their limits."""

    def activate(gate_address: int, up_address: int, count: int) -> None:
        gates, ups = view(gate_address, count, np.float32), view(up_address, count, np.float32)
        for i in range(0, count, LANES):
            gate = load(gates, i)
            store(gates, i, _bend(gate, gate_limit) / (1 + exp(0 - gate)) * _bend(load(ups, i), up_limit))

    return c_function(activate, _name("situ", gate_limit, up_limit))


def _name(kind: str, *constants: float) -> str:
    return f"{kind}_{np.array(constants, np.float64).tobytes().hex()}"


@helper
def _bend(x: Vector, limit: float) -> Vector:
    """limit * tanh(x / limit)."""
    share = x / limit
    square = share * share
    near_zero = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return where(absolute(share) < 0.2, near_zero, (1 - 2 / (1 + exp(share * 2))) * limit)
