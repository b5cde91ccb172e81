"""One tensor as a published checkpoint holds it. Its stored names and types tell what it is."""

import math
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coli.checkpoint.companions import CONFIG
from coli.checkpoint.floats import FLOATS, INTEGERS, scale_blocks, widen, widen_fp4
from coli.checkpoint.precision import KEPT
from coli.checkpoint.safetensors import ITEM_BYTES
from coli.checkpoint.shards import Span
from coli.checkpoint.spellings import SPELLINGS, Spelling, spelled
from coli.checkpoint.table import FP8, Maker, Role, Tensor
from coli.errors import ColiError
from coli.kernels.jit import Bytes, Rows

SAME_MODEL = f"Check that the weights and {CONFIG} are whole and come from the same model."
_OTHER_RELEASE = "Use the model's original release, in MXFP4, NVFP4, FP8 with block scales, BF16, F16 or F32."


class Place(NamedTuple):
    name: str
    file: str
    start: int
    dtype: str
    shape: tuple[int, ...]

    def span(self, first: int, last: int) -> Span:
        row_bytes = self.shape[-1] * ITEM_BYTES[self.dtype]
        return Span(self.file, self.start + first * row_bytes, self.start + (last + 1) * row_bytes)


def covering(rows: range) -> range:
    """With the rows that these take turns with, which are read along with them."""
    first = rows.start - rows.start % rows.step
    return range(first, first + len(rows) * rows.step)


def own_rows(content: NDArray[Any], rows: range) -> NDArray[Any]:
    """Of the content of `covering(rows)`."""
    return content.reshape(len(rows), rows.step, -1)[:, rows.start % rows.step]


class Held(NamedTuple):
    tensor: Tensor
    codes: Place
    spelling: Spelling | None = None  # None for plain numbers
    scales: Place | None = None
    factor: Place | None = None
    block: tuple[int, int] = (1, 1)  # the rows and columns that share a scale

    @property
    def kind(self) -> str:
        return self.spelling.kind if self.spelling else self.codes.dtype

    @property
    def names(self) -> list[str]:
        """Of all that the checkpoint may hold for it."""
        unneeded = self.spelling.unneeded if self.spelling else ()
        needed = [place.name for place in (self.codes, self.scales, self.factor) if place]
        return needed + [spelled(name, self.tensor.name) for name, _, _ in unneeded]

    def spans(self, rows: range) -> list[Span]:
        """Of the codes, and any scales and factor. The rows must lie in one matrix of a stack."""
        whole = covering(rows)
        spans = [self.codes.span(whole.start, whole[-1])]
        if self.scales:
            spans.append(self.scales.span(whole.start // self.block[0], whole[-1] // self.block[0]))
        if self.factor:
            start = self.factor.start + 4 * (rows.start // self.tensor.shape[-2])
            spans.append(Span(self.factor.file, start, start + 4))
        return spans

    def packed(self, rows: range, contents: list[Bytes]) -> tuple[Bytes, Bytes, float]:
        """The codes, scales and factor of FP4, from the contents of `spans`."""
        factor = float(contents[2].view(np.float32)[0]) if self.factor else 1.0
        return own_rows(contents[0], rows), own_rows(contents[1], rows), factor

    def values(self, rows: range, contents: list[Bytes]) -> Rows:
        columns = self.tensor.shape[-1]
        if encoding := KEPT.get(self.kind):
            return widen_fp4(*self.packed(rows, contents), columns, encoding)
        if not self.scales:
            return widen(np.ascontiguousarray(own_rows(contents[0], rows)), self.kind, columns)
        values = widen(contents[0], self.kind, columns)
        scales = widen(contents[1], self.scales.dtype, self.scales.shape[-1])
        scale_blocks(values, covering(rows).start, scales, self.block)
        return np.ascontiguousarray(own_rows(values, rows))


@cache
def _possible(dtype: str, under_own_name: bool, maker: Maker) -> list[Spelling]:
    fitting = (s for s in SPELLINGS if s.code_type == dtype and (s.codes == "{0}") == under_own_name)
    return sorted(fitting, key=lambda spelling: spelling.maker is not maker)


def identify(
    tensor: Tensor, find: Callable[[str], Place | None], source: str, block: tuple[int, int], maker: Maker
) -> Held:
    """`block` is FP8's, and `source` is the checkpoint's name. The `maker`'s names are tried first."""
    name, shape = tensor.name, tensor.shape

    def checked(place: Place, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Place:
        where = f"{place.name} in {source}/{place.file}"
        if place.dtype not in dtypes:
            raise ColiError(
                f"{where} is stored as {place.dtype}, which coli doesn't decode for this tensor. "
                f"{_OTHER_RELEASE}"
            )
        if place.shape not in shapes:
            raise ColiError(f"{where} has shape {list(place.shape)}, not {list(shapes[0])}. {SAME_MODEL}")
        return place

    def lacking(codes: Place, pattern: str) -> ColiError:
        return ColiError(
            f"{codes.name} in {source}/{codes.file} is stored as {codes.dtype}, but its scales, "
            f"{spelled(pattern, name)}, are missing. {_OTHER_RELEASE}"
        )

    codes = find(name) or find(f"{name}_packed")
    if not codes:
        raise ColiError(f"{source} lacks the tensor {name}. {SAME_MODEL}")
    possible = _possible(codes.dtype, codes.name == name, maker)
    if not possible or tensor.role is Role.VECTOR or (len(shape) > 2 and tensor.role is not Role.EXPERT):
        plain = INTEGERS | FLOATS if tensor.published in INTEGERS else FLOATS
        return Held(tensor, checked(codes, plain if codes.name == name else (), shape))
    for spelling in possible:
        if scales := find(spelled(spelling.scales, name)):
            break
    else:
        raise lacking(codes, possible[0].scales)
    *stack, columns = shape
    if spelling.kind == FP8:
        checked(codes, [FP8] if len(shape) == 2 else (), shape)
        checked(scales, spelling.scale_types, (-(-stack[0] // block[0]), -(-columns // block[1])))
        return Held(tensor, codes, spelling, scales, None, block)
    group, factor = KEPT[spelling.kind].group, None
    checked(codes, [codes.dtype], (*stack, -(-columns // 2)))
    checked(scales, spelling.scale_types, (*stack, -(-columns // group)))
    if spelling.factor:
        if not (factor := find(spelled(spelling.factor, name))):
            raise lacking(codes, spelling.factor)
        checked(factor, ["F32"], shape[:-2], (math.prod(shape[:-2]),))
    return Held(tensor, codes, spelling, scales, factor, (1, group))
