"""KL divergence from the float32 model in transformers: coli's containers, and colibri's gs64 scheme.

gs64 is simulated in torch with float inputs: int4 in groups of 64 with float32 scales of the largest
value / 7, an int8 embedding with a scale a row, and float32 routers and norms.
"""

import argparse
import inspect
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from common import conclude

import coli
from coli.settings import DEFAULT_MODEL

CHUNKS, LENGTH = 8, 512


def chunks_of(texts: list[str], tokenizer) -> list[list[int]]:
    chunks = []
    for text in texts:
        tokens = tokenizer.encode(text)
        if len(tokens) < CHUNKS * LENGTH:
            raise SystemExit(f"A text has {len(tokens)} tokens. Give one of {CHUNKS * LENGTH} or more.")
        starts = np.linspace(0, len(tokens) - LENGTH, CHUNKS // len(texts), dtype=int)
        chunks += [tokens[start : start + LENGTH] for start in starts]
    return chunks


def predictions(logits_of, chunks: list[list[int]]) -> torch.Tensor:
    """Log-probabilities over the second half of each chunk."""
    return torch.cat([torch.as_tensor(logits_of(chunk))[LENGTH // 2 :].log_softmax(-1) for chunk in chunks])


def simulate_gs64(model) -> None:
    for name, weights in model.named_parameters():
        if weights.ndim > 1 and "router" not in name and not name.endswith("mlp.gate.weight"):
            vocabulary = "embed" in name or "lm_head" in name
            groups = weights.view(-1, weights.shape[-1] if vocabulary else 64)
            scales = (groups.abs().amax(1, keepdim=True) / (127 if vocabulary else 7)).clamp(min=1e-8)
            groups.div_(scales).round_().mul_(scales)


@torch.no_grad()
def main(source: str, text: Path | None) -> None:
    texts = (
        [text.read_text("utf-8-sig")] if text else ["\n".join(topics.values()), inspect.getsource(argparse)]
    )
    chunks = chunks_of(texts, transformers.AutoTokenizer.from_pretrained(source))
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def in_torch(chunk: list[int]) -> torch.Tensor:
        return model(torch.tensor([chunk])).logits[0]

    def measure(name: str, logits_of) -> float:
        own = predictions(logits_of, chunks)
        kl = torch.nn.functional.kl_div(own, reference, log_target=True, reduction="batchmean").item()
        same = (own.argmax(-1) == reference.argmax(-1)).float().mean()
        print(f"{name}: KL {kl:.4f}, same top token {same:.1%}", flush=True)
        return kl

    reference = predictions(in_torch, chunks)
    simulate_gs64(model)
    gs64, kls = measure("gs64 (simulated)", in_torch), {}
    for experts, dense in (("q4", "q4"), ("q4", "q8"), ("q8", "q8"), ("q3", "q8"), ("q2", "q8")):
        with tempfile.TemporaryDirectory() as folder:
            coli.convert(source, folder, experts=experts, dense=dense)
            with coli.load(folder) as engine:
                kls[experts, dense] = measure(str(engine.precision), engine.logits)
    ratio = kls["q4", "q4"] / gs64
    conclude({f"q4 throughout has at most 0.6 times the KL of gs64 ({ratio:.2f})": ratio <= 0.6})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=DEFAULT_MODEL, help="a published checkpoint")
    parser.add_argument("--text", type=Path, help="default: half Python's reference manual, half argparse.py")
    main(**vars(parser.parse_args()))
