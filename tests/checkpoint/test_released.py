"""Containers as each format version wrote them. They must open in every later release: never remake one."""

import hashlib
import json

import numpy as np
import pytest
import tiny
import xxhash
from support import ROOT, error_in_range

import coli
from coli.checkpoint.container.container import FORMAT_VERSION, read_manifest
from coli.checkpoint.precision import Precision
from coli.compute.encodings import GGUF_ENCODINGS
from coli.compute.quant.ggml import BY_NAME, repack

RELEASED = sorted((ROOT / "tests" / "released").glob("container-*"))


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_it_gives_the_logits_that_it_gave(folder):
    expected = np.loadtxt(folder / "logits.txt")
    with coli.load(folder) as engine:
        assert error_in_range(engine.logits(range(len(expected))), expected) < 1e-3


def test_every_version_has_one():
    assert {int(folder.name.split("-")[1]) for folder in RELEASED} == set(range(1, FORMAT_VERSION + 1))


def test_an_earlier_conversion_is_mended_in_what_its_encodings_were_then(checkpoint, tmp_path, monkeypatch):
    then = read_manifest(ROOT / "tests" / "released" / "container-2-q3").precision
    with monkeypatch.context() as patch:
        patch.setattr(Precision, "choose", lambda *_, **__: then)
        coli.convert(checkpoint, tmp_path, experts="q3", dense="q4")
    files = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    for name in ("dense", "experts"):
        (tmp_path / f"{name}-000.safetensors").unlink()
    assert coli.convert(checkpoint, tmp_path, experts="q3", dense="q4").files_written == 2
    assert {path: path.read_bytes() for path in files} == files and not then.experts.trellis


@pytest.mark.parametrize(("kv_heads", "dense", "six"), [(1, "q4", True), (6, "q4", False), (1, "q8", False)])
def test_only_shared_values_in_q4_get_six_bits(kv_heads, dense, six, tmp_path):
    source = tiny.save(tiny.model("granite", num_key_value_heads=kv_heads), tmp_path / "source")
    result = coli.convert(source, tmp_path / "out", dense=dense)
    found = {(name.split(".")[-2], encoding.name) for name, encoding in result.precision.exceptions.items()}
    assert found == ({("v_proj", "q6")} if six else set())


def tiles_digest(kind):
    size = kind.row_bytes(512)
    rows = np.frombuffer(hashlib.shake_128(kind.name.encode()).digest(20 * size), np.uint8)
    return xxhash.xxh3_64_hexdigest(repack(rows.reshape(20, size), kind, 512))


def test_ggufs_types_lie_in_their_tiles_as_containers_have_them():
    """A sample of each would take a megabyte. Other tiles need a new format version."""
    stored = json.loads((ROOT / "tests" / "released" / "tiles-6.json").read_text())
    assert {name: tiles_digest(BY_NAME[name]) for name in stored} == stored
    assert stored.keys() == GGUF_ENCODINGS.keys()


def test_a_container_made_of_a_gguf_still_reads_text():
    with coli.load(ROOT / "tests" / "released" / "container-6-gguf") as engine:
        prompt = list(engine.tokenizer.encode_chat([{"role": "user", "content": "ab"}]))
        assert engine.tokenizer.backend.decode(prompt) == "user: ab" and prompt[-2:] == [257, 0]
        assert engine.stop_ids == {0} and engine.sampling.repetition_penalty == 1.25
