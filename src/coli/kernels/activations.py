"""What an expert does between its projections. Each is a C function, so one kernel serves every family."""

from typing import Any

import numpy as np

from coli.kernels.isa import LANES
from coli.kernels.jit import c_function
from coli.kernels.native import view
from coli.kernels.vector import exp, load, store


def _swiglu(gate_address: int, up_address: int, count: int) -> None:
    gates, ups = view(gate_address, count, np.float32), view(up_address, count, np.float32)
    for i in range(0, count, LANES):
        gate = load(gates, i)
        store(gates, i, gate / (1 + exp(0 - gate)) * load(ups, i))


def swiglu() -> Any:
    """gate = silu(gate) * up."""
    return c_function(_swiglu, "swiglu")
