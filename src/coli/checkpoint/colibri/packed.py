"""One tensor in colibri's files: its encoding, told by byte counts, and its way into tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from coli.checkpoint.layout import Part
from coli.checkpoint.store import BufferedDisk, Extent
from coli.checkpoint.weight_spec import Role, TensorSpec
from coli.compute.cpu.jit import Bytes, Rows
from coli.compute.encodings import F32, TILE, Encoding
from coli.compute.quant.quantize import quantize
from coli.compute.quant.retile import retile
from coli.utils.errors import ColiError

SCALES = ".qs"
BAND_BYTES = 8_000_000  # read at once
_GROUPS = (16, 32, 48, 64, 96, 128, 192, 256)


class Found(NamedTuple):
    dtype: str
    extent: Extent


@cache
def _encoding(bits: int, span: int | None) -> Encoding:
    """For a scale every `span` columns, or every row. Tiles repeat a scale that outlasts their group."""
    codebook = tuple(range(-(2**bits) // 2, 2**bits // 2)) if bits < 8 else ()
    return Encoding(f"int{bits}-{f'g{span}' if span else 'row'}", bits, math.gcd(span or 64, 64), codebook, 4)


@dataclass(frozen=True, slots=True)
class Packed:
    codes: Extent
    scales: Extent | None  # None for plain floats
    rows: int
    encoding: Encoding

    @classmethod
    def identify(cls, tensor: TensorSpec, codes: Found, scales: Found | None) -> "Packed":
        rows, columns = math.prod(tensor.shape[:-1]), tensor.shape[-1]
        size = codes.extent.size
        if not scales and codes.dtype == "F32" and size == 4 * rows * columns:
            return cls(codes.extent, None, rows, F32)
        if scales and tensor.role is not Role.VECTOR and (codes.dtype, scales.dtype) == ("U8", "F32"):
            widths = [bits for bits in (8, 4, 2) if 8 * size == rows * columns * bits]
            spans = {
                4 * rows * columns // span: span for span in _GROUPS if widths == [4] and columns % span == 0
            }
            if widths and (scales.extent.size == 4 * rows or scales.extent.size in spans):
                span = None if scales.extent.size == 4 * rows else spans[scales.extent.size]
                return cls(codes.extent, scales.extent, rows, _encoding(widths[0], span))
        beside = f"{scales.extent.size:,} bytes of {scales.dtype} scales" if scales else "no scales"
        raise ColiError(
            f"{tensor.name} in {codes.extent.path} has {size:,} bytes of {codes.dtype} and {beside}, "
            f"which for the config's shape {list(tensor.shape)} is none of float32, int8, int4 and int2. "
            "Check that config.json belongs to these weights; for another encoding, "
            "give coli the original model."
        )

    @property
    def disk_bytes(self) -> int:
        return self.codes.size + (self.scales.size if self.scales else 0)

    def pieces(self, disk: BufferedDisk, part: Part, out: Bytes | None = None) -> Iterator[Bytes]:
        """The part's bytes, a band of rows at a time. With `out`, they are written there."""
        rows, heads = part.tensor.rows, part.tensor.heads
        unit = len(rows) // heads.count if heads else TILE
        step = max(1, BAND_BYTES * self.rows // (self.codes.size * unit)) * unit
        for first in range(0, len(rows), step):
            band = rows[first : first + step]
            for piece in self._by_head(disk, part, band) if heads else [self.tiles(disk, part, band, out)]:
                if out is not None:
                    if not np.may_share_memory(piece, out):
                        out[: len(piece)] = piece
                    out = out[len(piece) :]
                yield piece

    def tiles(self, disk: BufferedDisk, part: Part, rows: range, out: Bytes | None = None) -> Bytes:
        codes, scales = self._read(disk, rows)
        if scales is not None:
            return retile(codes, scales, part.tensor.shape[-1], part.encoding, out)
        return quantize(codes.copy().view(np.float32), F32) if part.tiled else codes.reshape(-1)

    def _by_head(self, disk: BufferedDisk, part: Part, band: range) -> Iterator[Bytes]:
        assert part.tensor.heads
        heads, columns = part.tensor.heads, part.tensor.shape[-1]
        single = replace(part.tensor, heads=replace(heads, count=1))
        (codes, scales), share = self._read(disk, band), self.rows // heads.count
        for first in range(0, len(band), share):
            own = slice(first, first + share)
            if scales is None:
                yield quantize(single.arrange(codes[own].copy().view(np.float32)), part.encoding)
            elif heads.transposed:  # its groups would run across the rows, so it is quantised anew
                yield quantize(single.arrange(self._values(codes[own], scales[own])), part.encoding)
            else:
                yield retile(single.arrange(codes[own]), single.arrange(scales[own]), columns, part.encoding)

    def _values(self, codes: Bytes, scales: Rows) -> Rows:
        grouped = _byte_values(self.encoding.bits).take(codes, axis=0).reshape(*scales.shape, -1)
        values: Rows = (grouped * scales[..., None]).reshape(len(codes), -1)
        return values

    def _read(self, disk: BufferedDisk, rows: range) -> tuple[Bytes, Rows | None]:
        def band(whole: Extent) -> Bytes:
            size = whole.size // self.rows
            extent = Extent(whole.path, whole.start + rows.start * size, len(rows) * size)
            return disk.borrow(extent).reshape(-1, size)

        scales = band(self.scales).copy().view(np.float32) if self.scales else None
        return band(self.codes), scales


@cache
def _byte_values(bits: int) -> Rows:
    """The integers that each byte holds."""
    byte = np.arange(256)[:, None]
    values = (
        byte.astype(np.int8) if bits == 8 else (byte >> np.arange(0, 8, bits) & 2**bits - 1) - 2**bits // 2
    )
    return values.astype(np.float32)
