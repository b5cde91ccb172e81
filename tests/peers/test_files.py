"""The real Granite, from llama.cpp's own tools: split, repacked and shared out."""

import clusters
import pytest
from support import call_coli, random_tokens, same_bits

import coli
from coli.utils.progress import Progress

TOKENS = random_tokens(12, 49_000)


@pytest.fixture(scope="module")
def expected(llama):
    with coli.load(llama.granite("Q4_K_M")) as engine:
        return engine.logits(TOKENS)


def test_parts_stream_as_the_whole_file_runs_in_memory(llama, expected, tmp_path):
    options = "--split-max-size", "100M", "--no-tensor-first-split"
    llama.run("llama-gguf-split", *options, llama.granite("Q4_K_M"), tmp_path / "granite")
    with coli.load(tmp_path, expert_cache="50MB") as engine:
        assert len(engine.store.files) > 8 and same_bits(engine.logits(TOKENS), expected)


def test_its_container_gives_the_same_logits(llama, expected, tmp_path):
    with coli.load(coli.convert(llama.granite("Q4_K_M"), tmp_path, progress=Progress()).folder) as engine:
        assert same_bits(engine.logits(TOKENS), expected)


@pytest.mark.cluster
def test_workers_with_the_file_and_with_a_share_of_it(llama, expected, tmp_path, capsys, monkeypatch):
    clusters.make_nodes_alike(monkeypatch)
    call_coli(capsys, "share", "2/2", tmp_path / "share", "-m", model := llama.granite("Q4_K_M"))
    with clusters.dask(tmp_path) as dask:
        dask.add("whole", expert_cache="50MB")
        dask.add("part", model=tmp_path / "share", expert_cache="50MB")
        with coli.load(model, cluster=dask.address, expert_cache="50MB") as engine:
            assert same_bits(engine.logits(TOKENS), expected)
            assert [node["bytes_read"] > 0 for node in engine.nodes] == [True] * 3
