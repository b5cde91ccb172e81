"""The layer that adds rows of an n-gram table, against transformers."""

import numpy as np
import pytest
import tiny
import torch
from support import error_in_range, random_tokens
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

import coli
from coli import ColiError
from coli.compute.cpu.lookup import NO_TOKEN
from coli.models import Family

EOS = 7
TOKENS = [EOS, *random_tokens(30), EOS, EOS, 5, EOS, 0, 6, EOS, *random_tokens(30, seed=1)]
CONFIG_CLASS, OWN = tiny.FAMILIES["qwen4_exp"]
CONFIG = CONFIG_CLASS(**tiny.SIZES | OWN).to_diff_dict()


@pytest.mark.parametrize(
    "changes",
    [
        {"ple_layer_ids": []},
        {"ple_layer_ids": [3], "eos_token_id": [EOS, 5], "seed": 0, "rms_norm_eps": 0.05},
        {"ple_layer_ids": [3, 1], "ngram_size": 4, "ple_conv_kernel_size": 2, "ple_embed_dim": 30},
        {"ngram_size": 2, "heads_per_ngram": 1, "split_ngram_parts": 1, "hc_count": 2},
    ],
    ids=str,
)
def test_it_matches_transformers_across_ends_of_text(changes, tmp_path):
    model = tiny.model("qwen4_exp", **{"eos_token_id": EOS} | changes)
    folder = coli.convert(tiny.save(model, tmp_path / "a"), tmp_path / "b", experts="f32", dense="f32").folder
    with coli.load(folder) as engine:
        assert len(engine.store.tables) == len(model.config.ple_layer_ids)
        for tokens in (TOKENS, TOKENS[1:]):
            assert error_in_range(engine.logits(tokens), tiny.logits(model, tokens)) < 1e-4


def test_the_rows_are_transformers_at_the_published_sizes():
    """There the products take all 63 bits."""
    sizes = {"vocab_size": 248_320, "ngram_vocab_size_base": 20_000_000, "heads_per_ngram": 8}
    config = CONFIG_CLASS(**tiny.SIZES | OWN | sizes | {"ple_embed_dim": 16, "eos_token_id": EOS})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn, "Embedding", lambda rows, _: Ids(rows))
        theirs = Qwen4ExpTextNGramEmbedding(config, 16, 0)
    tokens = [*TOKENS, *[248_319] * 3, *random_tokens(500, 248_320)]
    recent = np.lib.stride_tricks.sliding_window_view([NO_TOKEN, NO_TOKEN, *tokens], 3)[:, ::-1]
    family = Family.of(config.to_diff_dict(), "")
    assert np.array_equal(
        family.config.ngram_hash(0).row_ids(recent), theirs(torch.tensor([tokens]), None)[0]
    )
    assert family.spec.tables[0].shape == (theirs.ngram_embedding.rows, 1)


class Ids(torch.nn.Module):
    """An embedding whose rows are their own numbers."""

    def __init__(self, rows):
        super().__init__()
        self.rows, self.weight = rows, torch.empty(0)

    def forward(self, ids):
        return ids[..., None]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"ple_layer_ids": [0]}, "not from 1 to 3"),
        ({"ple_layer_ids": [4]}, "not from 1 to 3"),
        ({"ngram_size": 1}, "ngram_size of 1"),
        ({"heads_per_ngram": 10**9}, "limit of 256 n-gram heads"),
        ({"split_ngram_parts": 10**9}, "4,096 shards"),
        ({"ple_embed_dim": 70}, "can't share"),
        ({"eos_token_id": None}, "lacks eos_token_id"),
        ({"ngram_multipliers": [3, 5]}, "lacks a multiplier"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_hashed_is_refused(changes, problem):
    with pytest.raises(ColiError, match=problem):
        Family.of(CONFIG | changes, "")


def test_a_slice_has_the_tables_of_its_own_layers():
    text = CONFIG | {"ple_layer_ids": [1, 3]}
    config_class = Family.of(text, "").model_class.config_class
    for content in (text, {"model_type": "qwen4_exp", "text_config": text}):
        assert [list(Family.of(config_class.cut(content, n), "").spec.tables) for n in (2, 3)] == [
            [0],
            [0, 2],
        ]
