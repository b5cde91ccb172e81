"""A synthetic checkpoint in its maker's files: BF16, or FP8 with a scale for each block."""

import json
import math
from collections.abc import Iterator
from functools import cache
from statistics import NormalDist
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from coli.checkpoint.table import Table, Tensor
from coli.errors import ColiError
from coli.synthetic.noise import random_pieces, uneven
from coli.synthetic.recipe import Recipe
from coli.synthetic.shards import Shard, Stored, sharded

FP8, BLOCK = "F8_E4M3", 128
_FP8_DEVIATION = 150.0  # the largest of 256 normal quantiles is then the type's largest value, 448


def published_shards(table: Table, recipe: Recipe, config: dict[str, Any]) -> dict[str, Shard]:
    quantization = config.get("quantization_config") or {}
    if isinstance(quantization, dict) and quantization.get("weight_block_size", [BLOCK] * 2) != [BLOCK] * 2:
        raise ColiError(
            f"config.json has a weight_block_size other than [{BLOCK}, {BLOCK}], which coli doesn't write. "
            "Remove its quantization_config to get BF16."
        )
    shards = sharded([_stored(tensor, recipe, bool(quantization)) for tensor in whole_tensors(table)])
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}


def whole_tensors(table: Table) -> list[Tensor]:
    """The table's entries, with the parts of a published tensor joined."""
    whole = {t.name: Tensor(t.name, t.shape, t.role, published=t.published) for t in table.tensors()}
    return list(whole.values())


def index_of(shards: dict[str, Shard]) -> bytes:
    size = sum(tensor.size for shard in shards.values() for tensor in shard.tensors)
    files = {tensor.name: file for file, shard in shards.items() for tensor in shard.tensors}
    index = {"metadata": {"total_size": size}, "weight_map": files}
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"


def _stored(tensor: Tensor, recipe: Recipe, has_fp8: bool) -> list[Stored]:
    name, shape = tensor.name, tensor.shape
    dtype = "BF16" if tensor.published == FP8 and not has_fp8 else tensor.published
    if recipe.shaped(tensor):
        kind = np.float32 if dtype == "F32" else ml_dtypes.bfloat16
        return [Stored(name, dtype, shape, lambda: [recipe.values(tensor).astype(kind).tobytes()])]
    if dtype != FP8:
        return [Stored(name, dtype, shape, lambda: _bf16(tensor, recipe))]
    blocks = tuple(-(-length // BLOCK) for length in shape)

    def scales() -> Iterator[bytes]:
        scale = recipe.deviation(tensor) / _FP8_DEVIATION
        yield uneven(scale, recipe.random(tensor), math.prod(blocks)).tobytes()

    return [
        Stored(name, FP8, shape, lambda: _fp8(tensor, recipe)),
        Stored(f"{name}_scale_inv", "F32", blocks, scales),
    ]


@cache
def _normal_quantiles(count: int) -> NDArray[np.float32]:
    """A random index into these is a normal variate, at a fraction of the usual cost."""
    return np.array([NormalDist().inv_cdf((n + 0.5) / count) for n in range(count)], np.float32)


def _bf16(tensor: Tensor, recipe: Recipe) -> Iterator[bytes]:
    choices = (_normal_quantiles(2**16) * recipe.deviation(tensor)).astype(ml_dtypes.bfloat16).view(np.uint16)
    for piece in random_pieces(recipe.random(tensor), 2 * math.prod(tensor.shape), unit=2):
        yield choices.take(piece.view(np.uint16)).tobytes()


def _fp8(tensor: Tensor, recipe: Recipe) -> Iterator[bytes]:
    choices = (_normal_quantiles(2**8) * _FP8_DEVIATION).astype(ml_dtypes.float8_e4m3fn).tobytes()
    for piece in random_pieces(recipe.random(tensor), math.prod(tensor.shape)):
        yield piece.tobytes().translate(choices)
