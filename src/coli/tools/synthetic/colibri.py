"""A synthetic GLM-5.2 in the files of colibri's recommended container: int4 in groups of 64."""

import json
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coli.checkpoint.weight_spec import DRAFT_INDEXER, INDEXER, Role, TensorSpec
from coli.models import Family
from coli.models.glm import Glm
from coli.tools.synthetic.noise import random_pieces, root_mean_square, symmetric_int8, uneven
from coli.tools.synthetic.published import whole_tensors
from coli.tools.synthetic.recipe import Recipe
from coli.tools.synthetic.shards import ShardTensor, SyntheticShard, sharded
from coli.utils.errors import ColiError

GROUP = 64


def _symmetric_int4(piece: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Turns each nibble that stands for -8, which colibri's quantiser never gives, into that for 0."""
    not_lowest = (piece & 0x77) + 0x77 | piece  # in the top bit of each nibble
    return np.asarray(piece | ~not_lowest & 0x88, np.uint8)


class _Integers(NamedTuple):
    per_byte: int
    from_noise: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]
    deviation: float


_INT8 = _Integers(1, symmetric_int8, root_mean_square(np.r_[-127:128]))
_INT4 = _Integers(2, _symmetric_int4, root_mean_square(np.r_[-7:8, 0]))


def colibri_shards(family: Family, recipe: Recipe) -> dict[str, SyntheticShard]:
    if family.model_class is not Glm:
        raise ColiError("colibri's containers hold only GLM-5.2. Give its config, or another --layout.")
    spec = family.spec.without([INDEXER, DRAFT_INDEXER])
    of_mtp = {tensor.name for tensor in spec.draft.tensors()} if spec.draft else set()
    files: dict[str, SyntheticShard] = {}
    for stem, is_mtp in (("out", False), ("out-mtp", True)):
        tensors = [tensor for tensor in whole_tensors(spec) if (tensor.name in of_mtp) == is_mtp]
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


def _stored(tensor: TensorSpec, recipe: Recipe) -> list[ShardTensor]:
    if recipe.shaped(tensor):
        return [ShardTensor(tensor.name, "F32", tensor.shape, lambda: [recipe.values(tensor).tobytes()])]
    weights, columns = math.prod(tensor.shape), tensor.shape[-1]
    integers, group = (_INT8, columns) if tensor.role is Role.FRAGILE else (_INT4, GROUP)
    if columns % group:
        raise ColiError(
            f"{tensor.name} has {columns} columns, which colibri can't cut into groups of {GROUP}. "
            f"Give a config whose widths are multiples of {GROUP}, or another --layout."
        )

    def codes() -> Iterator[bytes]:
        for piece in random_pieces(recipe.random(tensor), weights // integers.per_byte):
            yield integers.from_noise(piece).tobytes()

    def scales() -> Iterator[bytes]:
        scale = recipe.deviation(tensor) / integers.deviation
        yield uneven(scale, recipe.random(tensor), weights // group).tobytes()

    return [
        ShardTensor(tensor.name, "U8", (weights // integers.per_byte,), codes),
        ShardTensor(f"{tensor.name}.qs", "F32", (weights // group,), scales),
    ]
