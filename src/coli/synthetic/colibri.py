"""A synthetic GLM-5.2 in the files of colibri's recommended container: int4 in groups of 64."""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from coli.checkpoint.table import DRAFT_INDEXER, INDEXER, Role, Tensor
from coli.errors import ColiError
from coli.models import Family
from coli.models.glm import Glm
from coli.synthetic.noise import random_pieces, root_mean_square, uneven
from coli.synthetic.published import whole_tensors
from coli.synthetic.recipe import Recipe
from coli.synthetic.shards import Shard, Stored, sharded

GROUP = 64


class _Integers(NamedTuple):
    """colibri's quantiser never gives the lowest value, so `codes` turns it into 0 in each random byte."""

    per_byte: int
    codes: bytes
    deviation: float


_INT8 = _Integers(1, bytes(n * (n != 128) for n in range(256)), root_mean_square(np.r_[-127:128, 0]))
_INT4 = _Integers(
    2, bytes((n >> 4 or 8) << 4 | (n & 15 or 8) for n in range(256)), root_mean_square(np.r_[-7:8, 0])
)


def colibri_shards(family: Family, recipe: Recipe) -> dict[str, Shard]:
    if family.model_class is not Glm:
        raise ColiError("colibri's containers hold only GLM-5.2. Give its config, or another --layout.")
    table = family.table.without([INDEXER, DRAFT_INDEXER])
    of_draft = {tensor.name for tensor in table.draft.tensors()} if table.draft else set()
    files: dict[str, Shard] = {}
    for stem, drafting in (("out", False), ("out-mtp", True)):
        tensors = [tensor for tensor in whole_tensors(table) if (tensor.name in of_draft) == drafting]
        if tensors:
            shards = sharded([_stored(tensor, recipe) for tensor in tensors])
            files |= {f"{stem}-{n:05}.safetensors": shard for n, shard in enumerate(shards)}
    return files


def without_template(small: dict[str, bytes]) -> dict[str, bytes]:
    """The small files that colibri's converter keeps."""
    kept = {name: content for name, content in small.items() if not name.startswith("chat_template")}
    if content := kept.get(name := "tokenizer_config.json"):
        kept[name] = json.dumps(
            {k: v for k, v in json.loads(content).items() if k != "chat_template"}
        ).encode()
    return kept


def _stored(tensor: Tensor, recipe: Recipe) -> list[Stored]:
    if recipe.shaped(tensor):
        return [Stored(tensor.name, "F32", tensor.shape, lambda: [recipe.values(tensor).tobytes()])]
    weights, columns = math.prod(tensor.shape), tensor.shape[-1]
    integers, group = (_INT8, columns) if tensor.role is Role.FRAGILE else (_INT4, GROUP)
    if columns % group:
        raise ColiError(
            f"{tensor.name} has {columns} columns, which colibri can't cut into groups of {GROUP}. "
            f"Give a config whose widths are multiples of {GROUP}, or another --layout."
        )

    def codes() -> Iterator[bytes]:
        for piece in random_pieces(recipe.random(tensor), weights // integers.per_byte):
            yield piece.tobytes().translate(integers.codes)

    def scales() -> Iterator[bytes]:
        scale = recipe.deviation(tensor) / integers.deviation
        yield uneven(scale, recipe.random(tensor), weights // group).tobytes()

    return [
        Stored(tensor.name, "U8", (weights // integers.per_byte,), codes),
        Stored(f"{tensor.name}.qs", "F32", (weights // group,), scales),
    ]
