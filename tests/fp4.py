"""MXFP4 and NVFP4 as ml_dtypes decodes them."""

import ml_dtypes
import numpy as np

GROUPS = {"mxfp4": 32, "nvfp4": 16}
_SCALE_TYPES = {"mxfp4": ml_dtypes.float8_e8m0fnu, "nvfp4": ml_dtypes.float8_e4m3fn}


def random_matrix(random, kind, rows, columns):
    """Its codes and scales."""
    low, high = (120, 124) if kind == "mxfp4" else (0, 127)
    codes = random.integers(256, size=(rows, -(-columns // 2)), dtype=np.uint8)
    return codes, random.integers(low, high, (rows, -(-columns // GROUPS[kind])), np.uint8)


def elements(codes):
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    return nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def scale_values(kind, scales):
    return scales.view(_SCALE_TYPES[kind]).astype(np.float32)


def values(kind, codes, scales, factor=1):
    spread = scale_values(kind, scales).repeat(GROUPS[kind], 1)[:, : 2 * codes.shape[1]]
    return elements(codes) * spread * np.float32(factor)
