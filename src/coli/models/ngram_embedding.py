"""Qwen's per-layer embedding (PLE): rows of a table, chosen by hashing a token's n-grams, join the streams.

A family adds `with_ngram_table` to its layers, calls `read_ngrams_ahead` as it embeds the tokens, and
`add_ngrams` at the start of each layer.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, count, islice
from typing import Any, NamedTuple

import numpy as np

from coli.checkpoint.weight_spec import FP8, LayerSpec, Role, TableSpec
from coli.compute.cpu.history import MOST_TAPS
from coli.compute.cpu.jit import IntRows
from coli.compute.cpu.lookup import NO_TOKEN
from coli.compute.graph.builder import Graph, Tensor
from coli.compute.graph.ops.lookup import Lookup, RequestRows, recent_tokens
from coli.compute.graph.ops.recurrent import convolve
from coli.compute.graph.ops.rowwise import clip, concat, rms_norm, sigmoid, sqrt
from coli.compute.graph.ops.streams import alignments
from coli.models.config import Config, LongInts, MayBeZero, bad_config
from coli.models.tensors import Scope
from coli.models.weights import Layer

MAX_NGRAM_SIZE, MAX_HEADS, MAX_SHARDS = 8, 256, 4096  # heads are counted through all layers
_SEEDS_APART = 10007  # of two layers
_LEAST_SCORE, _LARGEST_FLOAT = 1e-6, 3e38


@dataclass(frozen=True, kw_only=True)
class NgramConfig(Config):
    ple_layer_ids: list[int] = field(default_factory=list)  # counted from 1
    ple_embed_dim: int | None = None
    ple_conv_kernel_size: int = 4
    ngram_size: int = 3
    heads_per_ngram: int = 8
    ngram_vocab_size_base: int = 20_000_000
    make_ngram_vocab_size_divisible_by: int = 128
    split_ngram_parts: int = 512
    seed: MayBeZero = 1234
    # A GGUF states these two. A config.json implies them, by its seed and its first eos_token_id.
    ngram_multipliers: LongInts | None = None
    ngram_eos_token_id: MayBeZero | None = None

    @classmethod
    def normalise(cls, content: dict[str, Any]) -> dict[str, Any]:
        content = super().normalise(content)
        eos = content.get("eos_token_id")
        first = eos[0] if eos and isinstance(eos, list) else eos
        return {"ngram_eos_token_id": first} | content if content.get("ple_layer_ids") else content

    @staticmethod
    def cut_ngrams(content: dict[str, Any], layers: int) -> dict[str, Any]:
        """Of the object that holds these keys."""
        ids = content.get("ple_layer_ids")
        return content | {"ple_layer_ids": [each for each in ids if each <= layers]} if ids else content

    def check(self) -> None:
        super().check()
        if not (layers := self.ngram_layers):
            return
        if layers[0] < 0 or layers[-1] >= self.num_hidden_layers:
            raise bad_config(f"has ple_layer_ids that are not from 1 to {self.num_hidden_layers}")
        if not 2 <= self.ngram_size <= MAX_NGRAM_SIZE:
            raise bad_config(f"has an ngram_size of {self.ngram_size}, and not from 2 to {MAX_NGRAM_SIZE}")
        if len(layers) * self.ngram_heads > MAX_HEADS or self.split_ngram_parts > MAX_SHARDS:
            raise bad_config(f"is over the limit of {MAX_HEADS} n-gram heads, or of {MAX_SHARDS:,} shards")
        if self.ple_conv_kernel_size > MOST_TAPS:
            raise bad_config(f"has a ple_conv_kernel_size over the limit of {MOST_TAPS}")
        if self.ngram_width % self.ngram_heads:
            raise bad_config(f"has a ple_embed_dim that its {self.ngram_heads} n-gram heads can't share")
        if self.ngram_eos_token_id is None:
            raise bad_config("lacks eos_token_id, at which n-grams end")
        if self.ngram_multipliers is not None and len(self.ngram_multipliers) != self.ngram_size:
            raise bad_config(f"lacks a multiplier for each of an n-gram's {self.ngram_size} tokens")

    @property
    def ngram_layers(self) -> list[int]:
        return sorted({number - 1 for number in self.ple_layer_ids})

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def ngram_width(self) -> int:
        """Of all heads' rows together."""
        return self.ple_embed_dim or self.hidden_size

    def ngram_hash(self, layer: int) -> "NgramHash":
        index, heads = self.ngram_layers.index(layer), self.ngram_heads
        sizes = primes_from(self.ngram_vocab_size_base, (index + 1) * heads)[-heads:]
        seed = self.seed + _SEEDS_APART * index
        multipliers = self.ngram_multipliers or multipliers_of(seed, self.ngram_size, self.vocab_size)
        return NgramHash(tuple(multipliers), sizes, self.ngram_eos_token_id or 0)


@cache
def primes_from(least: int, number: int) -> tuple[int, ...]:
    primes = (n for n in count(max(least, 2)) if (n % np.arange(2, math.isqrt(n) + 1)).all())
    return tuple(islice(primes, number))


