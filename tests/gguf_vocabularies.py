"""A GGUF's metadata for a vocabulary, as llama.cpp's converter writes it."""

import numpy as np

from coli.engine.loader.text_settings import TextSettings
from coli.text.byte_level import to_byte_level

NORMAL, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 3, 4, 5, 6
BYTES = [bytes([byte]) for byte in range(256)]


def merges_of(tokens):
    """Every way to make a token out of two, in the order of the tokens."""
    known = set(tokens)
    splits = ((token[:at], token[at:]) for token in tokens for at in range(1, len(token)))
    return [f"{left} {right}" for left, right in splits if left in known and right in known]


def metadata(pre, words, added=(), template=None, **keys):
    """`words` are bytes. Of the `added` tokens that follow them, those with a bar are control tokens."""
    tokens = list(map(to_byte_level, words))
    types = [CONTROL if set(token[:2]) & set("|\uff5c") else USER_DEFINED for token in added]
    given = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*tokens, *added],
        "token_type": np.array([NORMAL] * len(tokens) + types, np.int32),
        "merges": merges_of(tokens),
    }
    named = {f"tokenizer.ggml.{key}": value for key, value in (given | keys).items() if value is not None}
    return named | ({"tokenizer.chat_template": template} if template else {})


def settings(metadata, head_rows=0, model_type=None):
    return TextSettings.of_gguf(metadata, "model.gguf", {"model_type": model_type}, head_rows, None)
