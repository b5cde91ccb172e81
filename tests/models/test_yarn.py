"""--yarn, against transformers with the config edited as Qwen's makers tell."""

import json

import pytest
import releases
import tiny
from support import Notices, call_coli, edit_json, error_in_range, random_tokens, same_bits

import coli
from coli.models import Family
from coli.utils.settings import Settings

TRAINED, TOKENS = 64, random_tokens(150)
PLAIN = {"rope_type": "default", "rope_theta": 1000.0}


def yarn(factor):
    return PLAIN | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": TRAINED}


def model(family, rope):
    return tiny.model(family, max_position_embeddings=TRAINED, rope_parameters=dict(rope))


def converted(family, rope, folder):
    source = tiny.save(model(family, rope), folder / "source")
    return coli.convert(source, folder / "out", experts="f32", dense="f32").folder


@pytest.mark.parametrize(
    ("family", "own"),
    [("qwen3_dense", PLAIN), ("qwen3_5", PLAIN), ("qwen", yarn(8.0) | {"attention_factor": 2})],
)
def test_it_stretches_a_container_as_an_edited_config_does_transformers(family, own, tmp_path):
    with coli.load(converted(family, own, tmp_path), yarn=2.5, progress=(notices := Notices())) as engine:
        logits = engine.logits(TOKENS)
        assert engine.plan.ctx == 160 and "factor of 2.5, the context may have 160 tokens" in notices
    assert error_in_range(logits, tiny.logits(model(family, yarn(2.5)), TOKENS)) < 1e-4
    assert error_in_range(logits, tiny.logits(model(family, own), TOKENS)) > 1e-2


def test_it_stretches_a_gguf_as_an_edited_config_does_its_container(tmp_path):
    model("qwen", PLAIN).config.save_pretrained(tmp_path)
    gguf = coli.synth(tmp_path / "config.json", tmp_path / "gguf", layout="gguf").folder / "model.gguf"
    edit_json((folder := coli.convert(gguf, tmp_path / "out").folder) / "config.json", rope_scaling=yarn(3.0))
    with coli.load(gguf, yarn=3) as stretched, coli.load(folder) as edited:
        assert same_bits(stretched.logits(TOKENS), edited.logits(TOKENS))


def test_a_factor_of_one_switches_the_configs_off(tmp_path):
    with coli.load(folder := converted("qwen3_dense", yarn(4.0), tmp_path), yarn=1) as engine:
        logits = engine.logits(TOKENS[:TRAINED])
    edit_json(folder / "config.json", rope_parameters=PLAIN)
    with coli.load(folder, yarn=1, progress=(notices := Notices())) as engine:
        assert same_bits(logits, engine.logits(TOKENS[:TRAINED])) and "YaRN" not in notices


def test_each_factor_has_saved_kv_and_batch_results_of_its_own(tmp_path, capsys):
    def reused(factor):
        with coli.load(source, yarn=factor, ctx=factor and 128, home=tmp_path, save_state=True) as engine:
            return list(engine.generate(TOKENS[:60], max_tokens=2))[-1].stats.cached_tokens

    source = tiny.save(model("qwen3_dense", PLAIN), tmp_path / "source")
    assert [reused(factor) for factor in (2, 4, None, 2, 4)] == [0, 0, 0, 59, 59]
    (lines := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "sky", "max_tokens": 2}))
    call_coli(capsys, "batch", lines, "-o", tmp_path / "out.jsonl", "-m", source, "--yarn", 2)
    with pytest.raises(coli.ColiError, match="options"):
        call_coli(capsys, "batch", lines, "-o", tmp_path / "out.jsonl", "-m", source, "--yarn", 4)


def test_the_first_qwen3_is_stretched_from_32768_tokens(tmp_path, capsys, monkeypatch):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    plain = releases.QWEN3_30B | {"max_position_embeddings": 40960}
    stretched = Family.of(plain, "Qwen").config.with_yarn(4.0)
    assert stretched == Family.of(plain | {"rope_scaling": scaling}, "Qwen").config
    (tmp_path / "config.json").write_text(json.dumps(plain | {"num_hidden_layers": 1}))
    monkeypatch.setenv("COLI_YARN", "4")
    flags = "--ram", "4GB", "--disk-speed", "1GB", "--json"
    assert json.loads(call_coli(capsys, "plan", tmp_path / "config.json", *flags).out)["ctx"] == 131_072


def test_another_family_is_refused_before_it_is_converted(checkpoint, tmp_path):
    with pytest.raises(coli.ColiError, match=r"--yarn is for Qwen's models.*1,024 tokens"):
        coli.load(checkpoint, yarn=4, home=tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("factor", [0, 0.5, -2, 65, "nan", "inf", "four", True, [4], 10**400])
def test_a_bad_factor_is_refused(factor):
    with pytest.raises(coli.ColiError, match="Give a number from 1 to 64"):
        Settings.resolve({"yarn": factor}, {})
