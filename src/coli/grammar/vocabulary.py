"""A model's tokens as llguidance sees them: the bytes that the user will read, or nothing that can match."""

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers.decoders import ByteLevel

from coli.chat.tokenizer import Tokenizer
from coli.errors import ColiError


class Vocabulary:
    """Its public attributes and its call are what `TokenizerWrapper` asks for."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: frozenset[int]) -> None:
        backend, self._encode = tokenizer.backend, tokenizer.encode_plain
        if not isinstance(backend.decoder, ByteLevel):
            raise ColiError(
                "Grammars need a byte-level tokenizer, and this model's is not. Use another model."
            )
        markers: set[int | None] = {
            n for n, token in backend.get_added_tokens_decoder().items() if token.special
        }
        markers |= {tokenizer.think_start, tokenizer.think_end, *tokenizer.hidden, *stop_ids}
        self.texts = [
            b"" if n in markers else tokenizer.bytes_of(n) for n in range(size)
        ]  # empty for what is no text
        self._by_text = {text: n for n, text in enumerate(self.texts)}
        # The library's end of text is a token past the head: a model has any number of stop tokens.
        self.tokens = [text or b"<%d>" % n for n, text in enumerate([*self.texts, b""])]
        self.special_token_ids = [n for n, text in enumerate([*self.texts, b""]) if not text]
        self.eos_token_id, self.bos_token_id = size, None

    def for_llguidance(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens for forced text. They must spell it exactly, which a normalising tokenizer's may not."""
        tokens = self._encode(text.decode(errors="ignore"))
        if all(n < len(self.texts) for n in tokens) and b"".join(self.texts[n] for n in tokens) == text:
            return tokens
        singles = (self._by_text.get(bytes([byte])) for byte in text)
        return [n for n in singles if n is not None]
