"""Each fault in a published checkpoint gets one message, with its cause and a remedy."""

import json

import pytest
import safetensors.torch
import tiny
import transformers
from support import copy, edit_json, same_bits

import coli
from coli import ColiError

WEIGHTS, NORM = "model.safetensors", "model.norm.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 1234\n"


@pytest.fixture
def source(checkpoint, tmp_path):
    return copy(checkpoint, tmp_path)


def refused(source, pattern):
    with pytest.raises(ColiError, match=pattern) as error:
        coli.load(source)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("file", "damage", "pattern"),
    [
        (WEIGHTS, None, "no .safetensors weights. Give"),
        (WEIGHTS, lambda _: b"", "empty or cut off. Download"),
        (WEIGHTS, lambda content: content[:100], "inside its header.*Download"),
        (WEIGHTS, lambda content: content[:-2000], "2 kB shorter.*Download"),
        (WEIGHTS, lambda _: POINTER, "LFS pointer.*git lfs pull"),
        (WEIGHTS, lambda _: b"GGUF\3" + bytes(99), "is a GGUF file. Give that file itself"),
        (WEIGHTS, lambda _: b"PK\3\4" + bytes(99), "PyTorch archive.*original model"),
        (WEIGHTS, lambda _: b"<html>Not found</html>", "not a safetensors file. Download"),
        (WEIGHTS, lambda content: content.replace(b"[301,72]", b"[301,71]"), "embed_tokens.*don't agree"),
        (WEIGHTS, lambda content: content.replace(b"[301,72]", b"[72,301]"), r"\[72, 301\], not \[301, 72\]"),
        ("config.json", None, "config.json is missing. Copy"),
        ("config.json", lambda content: content[:50], "not valid JSON.*Copy"),
        ("config.json", lambda _: b"[]", "JSON object"),
        ("generation_config.json", lambda _: b'{"top_p": 7}', "generation_config.json, top_p is 7"),
        ("tokenizer.json", lambda _: POINTER, "LFS pointer"),
        ("tokenizer.json", lambda _: b"{}", "not a tokenizer"),
    ],
)
def test_a_damaged_file(source, file, damage, pattern):
    content = (source / file).read_bytes()
    (source / file).unlink()
    if damage:
        (source / file).write_bytes(damage(content))
    refused(source, pattern)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"model_type": "mixtral"}, "mixtral model, which coli doesn't implement.*granitemoe"),
        ({"model_type": None}, "no model_type"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "72"}, "'72' for hidden_size"),
        ({"num_attention_heads": 0}, "0 for num_attention_heads"),
        ({"num_key_value_heads": 4}, "no multiple"),
        ({"num_experts_per_tok": 8}, "8 of only 7"),
        ({"num_hidden_layers": 10**9}, "limit is 1024"),
        ({"num_local_experts": 10**9}, "limit is 500,000"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "doesn't account for: model.layers.1"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type to 'yarn'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method 'gptq'.*original release"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_followed(source, changes, pattern):
    edit_json(source / "config.json", **changes)
    refused(source, pattern)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [(lambda w: w.double(), "stored as F64"), (lambda w: w / 0, "NaN, an infinity")],
)
def test_a_tensor_that_cannot_be_converted(source, change, pattern):
    tensors = safetensors.torch.load((source / WEIGHTS).read_bytes())
    safetensors.torch.save_file({**tensors, NORM: change(tensors[NORM])}, source / WEIGHTS)
    refused(source, f"{NORM}.*{pattern}")


def test_shards(tmp_path):
    source = tiny.save(tiny.model("olmoe"), tmp_path, max_shard_size="500KB")
    (shard := sorted(source.glob("*.safetensors"))[1]).unlink()
    refused(source, f"{shard.name} is missing")
    edit_json(source / "model.safetensors.index.json", weight_map={NORM: "../elsewhere.safetensors"})
    refused(source, "in its own folder")


def test_a_dense_model(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    refused(tmp_path, r"dense model \(llama\)")


def test_other_things_than_a_checkpoint(tmp_path):
    (tmp_path / "mmproj.gguf").write_bytes(b"GGUF" + bytes(99))
    refused(tmp_path, "holds GGUF files, and no safetensors")
    (tmp_path / "notes").write_text("A model")
    refused(tmp_path / "notes", "is a file")
    refused(tmp_path / "nothing", "There is no folder")


def test_files_saved_on_windows_read_like_clean_ones(source, engine):
    for path in [*source.glob("*.json"), *source.glob("*.jinja")]:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    messages = [{"role": "user", "content": "sky"}]
    with coli.load(source) as other:
        assert same_bits(other.logits([1, 2]), engine.logits([1, 2]))
        assert list(other.tokenizer.encode_chat(messages)) == list(engine.tokenizer.encode_chat(messages))


def test_code_in_a_checkpoint_is_neither_run_nor_copied(source, tmp_path):
    (source / "remote.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    edit_json(source / "config.json", auto_map={"AutoConfig": "remote.Config"})
    with coli.load(source) as engine:
        assert not (tmp_path / "ran").exists() and not (engine.folder / "remote.py").exists()
