"""The text of tokens that come one at a time, with the reasoning apart from the answer."""

from tokenizers.decoders import DecodeStream

from coli.chat.tokenizer import Tokenizer
from coli.decoding.events import Reasoning, Text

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


class AnswerStream:
    """Splits on token ids, so text that only spells `</think>` ends nothing."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], earlier: list[int]) -> None:
        """`earlier` came after the prompt, in an answer that was cut off."""
        self._tokenizer = tokenizer
        markers = {tokenizer.think_start, tokenizer.think_end, *tokenizer.hidden}
        self._thinking = next((n for n in reversed(prompt) if n in markers), -1) == tokenizer.think_start
        self._begun = False
        kinds = [self._kind(token) for token in earlier]
        self._reasoning, self._answer = (
            TextStream(tokenizer, [n for n, kind in zip(earlier, kinds, strict=True) if kind is wanted])
            for wanted in (Reasoning, Text)
        )
        self._reasoning.flush(final=not self._thinking)

    @property
    def reasoning(self) -> str:
        return self._reasoning.text

    @property
    def answer(self) -> str:
        return self._answer.text

    def add(self, token: int) -> Reasoning | Text | None:
        kind = self._kind(token)
        if kind is None:
            return _event(Reasoning, self._reasoning.flush(final=True))
        return _event(kind, (self._reasoning if self._thinking else self._answer).add(token))

    def flush(self, final: bool) -> Reasoning | Text | None:
        if self._thinking:
            return _event(Reasoning, self._reasoning.flush(final))
        return _event(Text, self._answer.flush(final))

    def _kind(self, token: int) -> type[Reasoning | Text] | None:
        """None for the markers around the reasoning. Anywhere else they are part of what is said."""
        if token == self._tokenizer.think_start and not self._begun:
            self._thinking = self._begun = True
            return None
        if token == self._tokenizer.think_end and self._thinking:
            self._thinking, self._begun = False, True
            return None
        self._begun = self._begun or not self._tokenizer.backend.decode([token]).isspace()
        return Reasoning if self._thinking else Text


def _event(kind: type[Reasoning | Text], text: str) -> Reasoning | Text | None:
    return kind(text) if text else None
