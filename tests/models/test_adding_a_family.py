"""The manual's example is a whole family."""

import re

import pytest
import tiny
import torch
import transformers
from support import ROOT, error_in_range, random_tokens, same_bits

import coli
from coli.models import FAMILIES


@pytest.mark.parametrize("window", [None, 70])
def test_one_file_and_one_line_run_mixtral(window, tmp_path, monkeypatch):
    file, line = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text(), re.S)
    (tmp_path / "mixtral.py").write_text(file)
    monkeypatch.setattr(coli.models, "__path__", [*coli.models.__path__, str(tmp_path)])
    monkeypatch.setitem(FAMILIES, *re.findall(r'"(.*?)"', line))
    torch.manual_seed(0)
    sizes = {"hidden_size": 72, "intermediate_size": 52, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=300, num_hidden_layers=3, sliding_window=window, initializer_range=0.2, **sizes
    )
    made, tokens = transformers.MixtralForCausalLM(config).eval(), random_tokens(200)
    made.save_pretrained(tmp_path / "source")
    folder = coli.convert(tmp_path / "source", tmp_path / "exact", experts="f32", dense="f32").folder
    with coli.load(folder, ctx=256) as engine, coli.load(folder, ctx=256, expert_cache=0) as streamed:
        logits = engine.logits(tokens)
        assert same_bits(streamed.logits(tokens), logits)
    assert error_in_range(logits, tiny.logits(made, tokens)) < 1e-4


@pytest.mark.parametrize("family", ["granite", "qwen"])
def test_a_plain_family_is_short(family):
    assert len((ROOT / f"src/coli/models/{family}.py").read_text().splitlines()) < 120
