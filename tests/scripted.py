"""A tiny GLM that says what a test tells it to."""

import tiny
from support import edit_json

import coli
from coli.decoding.sampler import Sampler

STOPS = ["<|endoftext|>", "<|user|>", "<|observation|>"]


def glm(folder):
    """A container with GLM's markers and no chat template, marked as synthetic."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([*STOPS, "[gMASK]", "<sop>", "<|system|>", "<|assistant|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder / "source")
    tiny.model("glm").save_pretrained(folder / "source")
    edit_json(folder / "source" / "config.json", coli_synthetic=True)
    return coli.convert(folder / "source", folder / "container", progress=coli.Progress()).folder


def say(monkeypatch, engine, *pieces):
    """The next tokens of any engine. A piece is a text with markers, or token ids."""
    encode = engine.tokenizer.encode
    tokens = (
        n for piece in pieces for n in (encode(piece, markers=True) if isinstance(piece, str) else piece)
    )
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(tokens))
