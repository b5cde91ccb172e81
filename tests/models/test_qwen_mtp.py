"""The Qwen hybrids' MTP head, against transformers' modules joined as in vLLM and llama.cpp."""

import drafting
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from support import error_in_range, random_tokens

import coli
from coli.models.base import DraftRequest

TOKENS, CHAIN = random_tokens(127), [7, 8, 9]  # the drafts cross a page's end


@torch.no_grad()
def reference_logits(family, source):
    """After the last of the tokens, and after each token of the chain."""
    saved, main = safetensors.torch.load_file(source / "model.safetensors"), tiny.model(family)
    own = {name.removeprefix("mtp."): tensor for name, tensor in saved.items() if name.startswith("mtp.")}
    head = tiny.model(family, num_hidden_layers=1, full_attention_interval=1).model

    def stacked(name):
        return torch.stack([own[f"layers.0.mlp.experts.{n}.{name}_proj.weight"] for n in range(7)])

    own["layers.0.mlp.experts.gate_up_proj"] = torch.cat([stacked("gate"), stacked("up")], dim=1)
    own["layers.0.mlp.experts.down_proj"] = stacked("down")
    assert head.load_state_dict(own, strict=False).missing_keys == ["embed_tokens.weight"]

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + own[f"pre_fc_norm_{name}.weight"], 1e-6)

    hidden = main.model(torch.tensor([TOKENS[:-1]])).last_hidden_state
    for depth in range(len(CHAIN) + 1):
        embedded = main.model.embed_tokens(torch.tensor([TOKENS[1:] + CHAIN[:depth]]))
        joined = torch.cat([norm(embedded, "embedding"), norm(hidden, "hidden")], dim=-1) @ own["fc.weight"].T
        hidden = torch.cat([hidden, head(inputs_embeds=joined).last_hidden_state[:, -1:]], dim=1)
    return main.lm_head(hidden[0, len(TOKENS) - 1 :]).numpy()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_a_chain_of_drafts(family, tmp_path):
    source = drafting.save(tiny.model(family), tmp_path / "source")
    exact = coli.convert(source, tmp_path / "exact", experts="f32", dense="f32").folder
    with coli.load(exact) as engine, engine.runner.sequence() as sequence:
        runner, model = engine.runner, engine.runner.model
        hidden = runner.forward([(sequence, TOKENS[:-1])])
        sequence.grow(len(TOKENS) + len(CHAIN))
        with runner.memory.serving(len(hidden), timed=False):
            model.write_mtp_kv([(sequence, 0, TOKENS[1:])], hidden)
            for chain in (CHAIN[::-1], CHAIN):  # the first is rejected
                request = DraftRequest(sequence, hidden[-1], TOKENS[-1:] + chain, len(chain) + 1)
                logits = np.concatenate(list(model.propose([request])))
    assert error_in_range(logits, reference_logits(family, source)) < 1e-4
