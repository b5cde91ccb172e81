"""The Qwens in GGUF's dialects, written from transformers' weights. tests/peers has llama.cpp's converter."""

import re

import gguf
import numpy as np
import pytest
import tiny
from support import error_in_range, random_tokens

import coli

TOKENS = [*random_tokens(20), 0, *random_tokens(20, seed=1)]  # n-grams end at the 0
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
ARCHITECTURES = {
    "qwen3_dense": ("qwen3", gguf.MODEL_ARCH.QWEN3),
    "qwen3_next": ("qwen3next", gguf.MODEL_ARCH.QWEN3NEXT),
    "qwen3_5": ("qwen35moe", gguf.MODEL_ARCH.QWEN35MOE),
    "qwen3_5_dense": ("qwen35", gguf.MODEL_ARCH.QWEN35),
    "qwen4_exp": ("qwen4exp", gguf.MODEL_ARCH.QWEN35MOE),
}
# For the names that the package lacks.
RENAMED = {
    r".*ngram_embedding": "per_layer_token_embd",
    r"model\.layers": "blk",
    r"hc_|input_mix_weight_|block_|_weight|self_attn\.|layer(?=norm)": "",
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"ple\.([a-z_\d]+?)(_proj)?\.": r"ple_\1.",
}
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
}
KEY_HEADS, KEY_DIM, VALUE_HEADS, VALUE_DIM = 2, 20, 6, 12
# By a tensor's name, the axis that ends with the value heads, and the size of each.
BY_VALUE_HEAD = {
    **dict.fromkeys(["attn_qkv", "attn_gate", "ssm_conv1d"], (0, VALUE_DIM)),
    **dict.fromkeys(["ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"], (0, 1)),
    "ssm_out": (1, VALUE_DIM),
}


def converted(model, architecture):
    """Keys and tensors, under the gguf package's names. Gate and up stay merged, and heads as they were."""
    config = model.config.to_dict() | model.config.rope_parameters
    keys = {key: config[name] for name, key in KEYS.items() if config.get(name, "default") != "default"}
    names, tensors, hybrid = gguf.get_tensor_name_map(architecture, 3), {}, "ssm.state_size" in keys
    for published, values in model.named_parameters():
        published = published.replace("dt_bias", "dt_proj.bias")
        published += ".weight" * published.endswith("_proj")
        name = names.get_name(published, (".weight", ".bias")) or renamed(published)
        values = values.detach().numpy().squeeze()
        if hybrid and "norm" in name and "ssm_norm" not in name:
            values = values + 1
        tensors[name] = -np.exp(values) if name.endswith("ssm_a") else values
    if hybrid:
        keys |= {"ssm.inner_size": VALUE_HEADS * VALUE_DIM, "rope.dimension_count": config["head_dim"] // 4}
    if any("_exps" in name for name in tensors):
        keys["expert_used_count"] = config["num_experts_per_tok"]
    for name, values in model.named_buffers():
        if ".ple." in name:
            keys[f"ple.{name.split('.')[-1].replace('ngram_heads', 'head')}"] = values.tolist()
    return keys, tensors


def renamed(name):
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def as_flash_next(keys, tensors):
    keys |= {"attention.compress_ratios": (0, 4, 0), "ple.layers": (0,), "ple.eos_token_id": 0}
    both = tensors.pop("blk.1.indexer.index_qk_proj.weight")
    for name, part in zip("qk", np.split(both, [-keys["attention.indexer.key_length"]]), strict=True):
        tensors[f"blk.1.indexer.{name}_proj.weight"] = part


def with_tiled_heads(_keys, tensors):
    """Each key head's first value head, then each one's second, and so on."""
    for name, values in tensors.items():
        if name.startswith("blk.") and (stem := name.split(".")[2]) in BY_VALUE_HEAD:
            axis, size = BY_VALUE_HEAD[stem]
            order = np.arange(values.shape[axis])
            heads = order[-VALUE_HEADS * size :]
            heads[:] = heads.reshape(KEY_HEADS, -1, size).swapaxes(0, 1).flatten()
            tensors[name] = values.take(order, axis)


def with_split_qkvz(_keys, tensors):
    ends = np.cumsum([KEY_DIM, KEY_DIM, VALUE_HEADS // KEY_HEADS * VALUE_DIM])
    for name in [name for name in tensors if "ssm_in" in name]:
        joined = tensors.pop(name)
        parts = np.split(joined.reshape(KEY_HEADS, -1, joined.shape[1]), ends, axis=1)
        *qkv, tensors[name.replace("ssm_in", "attn_gate")] = map(np.concatenate, parts)
        tensors[name.replace("ssm_in", "attn_qkv")] = np.concatenate(qkv)


def as_ollamas(keys, tensors):
    keys |= dict.fromkeys(["mrope_sections", "rope.mrope_section", "rope.dimension_sections"], (1, 1, 1))
    keys |= {"attention.head_count_kv": (0, 2, 0), "rope.mrope_interleaved": True, "feed_forward_length": 0}
    keys |= {"vision.block_count": 2, "image_token_id": 5, "vision_start_token_id": 6}
    tensors |= {name.removesuffix(".bias"): tensors.pop(name) for name in list(tensors) if "ssm_dt" in name}
    tensors |= dict.fromkeys(["v.blk.0.attn_q.weight", "mtp.fc.weight"], np.ones((4, 4), np.float32))


def with_grouped_heads(keys, _tensors):
    keys["ssm.v_head_reordered"] = False


def write(path, architecture, keys, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        value = list(value) if isinstance(value, tuple) else value
        items = gguf.GGUFValueType.UINT64 if key.startswith("ple.") and isinstance(value, list) else None
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value), items)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("family", "yarn", "changes"),
    [
        ("qwen3_dense", True, []),
        ("qwen3_next", False, [as_ollamas]),
        ("qwen3_next", True, [with_split_qkvz]),
        ("qwen3_5", True, [with_tiled_heads]),
        ("qwen3_5", False, [with_tiled_heads, as_ollamas]),
        ("qwen3_5", False, [with_grouped_heads, as_ollamas]),
        ("qwen3_5_dense", False, [with_tiled_heads]),
        ("qwen4_exp", False, [with_tiled_heads, as_flash_next]),
    ],
)
def test_a_file_gives_the_logits_of_transformers(family, yarn, changes, tmp_path):
    model = tiny.model(family, **{"rope_parameters": dict(YARN)} if yarn else {})
    architecture, named_like = ARCHITECTURES[family]
    keys, tensors = converted(model, named_like)
    for change in changes:
        change(keys, tensors)
    with coli.load(write(tmp_path / "blob", architecture, keys, tensors)) as engine:
        assert error_in_range(engine.logits(TOKENS), tiny.logits(model, TOKENS)) < 1e-4
