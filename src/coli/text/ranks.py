"""A vocabulary that is published as tiktoken's ranks, as Kimi's is."""

import base64
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models

from coli.text.byte_level import to_byte_level
from coli.text.tokenizer_spec import Encode
from coli.utils.errors import ColiError
from coli.utils.files import FETCH_AGAIN, read_text

RANKS = "tiktoken.model"
_SPECIAL_TOKENS = 256  # they follow the ranks, and tokenizer_config.json names those that are in use
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CLITIC = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONGEST_RUN = 25_000  # of white space or of anything else: Kimi cuts there, since tiktoken can't cope
_RUNS = re.compile(r"\s+|\S+")


def load_ranks(path: Path, config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, Encode]:
    """A tokenizer that only names and decodes tokens, and what encodes plain text."""
    ranks = _read(path)
    backend = tokenizers.Tokenizer(models.BPE({to_byte_level(token): n for token, n in ranks.items()}, []))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(names := _special_names(config, len(ranks)))
    if backend.token_to_id(names[-1]) != len(ranks) + len(names) - 1:
        raise ColiError(f"The tokenizer_config.json beside {path} gives two tokens one name. {FETCH_AGAIN}")
    return backend, encoder_of(ranks)


def encoder_of(ranks: dict[bytes, int]) -> Encode:
    """No list of merges gives exactly what merging by rank does, so the encoding is tiktoken's."""
    import tiktoken

    encoding = tiktoken.Encoding(RANKS, pat_str=WORDS, mergeable_ranks=ranks, special_tokens={})
    return lambda text: [n for part in _short_runs(text) for n in encoding.encode_ordinary(part)]


def _read(path: Path) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise ColiError(f"Line {number:,} of {path} is no token with its rank. {FETCH_AGAIN}") from None
    if set(ranks.values()) != set(range(len(ranks))) or any(bytes([n]) not in ranks for n in range(256)):
        raise ColiError(f"{path} lacks some tokens or repeats some. {FETCH_AGAIN}")
    return ranks


def _special_names(config: dict[str, Any], first: int) -> list[str]:
    names = {str(n): f"<|reserved_token_{n}|>" for n in range(first, first + _SPECIAL_TOKENS)}
    named = config.get("added_tokens_decoder")
    for number, token in named.items() if isinstance(named, dict) else ():
        name = token.get("content") if isinstance(token, dict) else token
        if number not in names or not (isinstance(name, str) and name):
            raise ColiError(
                f"tokenizer_config.json has a token {number:.20} that doesn't fit the {first:,} in {RANKS}, "
                "so one of the two is cut off or from another model. Download or copy both again."
            )
        names[number] = name
    return list(names.values())


def _short_runs(text: str) -> list[str]:
    if len(text) <= _LONGEST_RUN:
        return [text]
    runs = _RUNS.finditer(text)
    cuts = [cut for run in runs for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN)]
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)]