def multipliers_of(seed: int, number: int, vocabulary: int) -> list[int]:
    """Odd, and so small that no product with a token overflows. They are SplitMix64's, after its first."""
    states = np.arange(2, number + 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        states = (states ^ states >> np.uint64(shift)) * np.uint64(factor)
    return [2 * (state % max(1, (2**63 - 1) // vocabulary // 2)) + 1 for state in states.tolist()]


class NgramHash(NamedTuple):
    multipliers: tuple[int, ...]  # for a token, and then for ever earlier ones
    sizes: tuple[int, ...]  # each head's rows of the table: first the bigrams', then the trigrams'
    eos: int

    @property
    def offsets(self) -> tuple[int, ...]:
        return 0, *accumulate(self.sizes[:-1])

    def row_ids(self, tokens: IntRows) -> IntRows:
        """From `recent_tokens`, [rows, heads]. What came before an EOS or the start counts as EOS."""
        ended = np.logical_or.accumulate((tokens[:, 1:] == self.eos) | (tokens[:, 1:] == NO_TOKEN), axis=1)
        tokens = np.hstack([tokens[:, :1], np.where(ended, self.eos, tokens[:, 1:])])
        products = tokens.astype(np.uint64) * np.array(self.multipliers, np.uint64)
        hashes = np.bitwise_xor.accumulate(products, axis=1)[:, 1:]
        by_head = hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1) % np.array(self.sizes, np.uint64)
        return np.asarray(by_head.astype(np.int64) + self.offsets)


def with_ngram_table(
    config: NgramConfig, layer: LayerSpec, number: int, scope: Scope, streams: int
) -> LayerSpec:
    """If that layer has one. `scope` is the layer's."""
    if number not in config.ngram_layers:
        return layer
    ple, hidden, wide = Scope(f"{scope.prefix}.ple"), config.hidden_size, streams * config.hidden_size
    dense = {
        "ngram_key": ple.matrix("key_proj", wide, config.ngram_width),
        "ngram_value": ple.matrix("value_proj", hidden, config.ngram_width),
        **{
            f"ngram_{name}_norm": ple.vector(f"norm_{name}.weight", wide) for name in ("key", "query", "conv")
        },
        "ngram_conv": ple.vector("conv1d.weight", wide, 1, config.ple_conv_kernel_size),
    }
    table = _table(config, config.ngram_hash(number), f"{ple.prefix}.ple_embedding")
    return replace(layer, dense=layer.dense | dense, table=table)


def _table(config: NgramConfig, hashing: NgramHash, prefix: str) -> TableSpec:
    rows = sum(hashing.sizes) + -sum(hashing.sizes) % config.make_ngram_vocab_size_divisible_by
    step, columns = -(-rows // config.split_ngram_parts), config.ngram_width // config.ngram_heads
    scope = Scope(f"{prefix}.ngram_embedding", Role.TABLE, FP8)
    shards = tuple(
        scope.matrix(f"shard_{number}", min(step, rows - first), columns)
        for number, first in enumerate(range(0, rows, step))
    )
    constants = {
        f"{prefix}.layer_multipliers": hashing.multipliers,
        f"{prefix}.ngram_heads_vocab_sizes": hashing.sizes,
        f"{prefix}.ngram_heads_offsets": hashing.offsets,
    }
    return TableSpec(shards, constants)


def read_ngrams_ahead(config: NgramConfig, graph: Graph) -> None:
    for layer in config.ngram_layers:
        _lookup(config, graph, layer)


def _lookup(config: NgramConfig, graph: Graph, layer: int) -> Lookup:
    def begin() -> Lookup:
        tokens = graph.once("n-grams", partial(recent_tokens, "n-grams", graph, config.ngram_size))
        request = RequestRows(layer, config.ngram_hash(layer).row_ids, config.ngram_heads)
        return Lookup(request, tokens, config.ngram_width // config.ngram_heads)

    return graph.once(("n-grams", layer), begin)


def add_ngrams(config: NgramConfig, w: Layer, x: Tensor) -> Tensor:
    """x is [streams, hidden]. Each stream takes as much of one value as its own key matches it."""
    if "ngram_key" not in w:
        return x
    (_, hidden), eps = x.shape, config.rms_norm_eps

    def norm(streams: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(streams.reshape(*x.shape), hidden, eps) * (1 + weight.reshape(*x.shape))

    rows = _lookup(config, w.graph, w.number).result().reshape(-1)
    keys, value = w.ngram_key(rows), w.ngram_value(rows)
    keys = norm(keys, w.ngram_key_norm) * (1 + w.ngram_query_norm.reshape(*x.shape))
    scores = concat(*(alignments([own], key, eps) for own, key in zip(x, keys, strict=True))) / hidden**0.5
    sign = clip(scores * _LARGEST_FLOAT, -1, 1)
    gated = sigmoid(sign * sqrt(clip(scores * sign, _LEAST_SCORE, _LARGEST_FLOAT)))[:, None] * value
    normed = norm(gated, w.ngram_conv_norm).reshape(-1)
    local = convolve(f"{w.name} n-grams", normed, w.ngram_conv, config.ngram_size, silu=True)
    out: Tensor = x + (gated + local.reshape(*x.shape))
    return out
