"""The text of tokens that come one at a time, with the reasoning apart from the answer."""

from collections.abc import Mapping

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

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        earlier: list[int],
        marks: Mapping[int, str] | None = None,
        verbatim: bool = False,
    ) -> None:
        """`earlier` came after the prompt, in an answer that was cut off. `marks` stand in for tokens."""
        self._tokenizer, self._marks = tokenizer, marks or {}
        markers = {tokenizer.think_start, tokenizer.think_end, *tokenizer.hidden}
        last_marker = next((n for n in reversed(prompt) if n in markers), -1)
        self.thinking, self._begun = not verbatim and last_marker == tokenizer.think_start, verbatim
        self._reasoning, self._text, self._before = TextStream(tokenizer, []), TextStream(tokenizer, []), ""
        for token in earlier:
            self.add(token)
        self.flush(final=False)

    @property
    def reasoning(self) -> str:
        return self._reasoning.text

    @property
    def answer(self) -> str:
        return self._before + self._text.text

    def add(self, token: int) -> Reasoning | Text | None:
        kind = self._kind(token)
        if kind is None:
            return _event(Reasoning, self._reasoning.flush(final=True))
        if kind is Text and (mark := self._marks.get(token)):
            held = self._text.flush(final=True)
            self._before, self._text = self.answer + mark, TextStream(self._tokenizer, [])
            return Text(held + mark)
        return _event(kind, (self._reasoning if self.thinking else self._text).add(token))

    def flush(self, final: bool) -> Reasoning | Text | None:
        if self.thinking:
            return _event(Reasoning, self._reasoning.flush(final))
        return _event(Text, self._text.flush(final))

    def _kind(self, token: int) -> type[Reasoning | Text] | None:
        """None for the markers around the reasoning. Anywhere else they are part of what is said."""
        if token == self._tokenizer.think_start and not self._begun:
            self.thinking = self._begun = True
            return None
        if token == self._tokenizer.think_end and self.thinking:
            self.thinking, self._begun = False, True
            return None
        self._begun = self._begun or not self._tokenizer.backend.decode([token]).isspace()
        return Reasoning if self.thinking else Text


def _event(kind: type[Reasoning | Text], text: str) -> Reasoning | Text | None:
    return kind(text) if text else None
