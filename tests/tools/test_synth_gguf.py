"""Synthetic GGUF files, as the gguf package reads them. tests/peers has llama.cpp run them."""

import json

import gguf
import giants
import numpy as np
import pytest
import safetensors.torch
from support import call_coli, contents

import coli
from coli import ColiError
from coli.utils.progress import Progress

OLMOE = {
    "model_type": "olmoe",
    "vocab_size": 400,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "intermediate_size": 96,
    "max_position_embeddings": 512,
}


def synth(folder, content=OLMOE, name="model", **options):
    (folder / "config.json").write_text(json.dumps(content))
    return coli.synth(folder / "config.json", folder / name, layout="gguf", progress=Progress(), **options)


def test_types_and_sizes_of_weights(tmp_path):
    made = synth(tmp_path, experts="q4_k", dense="Q6_K")
    reader = gguf.GGUFReader(path := made.folder / "model.gguf")
    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
    kinds = {"ffn_up_exps": "Q4_K", "ffn_down_exps": "Q5_0", "attn_q": "Q6_K", "ffn_gate_inp": "F32"}
    assert {name: tensors[f"blk.1.{name}"].tensor_type.name for name in kinds} == kinds
    assert tensors["output"].tensor_type.name == "Q8_0" and path.stat().st_size == made.size_bytes
    up = gguf.dequantize(tensors["blk.1.ffn_up_exps"].data, gguf.GGMLQuantizationType.Q4_K) * 256**0.5
    assert up.shape == (8, 96, 256) and abs(up.mean()) < 0.04 and 0.9 < up.std() < 1.1
    assert abs(np.corrcoef(up.reshape(8, -1)) - np.eye(8)).max() < 0.1


def test_it_has_the_routers_of_the_container_and_runs_labelled_as_synthetic(tmp_path, capsys):
    (config := tmp_path / "config.json").write_text(json.dumps(OLMOE))
    options = "--layout", "gguf", "--experts", "F32", "--dense", "F32", "--json"
    report = json.loads(call_coli(capsys, "synth", config, tmp_path / "model", *options).out)
    assert (report["experts"], report["expert_count"], report["files_written"]) == ("F32", 16, 1)
    published = coli.synth(config, tmp_path / "published", layout="published", progress=Progress()).folder
    router = next(
        tensor
        for tensor in gguf.GGUFReader(tmp_path / "model/model.gguf").tensors
        if "0.ffn_gate_inp" in tensor.name
    )
    shards = [safetensors.torch.load_file(path) for path in published.glob("*.safetensors")]
    (expected,) = (shard[name] for shard in shards for name in shard if name.endswith("0.mlp.gate.weight"))
    assert np.allclose(router.data, expected.float(), rtol=0.01)
    with coli.load(tmp_path / "model") as engine:
        *_, done = engine.generate("sky", seed=0, max_tokens=20)
        assert engine.synthetic and len(set(done.tokens)) > 10


def test_a_second_try_mends_only_its_own(tmp_path):
    content = giants.config("deepseek", hidden_size=64)
    whole = contents(folder := synth(tmp_path, content).folder)
    assert set(whole) == {"model.gguf", "mtp-model.gguf"} and synth(tmp_path, content).files_written == 0
    (folder / "model.gguf").write_bytes(whole["model.gguf"][:-1000])
    assert synth(tmp_path, content).files_written == 1 and contents(folder) == whole
    with pytest.raises(ColiError, match="another model"):
        synth(tmp_path, content, seed=1)
    assert contents(folder) == whole


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (OLMOE, {"experts": "q4"}, "no GGUF type 'q4'.* Q4_K"),
        (OLMOE, {"disk": "100kB"}, "more than the 100"),
        (giants.CONFIGS["inkling"], {}, "llama.cpp has no architecture for inkling"),
        (giants.CONFIGS["kimi"], {}, "can't describe this config"),  # two counts of heads
    ],
)
def test_refusals_write_nothing(tmp_path, content, options, words):
    with pytest.raises(ColiError, match=words):
        synth(tmp_path, content, **options)
    assert not (tmp_path / "model").exists()
