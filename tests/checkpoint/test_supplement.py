"""colibri's published containers lack the indexer and the template, which come from a stand-in hub."""

import json
import shutil

import colibri_files
import pytest
import safetensors.torch
import stand_in_hub
import tiny
from support import contents, edit_json, run_coli

import coli
from coli.checkpoint.supplement import SOURCE

PROMPT = "why is the sky blue, the user asks, and why is the assistant not blue"


@pytest.fixture
def hub(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "intermediate_size": 128}
    with stand_in_hub.serving(tiny.save(tiny.model("glm", **sizes), tmp_path / "published")) as serving:
        serving.model, serving.env = SOURCE, serving.environment(tmp_path)
        yield serving


@pytest.fixture
def containers(hub, tmp_path):
    """As published, and with what that lacks."""
    stored, _ = colibri_files.quantised(
        safetensors.torch.load_file(hub.folder / "model.safetensors"), lambda _: (8,)
    )
    whole = colibri_files.write(stored, hub.folder, tmp_path / "whole")
    shutil.copy(hub.folder / "chat_template.jinja", whole)
    bare = {name: tensor for name, tensor in stored.items() if ".indexer." not in name}
    return colibri_files.write(bare, hub.folder, tmp_path / "bare"), whole


def answer(model, **options):
    out, err = run_coli("run", PROMPT, "-m", model, "--max-tokens=12", "--json", **options)
    return json.loads(out)["tokens"], err


def test_both_are_fetched_once_by_range_reads(hub, containers, tmp_path):
    (bare, whole), size = containers, (hub.folder / "model.safetensors").stat().st_size
    before = contents(bare)
    with coli.load(whole) as engine:
        expected = list(engine.chat([{"role": "user", "content": PROMPT}], max_tokens=12))[-1].tokens
    tokens, err = answer(bare, env=hub.env)
    assert tokens == expected and "dense:" not in err and 0 < hub.sent < size / 10
    hub.requests.clear()
    run_coli("convert", bare, tmp_path / "tiles", env=hub.env)
    assert answer(tmp_path / "tiles", env=hub.env)[0] == expected
    assert not hub.requests and contents(bare) == before


def test_another_models_indexer_is_not_taken(hub, containers):
    edit_json(hub.folder / "config.json", index_n_heads=8)
    assert "not the real model" in answer(containers[0], env=hub.env)[1] and not hub.sent


def test_a_container_on_the_hub_runs_where_it_lands(hub, containers):
    hub.folder, hub.model = containers[1], "maker/colibri"
    assert answer(hub.model, env=hub.env)[0] == answer(containers[1])[0]
