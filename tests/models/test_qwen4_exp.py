"""What Qwen3.8-Flash-Next has beyond the suites that all families share."""

import drafting
import pytest
import tiny
from support import edit_json, error_in_range, random_tokens

import coli
from coli import ColiError
from coli.checkpoint.precision import Precision
from coli.models import Family

TOKENS = random_tokens(150)


def family(**changes):
    config_class, own = tiny.FAMILIES["qwen4_exp"]
    return Family.of(config_class(**tiny.SIZES | own).to_dict() | changes, "model")


def converted(source, folder):
    return coli.convert(source, folder, experts="f32", dense="f32").folder


@pytest.mark.parametrize("tokens", [1, 70])
def test_blocks_of_one_token_and_of_more_than_a_page(tokens, tmp_path):
    model = tiny.model("qwen4_exp", indexer_compress_ratio=tokens, indexer_budget=70)
    with coli.load(converted(tiny.save(model, tmp_path / "source"), tmp_path / "out")) as engine:
        assert error_in_range(engine.logits(TOKENS), tiny.logits(model, TOKENS)) < 1e-4


@pytest.mark.parametrize(("settings", "budget"), [({"dsa": False}, 152), ({"dsa_topk": 42}, 40)], ids=str)
def test_the_settings_for_sparse_attention_count_tokens(settings, budget, tmp_path):
    source, other = tiny.save(tiny.model("qwen4_exp"), tmp_path / "source"), {"indexer_budget": budget}
    with coli.load(converted(source, tmp_path / "out"), **settings) as engine:
        logits = engine.logits(TOKENS)
    assert error_in_range(logits, tiny.logits(tiny.model("qwen4_exp", **other), TOKENS)) < 1e-4


def test_mixers_and_indexer_keep_eight_bits():
    spec = family().spec
    precision, layer = Precision.choose(spec, "q4", "q4"), spec.layers[1]
    tensors = layer.dense | layer.indexer | spec.outer
    steering = [
        key for key in tensors if key.endswith(("mix_down", "mix_up", "inject", "index_q", "index_k"))
    ]
    assert len(steering) == 10 and {precision.of(tensors[key]).name for key in steering} == {"q8"}
    assert precision.of(tensors["q"]).name == "q4"


def test_an_mtp_head_of_another_kind_is_left_out(tmp_path):
    usual = {"hybrid": True, "layer_types": ["full_attention"], "mtp_use_hidden_state_from_layer": None}
    assert family(mtp=usual | {"num_hidden_layers": 1, "rope_theta": 10_000}).spec.draft
    for other in {"rope_theta": 5}, {"num_hidden_layers": 2}, {"mtp_use_hidden_state_from_layer": 1}:
        assert not family(mtp=usual | other).spec.draft
    source = drafting.save(model := tiny.model("qwen4_exp"), tmp_path / "source")
    edit_json(source / "config.json", mtp_use_dedicated_embeddings=True)
    with coli.load(converted(source, tmp_path / "out")) as engine:
        assert not engine.runner.model.drafts
        assert error_in_range(engine.logits(TOKENS), tiny.logits(model, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hc_count", 1000),
        ("indexer_compress_ratio", 1000),
        ("indexer_head_dim", 4),
        ("indexer_kv_heads", 2),
        ("indexer_budget", None),
        ("output_gate_type", "tanh"),
    ],
)
def test_a_refusal_names_the_key(key, value):
    with pytest.raises(ColiError, match=f"config.json .*{key}"):
        family(**{key: value})
