"""GGUF's types of tensor, and their rearrangement into tiles. No value changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from coli.compute.cpu.intrinsics import address_of, call
from coli.compute.cpu.isa import INTS, STREAMED, filled
from coli.compute.cpu.jit import ByteRows, Bytes, IntRows, Ints, Rows, kernel
from coli.compute.encodings import E4M3, F32, GGUF_ENCODINGS, TILE, Encoding
from coli.compute.grids import RUNS, Grid
from coli.compute.quant.ggml_blocks import BLOCKS, Block
from coli.compute.quant.transpose import ZERO, Moves, Positions, Transposer, Vector, in_quads, vectors_from


@dataclass(frozen=True)
class GgmlType:
    id: int
    name: str
    block_columns: int
    block_bytes: int
    encoding: Encoding

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_columns * self.block_bytes


I32 = GgmlType(26, "I32", 1, 4, F32)  # for tables of ids, which coli holds as floats
TYPES = {I32.id: I32} | {
    block.id: GgmlType(block.id, name, block.columns, block.size, GGUF_ENCODINGS[name])
    for name, block in BLOCKS.items()
}
BY_NAME = {kind.name: kind for kind in TYPES.values()}

_RETIRED = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
_RETIRED |= {36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}
_UNREAD = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 27: "I64", 28: "F64"}
_UNREAD |= {34: "TQ1_0", 35: "TQ2_0", 41: "Q1_0"}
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


def repack(rows: Bytes, kind: GgmlType, columns: int, out: Bytes | None = None, factor: float = 1.0) -> Bytes:
    """The tiles of `rows` [n, row bytes], which may lie apart. An encoding that has a factor ends with it.

    It all runs on the calling thread, which may be a reader's.
    """
    encoding, size = kind.encoding, kind.encoding.size(len(rows), columns)
    out = np.empty(size, np.uint8) if out is None else out[:size]
    whole = rows.shape[1:] == (kind.row_bytes(columns),) and not columns % kind.block_columns
    if not (whole and rows.itemsize == 1 and len(out) == size):
        raise ValueError(
            f"rows {rows.shape} aren't {columns} columns of {kind.name} that fit {len(out)} bytes"
        )
    if kind.id == I32.id:
        return repack(dequantize(rows, kind, columns).view(np.uint8), BY_NAME["F32"], columns, out)
    end, blocks = size - encoding.factor_bytes, -(-columns // max(encoding.group, kind.block_columns))
    _transposer(kind.name)([rows], blocks, out[:end])
    if end < size:
        out[end:].view(np.float32)[:] = factor
    return out


class Rearrangement(NamedTuple):
    """Of a matrix that fills whole tiles, which begin at byte `target` of a record."""

    kind: GgmlType
    rows: int
    columns: int
    target: int


class Repacker:
    """`repack` for several matrices, in one call."""

    def __init__(self, matrices: Sequence[Rearrangement]) -> None:
        self._run = _repack_each.run
        self._jobs = np.array(
            [
                (
                    _transposer(kind.name).routine.address,
                    rows // TILE,
                    columns // max(kind.encoding.group, kind.block_columns),
                    kind.row_bytes(columns),
                    target,
                    target + kind.encoding.size(rows, columns),
                )
                for kind, rows, columns, target in matrices
            ]
        )

    def __call__(self, blocks: Bytes, starts: Ints, record: Bytes) -> None:
        """Each matrix lies in a row of `blocks`, from its start on."""
        if not self._run(self._jobs, blocks, starts, record):
            raise ValueError(f"{blocks.shape} bytes can't be repacked into these {len(record)}")


@kernel
def _repack_each(jobs: IntRows, sources: ByteRows, starts: Ints, out: Bytes) -> bool:
    if not len(jobs) == len(sources) == len(starts):
        return False
    for n in range(len(jobs)):
        routine, tiles, blocks, stride, first, stop = jobs[n]
        target = address_of(out) + first
        if stop > len(out) or target % STREAMED or starts[n] + TILE * tiles * stride > sources.shape[1]:
            return False
        call(routine, (tiles, blocks, 1, target, address_of(sources[n]) + starts[n], stride))
    return True


def dequantize(rows: Bytes, kind: GgmlType, columns: int) -> Rows:
    """The values of `rows` [n, row bytes]."""
    if kind.encoding == F32:  # most vectors, of which a tile would be nearly all padding
        return rows.copy().view(np.int32 if kind == I32 else np.float32).astype(np.float32, copy=False)
    shape = kind.encoding.tiled_shape(len(rows), columns)
    tiles = repack(rows, kind, columns)[: np.prod(shape)].reshape(shape)
    return np.ascontiguousarray(kind.encoding.decode_rows(tiles, np.arange(len(rows)))[:, :columns])


@cache
def _transposer(name: str) -> Transposer:
    block, encoding = BLOCKS[name], GGUF_ENCODINGS[name]
    if block.scales is None:  # floats, whose words stay as they are
        words = np.arange(encoding.group * encoding.bits).reshape(-1, 32)
        return Transposer(
            Moves(encoding.group * block.size, encoding.block_bytes, (*vectors_from(0, words),))
        )
    vectors, groups = list[Vector](), len(block.scales)
    for group, codes in enumerate(np.split(block.codes, groups)):
        start = group * encoding.block_bytes
        if block.sub_scales is not None:
            vectors += vectors_from(start, in_quads(block.sub_scales))
        if encoding.grid:
            vectors += _grid_vectors(start + encoding.sub_scale_bytes, block, encoding.grid)
        else:
            vectors += vectors_from(start + encoding.sub_scale_bytes, in_quads(codes))
        scales = (
            block.scales[group, None] if block.minimum is None else np.vstack([block.scales, block.minimum])
        )
        mend = _without_nan if encoding.byte_scales == E4M3 else None
        vectors += vectors_from(start + encoding.scales_start, scales, mend)
    return Transposer(Moves(block.size, groups * encoding.block_bytes, tuple(vectors)))


def _grid_vectors(start: int, block: Block, grid: Grid) -> list[Vector]:
    """In the order that `grids.py` describes."""

    def by_run(bits: Positions) -> Positions:
        return bits.reshape(RUNS, len(bits) // RUNS, bits.shape[1]).T.reshape(-1, 32)

    assert block.signs is not None
    indices = vectors_from(start, np.vstack([block.codes[:, :8].reshape(-1, 32), by_run(block.codes[:, 8:])]))
    if grid.shifted:
        return indices + vectors_from(indices[-1].stop, by_run(block.signs))
    signs = np.pad(block.signs, [(0, 0), (0, 8 - block.signs.shape[1])], constant_values=ZERO)
    words = signs.reshape(RUNS, 4, 8).swapaxes(1, 2).reshape(RUNS, 32)
    return indices + vectors_from(indices[-1].stop, words, _with_parity if ZERO in signs else None)


def _with_parity(b: ir.IRBuilder, signs: ir.Value) -> ir.Value:
    """Of eight weights an even number are negative, so a file leaves out the last sign."""
    parity = signs
    for shift in (16, 8, 4):
        parity = b.xor(parity, b.shl(parity, filled(INTS, shift)))
    return b.or_(signs, b.and_(parity, filled(INTS, 0xF0000000)))


def _without_nan(b: ir.IRBuilder, scales: ir.Value) -> ir.Value:
    """To ggml, E4M3's positive NaN is zero, and its sign means nothing."""
    is_nan = b.icmp_unsigned("==", scales, filled(INTS, 0x7F))
    return b.select(is_nan, INTS(None), b.and_(scales, filled(INTS, 0x7F)))
