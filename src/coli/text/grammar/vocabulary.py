"""A model's tokens as a grammar sees them: the bytes that the user will read, or nothing that can match."""

import pickle

import numpy as np
import xxhash

from coli.text.grammar.wire import SPECIAL_TOKEN
from coli.text.tokenizer import Tokenizer
from coli.utils.errors import ColiError


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: frozenset[int]) -> None:
        backend, self._tokenizer = tokenizer.backend, tokenizer
        if not tokenizer.spells_bytes:
            raise ColiError(
                "Grammars need a byte-level tokenizer, and this model's is not. Use another model."
            )
        special: set[int | None] = {
            n for n, token in backend.get_added_tokens_decoder().items() if token.special
        }
        special |= {tokenizer.think_start, tokenizer.think_end, *tokenizer.hidden, *stop_ids}
        texts = [b"" if n in special else tokenizer.bytes_of(n) for n in range(size)]
        self.lengths = np.fromiter(map(len, texts), np.int32)  # 0 for what is no text
        self.blank = np.fromiter(map(bytes.isspace, texts), np.bool_)
        self.pickle = pickle.dumps(texts)
        self.hash = xxhash.xxh3_128_digest(self.pickle)

    def tokens_for(self, forced: bytes) -> list[int]:
        """As far as they spell it exactly, which a normalising tokenizer's may not."""
        tokens = []
        for index, part in enumerate(SPECIAL_TOKEN.split(forced)):
            if index % 2:
                tokens.append(int(part))
                continue
            for token in self._tokenizer.encode_plain(part.decode(errors="ignore")):
                if token >= len(self.lengths) or not part.startswith(text := self._tokenizer.bytes_of(token)):
                    return tokens
                tokens.append(token)
                part = part[len(text) :]
            if part:
                break
        return tokens
