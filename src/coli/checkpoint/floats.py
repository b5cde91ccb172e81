"""The number formats of published weights, as float32."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from coli.kernels.jit import Bytes, Rows

FP8 = "F8_E4M3"
SCALE_SUFFIX = "_scale_inv"  # after the weight's name. It multiplies, despite the name.
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "uint16"}


@cache
def _fp8_values() -> NDArray[np.float32]:
    import ml_dtypes  # takes up to a second, which only FP8 should wait for

    return np.array(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn), np.float32)


def widen(stored: Bytes, dtype: str, columns: int) -> Rows:
    if dtype == FP8:
        # No byte can wrap, but with the default mode's checks the look-up takes three times as long.
        return _fp8_values().take(stored.reshape(-1, columns), mode="wrap")
    rows = stored.view(FLOATS[dtype]).reshape(-1, columns)
    if dtype == "BF16":  # the upper half of a float32
        return np.asarray(np.left_shift(rows, 16, dtype=np.uint32)).view(np.float32)
    return rows.astype(np.float32)


def scale_blocks(values: Rows, first_row: int, scales: Rows, block: tuple[int, int]) -> None:
    """Multiply some rows of a matrix in place. `scales` starts at the blocks that hold `first_row`."""
    height, width = block
    widths = np.diff([*range(0, values.shape[1], width), values.shape[1]])
    with np.errstate(invalid="ignore", over="ignore"):  # a damaged scale is reported with its tensor's name
        for index, row in enumerate(scales):
            top = index * height - first_row % height
            values[max(top, 0) : top + height] *= row.repeat(widths)
