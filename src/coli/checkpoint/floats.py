"""The number formats of published weights, as float32."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coli.kernels.jit import Bytes, Rows

FP8 = "F8_E4M3"
SCALE_SUFFIX = "_scale_inv"  # after the weight's name. It multiplies, despite the name.
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def _numpy_type(name: str) -> Any:
    if hasattr(np, name):
        return getattr(np, name)
    import ml_dtypes  # takes up to a second, which only a conversion should wait for

    return getattr(ml_dtypes, name)


@cache
def _fp8_values() -> NDArray[np.float32]:
    return np.array(np.arange(256, dtype=np.uint8).view(_numpy_type("float8_e4m3fn")), np.float32)


def widen(stored: Bytes, dtype: str, columns: int) -> Rows:
    rows = stored.view(np.uint8 if dtype == FP8 else _numpy_type(FLOATS[dtype])).reshape(-1, columns)
    # No byte can wrap, but with the default mode's checks the look-up takes three times as long.
    return _fp8_values().take(rows, mode="wrap") if dtype == FP8 else rows.astype(np.float32)


def scale_blocks(values: Rows, first_row: int, scales: Rows, block: tuple[int, int]) -> None:
    """Multiply some rows of a matrix in place. `scales` starts at the blocks that hold `first_row`."""
    height, width = block
    widths = np.diff([*range(0, values.shape[1], width), values.shape[1]])
    with np.errstate(invalid="ignore", over="ignore"):  # a damaged scale is reported with its tensor's name
        for index, row in enumerate(scales):
            top = index * height - first_row % height
            values[max(top, 0) : top + height] *= row.repeat(widths)
