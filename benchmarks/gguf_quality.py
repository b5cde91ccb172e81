"""KL divergence from the float32 model in transformers: coli's and llama.cpp's, on one GGUF and text."""

import argparse
from pathlib import Path

import torch
import transformers
from common import conclude
from quality import chunks_of, divergence, in_llama, predictions, texts_of

import coli
from coli.utils.progress import Progress
from coli.utils.settings import DEFAULT_MODEL

MOST = 1.05


@torch.no_grad()
def main(perplexity: str, files: list[Path], source: str, text: Path | None) -> None:
    chunks = chunks_of(texts_of(text), transformers.AutoTokenizer.from_pretrained(source))
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    reference, targets = predictions(lambda chunk: model(torch.tensor([chunk])).logits[0], chunks), {}
    model.to("meta")  # frees its weights
    for file in files:
        with coli.load(file, progress=Progress(), history="off") as engine:
            ours = divergence(f"coli on {file.name}", predictions(engine.logits, chunks), reference)
        ratio = ours / in_llama(perplexity, str(file), chunks, reference)
        targets[f"on {file.name}, at most {MOST} times llama.cpp's KL ({ratio:.3f})"] = ratio <= MOST
    conclude(targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("perplexity", help="llama.cpp's llama-perplexity")
    parser.add_argument("files", nargs="+", type=Path, help="GGUF files of one model")
    parser.add_argument("--source", default=DEFAULT_MODEL, help="its published checkpoint")
    parser.add_argument("--text", type=Path, help="default: half Python's reference manual, half argparse.py")
    main(**vars(parser.parse_args()))
