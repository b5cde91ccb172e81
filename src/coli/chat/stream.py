"""The text of tokens that come one at a time."""

from tokenizers.decoders import DecodeStream

from coli.chat.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"


class TextStream:
    """Holds back a character that is split over tokens until it is whole."""

    def __init__(self, tokenizer: Tokenizer, earlier: list[int]) -> None:
        """`earlier` are the tokens of an answer that was cut off, and whose text has been given out."""
        self._tokenizer = tokenizer
        self._stream = DecodeStream()
        self._tokens: list[int] = []
        self._decoded = self.text = ""
        for token in earlier:
            self.add(token)
        self.flush(final=False)

    def add(self, token: int) -> str:
        if token not in self._tokenizer.hidden:
            self._tokens.append(token)
            self._decoded += self._stream.step(self._tokenizer.backend, token) or ""
        return self._advance(self._decoded)

    def flush(self, final: bool) -> str:
        """What was held back. Unless the answer is `final`, half a character keeps waiting for its rest."""
        text = self._tokenizer.backend.decode(self._tokens, skip_special_tokens=False)
        return self._advance(text if final else text.rstrip(_REPLACEMENT))

    def _advance(self, text: str) -> str:
        new = text[len(self.text) :]
        self.text += new
        return new
