"""Qwen3.8-Flash-Next: a Qwen hybrid with mixers in place of norms, an indexer and an n-gram table."""

from typing import Any

import numpy as np

from coli.checkpoint.gguf.architectures.base import TABLE, Converted, Fields, HeadFile, in_block
from coli.checkpoint.gguf.architectures.metadata import Key, Metadata, refusal
from coli.checkpoint.gguf.architectures.qwen import (
    HYBRID_KEYS,
    HYBRID_NAMES,
    TILED,
    Hybrid,
    recurrent_layers,
)
from coli.checkpoint.gguf.files import Gguf
from coli.checkpoint.ngram_hash import MAX_HEADS, MAX_NGRAM_SIZE, NgramHash, multipliers_of, primes_from
from coli.checkpoint.weight_spec import LayerSpec, TensorSpec

_RATIOS, _TOP_K = "attention.compress_ratios", "attention.indexer.top_k"
_ALL_TOKENS = 2**31 - 1
_NGRAM_KEYS = {
    "ngram_size": Key("ple.ngram_size"),
    "heads_per_ngram": Key("ple.heads_per_ngram"),
    "ple_conv_kernel_size": Key("ple.conv_kernel"),
    "ngram_eos_token_id": Key("ple.eos_token_id"),
}
_MIXER = {"norm": "norm", "mix_down": "down", "mix_up": "up", "inject": "inject"}
_POINTS = {
    "": "output_hc",
    "input_": "blk.{}.hc_attn",
    "post_attention_": "blk.{}.hc_ffn",
    "final_": "blk.{}.nextn.hc_head",
}


class _Qwen4Exp(Hybrid):
    inert = (*Hybrid.inert, "ple.image_token_id")
    spare = (r"output_hc_.*",)  # an MTP head's file may repeat them

    def derived(self, metadata: Metadata, fields: Fields, head: Gguf | None) -> Fields:
        derived = super().derived(metadata, fields, head)
        layers = zip(metadata.by_layer(_RATIOS), recurrent_layers(fields | derived), strict=False)
        if len(ratios := {ratio for ratio, recurrent in layers if not recurrent}) > 1:
            raise refusal(metadata.gguf, "has indexers whose blocks differ in size", "Use llama.cpp.")
        ratio, top_k = max(ratios, default=0), metadata.get(_TOP_K)  # to llama.cpp, 0 is dense attention
        indexer = {"indexer_compress_ratio": ratio or 1, "index_topk": top_k if ratio else _ALL_TOKENS}
        return derived | indexer | _ngram_fields(metadata)

    def metadata(self, fields: Fields) -> dict[str, Any]:
        ratios = [0 if linear else fields["indexer_compress_ratio"] for linear in recurrent_layers(fields)]
        return (
            super().metadata(fields)
            | {_RATIOS: ratios, _TOP_K: fields["index_topk"]}
            | _ngram_metadata(fields)
        )

    def head_file(self, fields: Fields) -> HeadFile:
        head = super().head_file(fields | {"ple_layer_ids": []})
        head.metadata[_RATIOS].append(fields["indexer_compress_ratio"])
        return head

    def converted(
        self, key: str, tensor: TensorSpec, layer: LayerSpec | None, block: int, fields: Fields
    ) -> Converted:
        converted = super().converted(key, tensor, layer, block, fields)
        if key in ("index_q", "index_k"):
            return converted._replace(shape=tensor.matrix_shape, kind="BF16")
        return converted


def _ngram_fields(metadata: Metadata) -> Fields:
    """The heads' other sizes and their offsets must follow from these, or the file is refused."""
    if not (layers := metadata.by_layer("ple.layers", int, [])):
        return {"ple_layer_ids": []}
    fields = {name: metadata.get(*key) for name, key in _NGRAM_KEYS.items()}
    if len(layers) > 1 or fields["ngram_size"] > MAX_NGRAM_SIZE or not 0 < _heads(fields) <= MAX_HEADS:
        limits = f"one n-gram table, with 2 to {MAX_NGRAM_SIZE} tokens and 1 to {MAX_HEADS} heads"
        raise refusal(metadata.gguf, f"is outside the limits of {limits}")
    rows, columns = metadata.shape(TABLE, 2)
    return fields | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": _heads(fields) * columns,
        "ngram_multipliers": metadata.by_layer("ple.layer_multipliers", bits=63),
        "ngram_vocab_size_base": metadata.first("ple.head_vocab_sizes"),
        "make_ngram_vocab_size_divisible_by": rows,  # which pads it to just so many
        "split_ngram_parts": 1,
    }


def _ngram_metadata(fields: Fields) -> dict[str, Any]:
    if not (layers := sorted(set(fields["ple_layer_ids"]))):
        return {}
    heads, multipliers = _heads(fields), fields["ngram_multipliers"]
    if multipliers is None:
        multipliers = multipliers_of(fields["seed"], fields["ngram_size"], fields["vocab_size"])
    sizes = primes_from(fields["ngram_vocab_size_base"], heads)
    hashing = NgramHash(tuple(multipliers), sizes, fields["ngram_eos_token_id"])
    return {key.name: fields[name] for name, key in _NGRAM_KEYS.items()} | {
        "ple.layers": [number - 1 for number in layers],
        "embedding_length_per_layer_input": (fields["ple_embed_dim"] or fields["hidden_size"]) // heads,
        "ple.layer_multipliers": np.array(hashing.multipliers, np.uint64),
        "ple.head_vocab_sizes": np.array(hashing.sizes, np.uint64),
        "ple.head_offsets": np.array(hashing.offsets, np.uint64),
    }


def _heads(fields: Fields) -> int:
    return int((fields["ngram_size"] - 1) * fields["heads_per_ngram"])


QWEN4_EXP = _Qwen4Exp(
    "qwen4exp",
    "qwen4_exp",
    HYBRID_KEYS
    | {
        "hc_count": Key("hyper_connection.count"),
        "hc_lowrank": Key("hyper_connection.low_rank"),
        "indexer_n_heads": Key("attention.indexer.head_count"),
        "indexer_head_dim": Key("attention.indexer.key_length"),
    },
    HYBRID_NAMES
    | {point + key: f"{stem}_{end}.weight" for point, stem in _POINTS.items() for key, end in _MIXER.items()}
    | in_block(
        index_q="indexer.q_proj",
        index_k="indexer.k_proj",
        index_q_norm="indexer.q_norm",
        index_k_norm="indexer.k_norm",
        ngram_key="ple_key",
        ngram_value="ple_value",
        ngram_key_norm="ple_norm_key",
        ngram_query_norm="ple_norm_query",
        ngram_conv_norm="ple_norm_conv",
        ngram_conv="ple_conv1d",
    ),
    TILED | {"output_gate_type": "sigmoid"},
)
