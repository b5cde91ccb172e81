"""llama.cpp runs what `synth` writes, and predicts what coli does."""

import json
import re

import giants
import numpy as np
import pytest
import tiny
from support import random_tokens

import coli
from coli.utils.progress import Progress

LENGTH = 128
WIDE = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 256}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
# llama.cpp turns an indexer's keys with a Hadamard matrix of at least this size.
INDEXER = {"index_head_dim": 128, "index_topk": 512, "qk_rope_head_dim": 32, "moe_intermediate_size": 256}
DELTA_RULE = giants.KIMI_TEXT["linear_attn_config"] | {"num_heads": 4}
CHANGES = {
    "granite": WIDE | {"num_key_value_heads": 2},
    "olmoe": WIDE,
    "qwen": WIDE | {"head_dim": 32, "moe_intermediate_size": 256},
    "glm": WIDE | LATENT | INDEXER | {"num_nextn_predict_layers": 1},
    "deepseek": INDEXER | {"hidden_size": 256, "head_dim": 128, "q_lora_rank": 64, "o_lora_rank": 32},
    "kimi": WIDE | LATENT | {"linear_attn_config": DELTA_RULE},
}


def synth(family, folder, kind):
    if family in giants.CONFIGS:
        content = giants.config(family, **CHANGES[family])
    else:
        config_class, own = tiny.FAMILIES[family]
        content = config_class(**tiny.SIZES | own | CHANGES[family]).to_dict()
    (config := folder / "config.json").write_text(json.dumps(content))
    made = coli.synth(config, folder / "model", layout="gguf", experts=kind, dense=kind, progress=Progress())
    return made.folder / "model.gguf"


def write_reference(path, tokens, logits):
    """For llama-perplexity: log-probabilities in 16 bits, over the second half but for its last token."""
    values = logits[LENGTH // 2 : -1]
    values = values - np.logaddexp.reduce(values, axis=1, keepdims=True)
    least = np.maximum(values.min(1), values.max(1) - 16)[:, None]
    step, vocabulary = (values.max(1)[:, None] - least) / 65535, logits.shape[1]
    codes = np.pad(np.rint((values - least) / step).clip(0).astype(np.uint16), [(0, 0), (0, vocabulary % 2)])
    rows = np.hstack([np.hstack([step, least]).astype(np.float32).view(np.uint16), codes])
    path.write_bytes(
        b"_logits_" + np.int32([LENGTH, vocabulary, 2, *tokens, *tokens]).tobytes() + 2 * rows.tobytes()
    )
    return path


@pytest.mark.parametrize(
    ("family", "kind", "most"),
    [*((family, "F32", 1e-3) for family in CHANGES), ("olmoe", "Q4_K", 0.05), ("qwen", "IQ2_XXS", 0.05)],
)
def test_both_engines_predict_alike(llama, family, kind, most, tmp_path):
    model, tokens = synth(family, tmp_path, kind), random_tokens(LENGTH)
    with coli.load(model, progress=Progress()) as engine:
        reference = write_reference(tmp_path / "reference", tokens, engine.logits(tokens))
    work = "-c", LENGTH, "-b", LENGTH, "-t", 1, "--kl-divergence-base", reference, "--kl-divergence"
    report = llama.run("llama-perplexity", "-m", model, *work).stdout
    print(family, kind, divergence := float(re.search(r"Mean +KLD: +(\S+)", report)[1]))
    assert divergence < most
