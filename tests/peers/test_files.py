"""The real Granite, as llama.cpp's own tools split it."""

import pytest
from support import random_tokens, same_bits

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
