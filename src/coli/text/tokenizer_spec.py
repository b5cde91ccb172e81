"""What a `Tokenizer` is made from, whichever files held it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import tokenizers

Encode = Callable[[str], list[int]]


class TokenizerSpec(NamedTuple):
    backend: tokenizers.Tokenizer
    encode_plain: Encode
    named: dict[str, str]  # `bos_token`, `eos_token` and their kin
    templates: Mapping[str, str]  # by name: `default`, and perhaps `tool_use`
    model_type: object
    folder: Path | None = None  # which may hold the vendor's encoding file
    stops: frozenset[int] = frozenset()
    prefixes_chats: bool = False  # a template may leave the prefix to the tokenizer
