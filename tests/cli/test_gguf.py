"""Every command, given a GGUF."""

import io
import json
import re
import shutil
from pathlib import Path

import gguf_files
import pytest
from serving import CHAT, asking, served
from support import call_coli, contents, random_tokens, same_bits

import coli
from coli.tools.storage import KINDS
from coli.utils.errors import ColiError

TOKENS = random_tokens(30)
TEXT = "The sky is blue because air scatters short waves more than it does long ones. " * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gguf_files.write(tmp_path_factory.mktemp("gguf") / "a.gguf", in_a_part=12)


@pytest.fixture(scope="module")
def expected(model):
    with coli.load(model) as engine:
        return engine.logits(TOKENS)


@pytest.fixture
def ask(model, capsys, tmp_path, monkeypatch):
    """What a command answers in JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLI_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    (tmp_path / "text").write_text(TEXT)
    return lambda *words: json.loads(call_coli(capsys, *words, "-m", model, "--json").out.splitlines()[-1])


def test_run_batch_and_serve_give_one_answer(ask, model, capsys, tmp_path):
    with coli.load(model) as engine:
        events = engine.chat([{"role": "user", "content": "sky"}], max_tokens=5)
        text = "".join(getattr(event, "text", "") for event in list(events)[:-1])
    assert text and ask("run", "sky", "--max-tokens=5")["text"] == text
    (tmp_path / "lines").write_text('{"prompt": "sky"}\n')
    assert json.loads(call_coli(capsys, "batch", "lines", "-m", model, "--max-tokens=5").out)["text"] == text
    with served(model) as site:
        assert site.post(CHAT, asking(CHAT, most=5))["choices"][0]["message"]["content"] == text


def test_bench_score_and_calibrate(ask, model, capsys):
    assert ask("bench", "-p", 8, "-n", 2, "--expert-cache=0")["hit_rate"] == 0
    call_coli(capsys, "convert", model.parent, "container")
    assert ask("score", "text", "--against", "container")["kl"] == 0
    assert ask("calibrate", "text", "importance")["calibrated_tokens"] > 100


def test_plan_and_doctor(ask, model):
    plan = ask("plan", "--disk-speed=1GB")
    assert plan["disk_bytes"] == sum(path.stat().st_size for path in model.parent.iterdir())
    assert plan["needed_disk_bytes"] == 0
    said = json.dumps(ask("doctor", "--deep"))
    assert all(words in said for words in ("is a GGUF", "can be read", "chat template renders"))


def test_chat_and_cache(ask, model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"sky\n")))
    assert call_coli(capsys, "chat", "-m", model, "--max-tokens=3").out.strip()
    assert f"{model}, 1 turn" in call_coli(capsys, "cache").out


def test_a_staged_mirror_may_lie_below_the_files_folder(ask, model, expected):
    folder = model.parent / "another drive"
    try:
        assert 0 < ask("mirror", folder, "--disk=2MB")["held_experts"] < 16
        assert ask("mirror", folder, "--verify")["mended"] == 0
        with coli.load(model, mirror=[folder], disk_weights=[1, 9], expert_cache=0) as engine:
            assert same_bits(engine.logits(TOKENS), expected)
            assert all(engine.runner.reader.bytes_by_drive.values())
    finally:
        shutil.rmtree(folder)


def test_the_first_share_has_the_tokenizer(ask):
    folder = Path(ask("share", "1/2", "share")["folder"])
    assert (folder / "gguf_metadata.json").exists()
    with pytest.raises(ColiError, match="is only part 1 of 2 of a model"):
        coli.load(folder)


def test_no_output_overwrites_one_and_clearing_leaves_it(ask, model, capsys, tmp_path):
    before = contents(model.parent)
    (tmp_path / "lines").write_text('{"prompt": "sky"}\n')
    for words in (("run", "sky", "--trace"), ("batch", "lines", "--output"), ("calibrate", "text")):
        with pytest.raises(ColiError, match=re.escape(model.name)):
            ask(*words, model)
    ask("run", "sky", "--max-tokens=2")
    call_coli(capsys, "cache", "clear", *KINDS, "--yes")
    assert contents(model.parent) == before


def test_a_trace_of_one_replays(ask, capsys):
    ask("run", "sky", "--max-tokens=9", "--trace", "trace")
    assert "Belady" in call_coli(capsys, "replay", "trace").out


def test_commands_that_have_no_use_for_one_say_why(ask, model, capsys):
    with pytest.raises(ColiError, match="is no container of coli's"):
        ask("accept")
    with pytest.raises(ColiError, match="keeps its own types"):
        ask("plan", "--experts=q4")
    with pytest.raises(ColiError, match=r"is a GGUF, which has no config\.json"):
        call_coli(capsys, "synth", model, "out")
