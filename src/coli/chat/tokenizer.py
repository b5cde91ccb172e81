"""The model's own tokenizer, with one addition: marker text in a message stays text."""

import re
import reprlib
import secrets
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers.decoders import ByteLevel

from coli.chat.calls.syntax import JsonCalls
from coli.chat.formats import chat_format
from coli.chat.marks import Marks
from coli.chat.messages import WORD, Messages, Tools, checked_messages, checked_tools
from coli.chat.template import ChatTemplate, find_template
from coli.checkpoint.files import FETCH_AGAIN, read_json, read_text
from coli.checkpoint.published import CONFIG
from coli.errors import ColiError

TOKENIZER, RANKS = "tokenizer.json", "tiktoken.model"
# Encoding takes a hundred bytes a character, so long texts go in pieces, cut where no token can span.
_LEAST_PIECE, _MOST_PIECE = 10_000, 100_000
_SEAM = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")
# A byte-level tokenizer spells printable bytes as themselves, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (TOKENIZER, RANKS))


class Tokenizer:
    def __init__(self, folder: Path, head_rows: int, template: Path | None = None) -> None:
        """`template` is a file to use if the folder has no chat template."""
        path = folder / TOKENIZER
        text = read_text(path, "Copy it from where the model came from, into the model's folder.")
        try:
            self.backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise ColiError(f"{path} is not a tokenizer ({error}). {FETCH_AGAIN}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self._head_rows = head_rows
        config = read_json(folder / "tokenizer_config.json", optional=True)
        self._named = _named_tokens(
            {**read_json(folder / "special_tokens_map.json", optional=True), **config}
        )
        self._format = chat_format(read_json(folder / CONFIG, optional=True).get("model_type"))
        self.call_syntax, self.efforts = self._format.calls, self._format.efforts
        self._template_source = find_template(folder, config)
        if self._template_source is None:
            self._template_source = read_text(template) if template else self._format.plain_template

        added = self.backend.get_added_tokens_decoder()
        self._added_ids = {token.content: n for n, token in added.items()}
        self.think_start, self.think_end = map(self._added_ids.get, ("<think>", "</think>"))
        self.hidden = {
            n for n, token in added.items() if token.special or token.content in self._named.values()
        }
        # A template's own added tokens are markers too: `<think>` is often not called special.
        markers = {
            n: token
            for n, token in added.items()
            if n in self.hidden
            or self._format.added_tokens_are_markers
            or (token.content.strip() and token.content in (self._template_source or ""))
        }
        self._markers = {token.content: (n, token.lstrip, token.rstrip) for n, token in markers.items()}
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # From here on the backend takes markers for text, and only `_encode` makes control tokens.
        self.backend.add_special_tokens([token.content for token in markers.values() if not token.special])
        self.backend.encode_special_tokens = True
        # A marker in a message crosses the template as its id between two fences.
        self._fence = f"q{secrets.token_hex(12)}q"

    @property
    def end_of_text(self) -> int | None:
        token = self._named.get("eos_token")
        return self.backend.token_to_id(token) if token else None

    @property
    def stop_ids(self) -> list[int]:
        ids = [self.end_of_text, *map(self._added_ids.get, self._format.stops)]
        return [n for n in ids if n is not None]

    @cached_property
    def padding_rows(self) -> NDArray[np.int64]:
        """The head's rows that stand for no token."""
        return np.array([n for n in range(self._head_rows) if self.backend.id_to_token(n) is None], np.int64)

    @cached_property
    def call_marks(self) -> Marks:
        markers = {name: token for name, (token, *_) in self._markers.items()}
        return Marks(markers, self.call_syntax.tags if self.call_syntax else ())

    def bytes_of(self, token: int) -> bytes:
        """What it stands for, which may be a part of a character."""
        if not isinstance(self.backend.decoder, ByteLevel):
            return str(self.backend.decode([token], skip_special_tokens=False)).encode()
        spelling: str = self.backend.id_to_token(token) or ""
        try:
            return bytes(map(_BYTES.__getitem__, spelling))
        except KeyError:  # an added token, which stands for itself
            return spelling.encode()

    @cached_property
    def prefix(self) -> list[int]:
        """What goes before any plain text."""
        if known := [self._added_ids[name] for name in self._format.prefix if name in self._added_ids]:
            return known
        sample = self.backend.encode("a")
        return list(sample.ids[: sample.sequence_ids.index(0)]) if 0 in sample.sequence_ids else []

    def encode(self, text: str, markers: bool) -> Iterator[int]:
        """Plain text, in which markers are control tokens or text, as `markers` says."""
        return self._encode(text if markers else self._fenced(text))

    def encode_raw(self, text: str) -> Iterator[int]:
        """Text to continue. Its markers are control tokens, and it gets the prefix unless it has it."""
        tokens = self._encode(text)
        start = list(islice(tokens, len(self.prefix)))
        return chain([] if start == self.prefix else self.prefix, start, tokens)

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        thinking: bool | None = None,
        effort: str | None = None,
        now: datetime | None = None,
    ) -> Iterator[int]:
        """A conversation, up to where the model's answer begins. None leaves a choice to the template.

        Some templates write the date. With the same `now`, a conversation begins the same way on any day.
        """
        self._check_switches(thinking, effort)
        if tools and "tools" not in self._template.variables:
            raise ColiError("This model's chat template has no place for tools. Leave them out.")
        options = {
            "tools": self._fenced(checked_tools(tools)) if tools else None,
            "enable_thinking": thinking,
            "reasoning_effort": effort,
        }
        conversation = self._fenced(checked_messages(messages, self._format.roles))
        if isinstance(self.call_syntax, JsonCalls) and "tool_calls" not in (self._template_source or ""):
            for message in conversation:
                if calls := message.get("tool_calls"):
                    message["content"] += self.call_syntax.written(calls)
                elif message["role"] == "tool":
                    message["role"] = self._format.result_role
        given = {name: value for name, value in options.items() if value is not None}
        return self._encode(self._template.render(conversation, now, **given))

    def ignored_switches(self, thinking: bool | None, effort: str | None) -> list[str]:
        """Those that are set, though the template doesn't look at them."""
        switches = (("thinking", "enable_thinking", thinking), ("effort", "reasoning_effort", effort))
        read = self._template.variables
        return [name for name, variable, value in switches if value is not None and variable not in read]

    def _check_switches(self, thinking: object, effort: object) -> None:
        if not isinstance(thinking, bool | None):
            raise ColiError(f"thinking is {reprlib.repr(thinking)}. Give True or False.")
        if effort is None:
            return
        known = self._format.efforts
        if not (isinstance(effort, str) and WORD.fullmatch(effort)) or (known and effort not in known):
            wanted = " or ".join(known) or "a word such as high"
            raise ColiError(f"This model has no effort {reprlib.repr(effort)}. Give {wanted}.")
        if thinking is False:
            raise ColiError("Thinking is off, so its effort has no place. Drop one of the two.")

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise ColiError(
                "This model has no chat template, so it may be a base model. Use its instruct version, "
                "or continue plain text with `coli run --raw`."
            )
        return ChatTemplate(self._template_source, self._named)

    def _fenced(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._marker_pattern.sub(
                lambda m: f"{self._fence}{self._markers[m[0]][0]}{self._fence}", value
            )
        if isinstance(value, Mapping):
            return {self._fenced(key): self._fenced(item) for key, item in value.items()}
        return [self._fenced(item) for item in value] if isinstance(value, list | tuple) else value

    def _encode(self, text: str) -> Iterator[int]:
        start, strip_start = 0, False
        for match in self._marker_pattern.finditer(text):
            marker, strip_end, strip_next = self._markers[match[0]]
            between = text[start : match.start()]
            between = between.rstrip() if strip_end else between
            yield from self._encode_text(between.lstrip() if strip_start else between)
            yield marker
            start, strip_start = match.end(), strip_next
        yield from self._encode_text(text[start:].lstrip() if strip_start else text[start:])

    def _encode_text(self, text: str) -> Iterator[int]:
        fenced = rf"{self._fence}(\d+){self._fence}"
        text = re.sub(fenced, lambda match: str(self.backend.id_to_token(int(match[1]))), text)
        start = 0
        while start < len(text):
            seam = _SEAM.search(text, start + _LEAST_PIECE, start + _MOST_PIECE)
            stop = seam.start() if seam else start + _MOST_PIECE
            if re.search("[\ud800-\udfff]", piece := text[start:stop]):
                raise ColiError("The text holds bytes that are not valid Unicode. Save it as UTF-8.")
            yield from self.backend.encode(piece, add_special_tokens=False).ids
            start = stop


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and their kin, each given as a string or as an object."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()
    }
    return {
        name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)
    }
