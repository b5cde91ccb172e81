"""A tokenizer and a chat template for a config that came without them."""

import json
from itertools import chain, count, islice, product
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from coli.text.tokenizer import TOKENIZER

END, ROLE, TEXT = SPECIAL_TOKENS = ["<|end|>", "<|role|>", "<|text|>"]
_TEMPLATE = (
    "{% for message in messages %}"
    f"{ROLE}{{{{ message.role }}}}{TEXT}{{{{ message.content }}}}{END}"
    "{% endfor %}"
    f"{{% if add_generation_prompt %}}{ROLE}assistant{TEXT}{{% endif %}}"
)
_NORMAL, _CONTROL = 1, 3  # GGUF's types of token
_SPACE = "Ġ"  # as byte-level vocabularies spell it
_SYLLABLES = ["".join(pair) for pair in product("bdfgklmnprstvz", "aeiou")]


def _vocabulary(size: int) -> list[str]:
    """Text is read a byte at a time. The other rows of the head get made-up words, since a row without a
    token is never sampled, and an answer drawn from a few hundred would soon repeat itself or stop."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), key=lambda byte: (byte != _SPACE, byte))
    words = (_SPACE + "".join(word) for length in count(1) for word in product(_SYLLABLES, repeat=length))
    return list(islice(chain(SPECIAL_TOKENS, alphabet, words), size))


def text_metadata(vocab_size: int) -> dict[str, Any]:
    """For a GGUF."""
    tokens = [*_vocabulary(vocab_size - 1), 2 * _SPACE]
    keys = {
        "model": "gpt2",
        "pre": "olmo",  # GPT-2's split
        "tokens": tokens,
        "token_type": [_CONTROL if token in SPECIAL_TOKENS else _NORMAL for token in tokens],
        "merges": [f"{_SPACE} {_SPACE}"],  # or ik_llama.cpp warns in the middle of its output
        "bos_token_id": SPECIAL_TOKENS.index(END),
        "eos_token_id": SPECIAL_TOKENS.index(END),
        "add_bos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": _TEMPLATE
    }


def text_files(vocab_size: int) -> dict[str, bytes]:
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(_vocabulary(vocab_size))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    return {
        TOKENIZER: tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
        "chat_template.jinja": _TEMPLATE.encode(),
    }
