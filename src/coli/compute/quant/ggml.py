"""GGUF's types of tensor, and their rearrangement into tiles. No value changes."""

from dataclasses import dataclass

import numpy as np

from coli.compute.cpu.jit import Bytes, Rows
from coli.compute.encodings import F32, TILE, Encoding


@dataclass(frozen=True)
class GgmlType:
    id: int
    name: str
    block_columns: int
    block_bytes: int
    encoding: Encoding

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_columns * self.block_bytes


TYPES = {
    kind.id: kind
    for kind in (GgmlType(0, "F32", 1, 4, F32), GgmlType(8, "Q8_0", 32, 34, Encoding("Q8_0", 8, 32)))
}
BY_NAME = {kind.name: kind for kind in TYPES.values()}

_RETIRED = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
_RETIRED |= {36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}
_UNREAD = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"}
_UNREAD |= {34: "TQ1_0", 35: "TQ2_0"}
# Runs of ids, by their first.
_IK_RUNS = {
    97: "Q8_0_X4 Q8_1_X4 Q8_2_X4",
    133: "Q6_0 IQ1_BN IQ2_BN Q8_K64 IQ2_K IQ3_K IQ4_K IQ5_K IQ6_K",
    144: "IQ4_KS IQ2_KS IQ4_KSS Q8_K16 Q8_K32 Q8_KR8 Q8_K128 Q8_KV IQ5_KS IQ2_KT IQ3_KT IQ4_KT IQ3_KS",
    157: "IQ2_KL IQ1_KT",
    202: "Q4_0_R8",
    206: "Q5_0_R4",
    208: "Q8_0_R8",
    210: "Q2_K_R4 Q3_K_R4 Q4_K_R4 Q5_K_R4 Q6_K_R4",
    216: "IQ2_XXS_R4 IQ2_XS_R4 IQ3_XXS_R4 IQ1_S_R4 IQ4_NL_R4 IQ3_S_R4 IQ2_S_R4 IQ4_XS_R8",
    229: "IQ1_M_R4 BF16_R16",
    233: "Q6_0_R4",
    335: "IQ2_BN_R4",
    337: "IQ2_K_R4 IQ3_K_R4 IQ4_K_R4 IQ5_K_R4",
    344: "IQ4_KS_R4",
    352: "IQ5_KS_R4",
    397: "Q8_K_R16 Q8_KV_R8 Q8_K_R8",
}
_IK = {number: name for first, run in _IK_RUNS.items() for number, name in enumerate(run.split(), first)}


def type_name(number: int) -> str:
    """What to call any id in a message, whether coli reads it or not."""
    if number in TYPES:
        return TYPES[number].name
    if number in _IK:
        return f"{_IK[number]} (which only ik_llama.cpp reads)"
    if number in _RETIRED:
        return f"{_RETIRED[number]} (which llama.cpp has dropped)"
    return _UNREAD.get(number, f"{number} (which is none of llama.cpp's)")


def repack(rows: Bytes, kind: GgmlType, columns: int, out: Bytes | None = None) -> Bytes:
    """The tiles of `rows` [n, row bytes]. It all runs on the calling thread, which may be a reader's."""
    encoding = kind.encoding
    tiles, groups, block = encoding.tiled_shape(len(rows), columns)
    out = np.empty(tiles * groups * block, np.uint8) if out is None else out[: tiles * groups * block]
    whole = np.zeros((tiles * TILE, kind.row_bytes(groups * encoding.group)), np.uint8)
    whole[: len(rows), : rows.shape[1]] = rows
    codes, target = whole.reshape(tiles, TILE, groups, -1), out.reshape(tiles, groups, block)
    if encoding.quantized:
        encoding.scales(target)[:] = codes[..., :2].view(np.float16)[..., 0].swapaxes(1, 2)
        codes = codes[..., 2:].reshape(tiles, TILE, groups, -1, 4, 2).swapaxes(4, 5)
    words = codes.reshape(tiles, TILE, groups, -1, 4).transpose(0, 2, 3, 1, 4)
    target[..., : encoding.code_bytes] = words.reshape(tiles, groups, -1)
    return out


def dequantize(rows: Bytes, kind: GgmlType, columns: int) -> Rows:
    """The values of `rows` [n, row bytes]."""
    tiles = repack(rows, kind, columns).reshape(kind.encoding.tiled_shape(len(rows), columns))
    return np.ascontiguousarray(kind.encoding.decode_rows(tiles, np.arange(len(rows)))[:, :columns])
