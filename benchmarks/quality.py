"""KL divergence from the float32 model in transformers: coli's containers, colibri's gs64, and llama.cpp.

gs64 is simulated in torch with float inputs: int4 in groups of 64 with float32 scales of the largest
value / 7, an int8 embedding with a scale a row, and float32 routers and norms.
"""

import argparse
import inspect
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import numpy as np
import torch
import transformers
from common import conclude, output_of

import coli
from coli.compute.encodings import ENCODINGS, Encoding
from coli.utils.progress import Progress
from coli.utils.settings import DEFAULT_MODEL

CHUNKS, LENGTH = 8, 512
PLAIN_Q3 = Encoding("q3", 3, codebook=(-63, -38, -22, -9, 3, 15, 29, 49))  # eight fitted levels, no trellis


def texts_of(file: Path | None) -> list[str]:
    return (
        [file.read_text("utf-8-sig")] if file else ["\n".join(topics.values()), inspect.getsource(argparse)]
    )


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
    """Log-probabilities over the second half of each chunk, but for its last token, as in llama.cpp."""
    return torch.cat(
        [torch.as_tensor(logits_of(chunk))[LENGTH // 2 : -1].log_softmax(-1) for chunk in chunks]
    )


def divergence(name: str, own: torch.Tensor, reference: torch.Tensor) -> float:
    kl = torch.nn.functional.kl_div(own, reference, log_target=True, reduction="batchmean").item()
    same = (own.argmax(-1) == reference.argmax(-1)).float().mean()
    print(f"{name}: KL {kl:.5f}, same top token {same:.1%}", flush=True)
    return kl


def in_llama(perplexity: str, gguf: str, chunks: list[list[int]], reference: torch.Tensor) -> float:
    """llama-perplexity takes its tokens from the reference's file, so both engines score the same ones."""
    vocabulary, values = reference.shape[1], reference.numpy()
    least = np.maximum(values.min(1), values.max(1) - 16)[:, None]
    step = (values.max(1)[:, None] - least) / 65535
    codes = np.pad(np.rint((values - least) / step).clip(0).astype(np.uint16), [(0, 0), (0, vocabulary % 2)])
    with tempfile.NamedTemporaryFile() as base:
        base.write(b"_logits_" + np.int32([LENGTH, vocabulary, len(chunks), *np.ravel(chunks)]).tobytes())
        base.write(np.hstack([np.hstack([step, least]).astype(np.float32).view(np.uint16), codes]).tobytes())
        base.flush()
        command = perplexity, "-m", gguf, "-c", LENGTH, "--kl-divergence-base", base.name, "--kl-divergence"
        for _ in range(3):  # it may exit before its logging thread has written the end
            if "Same top p:" in (report := output_of(*command)):
                break
    kl, same = (re.search(rf"{name}: +([\d.]+)", report)[1] for name in ("Mean +KLD", "Same top p"))
    size = Path(gguf).stat().st_size
    name = f"llama.cpp on {Path(gguf).name}, {size / 1e6:.1f} MB"
    print(f"{name}: KL {float(kl):.5f}, same top token {same}%", flush=True)
    return float(kl)


def simulate_gs64(model) -> None:
    for name, weights in model.named_parameters():
        if weights.ndim > 1 and "router" not in name and not name.endswith("mlp.gate.weight"):
            vocabulary = "embed" in name or "lm_head" in name
            groups = weights.view(-1, weights.shape[-1] if vocabulary else 64)
            scales = (groups.abs().amax(1, keepdim=True) / (127 if vocabulary else 7)).clamp(min=1e-8)
            groups.div_(scales).round_().mul_(scales)


@torch.no_grad()
def main(source: str, text: Path | None, llama: list[str] | None, calibration: Path | None) -> None:
    chunks = chunks_of(texts_of(text), transformers.AutoTokenizer.from_pretrained(source))
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def in_torch(chunk: list[int]) -> torch.Tensor:
        return model(torch.tensor([chunk])).logits[0]

    def measure(name: str, logits_of) -> float:
        return divergence(name, predictions(logits_of, chunks), reference)

    reference = predictions(in_torch, chunks)
    simulate_gs64(model)
    gs64 = measure("gs64 (simulated)", in_torch)

    def converted(experts: str, dense: str, note: str = "", **options) -> tuple[float, int]:
        with tempfile.TemporaryDirectory() as folder:
            coli.convert(source, folder, experts=experts, dense=dense, progress=Progress(), **options)
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
            with coli.load(folder, progress=Progress(), history="off") as engine:
                if calibration and experts == "q8":
                    coli.calibrate(engine, calibration.read_text("utf-8-sig"), importance)
                return measure(f"{engine.precision}{note}, {size / 1e6:.1f} MB", engine.logits), size

    with tempfile.TemporaryDirectory() as scratch:
        importance = Path(scratch, "importance.npz")
        (q4, size), (q3, _) = converted("q4", "q4"), converted("q3", "q8")
        for experts in ("q4", "q8", "q6", "q2"):
            converted(experts, "q8")
        for encodings in (("q4", "q4"), ("q4", "q8"), ("q3", "q8"), ("q2", "q8")) if calibration else ():
            converted(*encodings, ", calibrated", importance=importance)
    with patch.dict(ENCODINGS, q3=PLAIN_Q3):
        plain, _ = converted("q3", "q8", ", without the trellis")
    targets = {
        f"q4 throughout has at most 0.6 times the KL of gs64 ({q4 / gs64:.2f})": q4 <= 0.6 * gs64,
        f"q3 has at most 0.7 times the KL that it has without the trellis ({q3 / plain:.2f})": q3
        <= 0.7 * plain,
    }
    if llama:
        theirs = in_llama(*llama, chunks, reference)
        targets[f"q4 throughout is below that KL ({q4 / theirs:.2f} times), within 745 MB"] = (
            q4 < theirs and size <= 745e6
        )
    conclude(targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default=DEFAULT_MODEL, help="a published checkpoint")
    parser.add_argument("--text", type=Path, help="default: half Python's reference manual, half argparse.py")
    parser.add_argument("--llama", nargs=2, metavar=("LLAMA_PERPLEXITY", "GGUF"), help="the model in Q4_K_M")
    parser.add_argument("--calibration", type=Path, help="other text, to convert with its importance too")
    main(**vars(parser.parse_args()))
