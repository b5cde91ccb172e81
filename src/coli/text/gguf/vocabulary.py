"""From a GGUF's tokens and merges to a tokenizer of the `tokenizers` library."""

import reprlib
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from coli.text.byte_level import from_byte_level
from coli.text.gguf.metadata import CONTROL, UNKNOWN, UNUSED, USER_DEFINED, TextMetadata
from coli.text.gguf.pre_tokenizers import GEMMA4, PRE_TOKENIZERS, PreTokenizer
from coli.text.ranks import encoder_of
from coli.text.tokenizer_spec import Encode, TokenizerSpec
from coli.utils.errors import ColiError

MAX_ADDED_CHARACTERS = 1_000_000  # of all added tokens; the most that a known model has is 40,000
_SPACE = "\u2581"  # as SentencePiece spells it


class UnknownTokenizer(ColiError):
    """The file is sound, and its model can run on token ids."""


def gguf_spec(metadata: Mapping[str, Any], name: str, model_type: object) -> TokenizerSpec:
    """`name` is the file's, for messages."""
    text = TextMetadata(metadata, name)
    pre = _pre_tokenizer(text)
    ordinary, added = _tokens(text, pre)
    # Added tokens keep the ids that the model has for them when they are added. The model that encodes
    # must not know them, or it could make one out of a message's text.
    backend = tokenizers.Tokenizer(models.BPE({token.content: n for n, token in added.items()}, []))
    backend.add_tokens(list(added.values()))
    merges = [] if pre.model == "ranks" else _merges(text, ordinary)
    backend.model = models.BPE(
        ordinary, merges, ignore_merges=pre.ignore_merges, byte_fallback=pre.model == "characters"
    )
    _set_pipeline(backend, pre)
    if (bos := _prefix(text, pre)) is not None:
        backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[("bos", bos)])
    encode = _by_ranks(text, ordinary) if pre.model == "ranks" else _by_merges(backend)
    return TokenizerSpec(
        backend, encode, text.named, text.templates, model_type, stops=text.stops, prefixes_chats=True
    )


def _pre_tokenizer(text: TextMetadata) -> PreTokenizer:
    model, pre = text.get("model", str), text.get("pre", str)
    if model == "gemma4":
        return GEMMA4
    if model == "gpt2" and pre in PRE_TOKENIZERS:
        return PRE_TOKENIZERS[pre]
    if model in (None, "none", "no_vocab"):
        what, remedy = "has no tokenizer", "Get a file that has one"
    elif model == "gpt2" and pre in (None, "", "default"):
        what, remedy = "doesn't name its pre-tokenizer", "Get a newer conversion"
    else:
        kind = f"pre-tokenizer {reprlib.repr(pre)}" if model == "gpt2" else f"tokenizer {reprlib.repr(model)}"
        what, remedy = f"has the unknown {kind}", "Upgrade coli"
    raise UnknownTokenizer(
        f"{text.name} {what}, so it can't read or write text. {remedy}, or run the original model."
    )


def _prefix(text: TextMetadata, pre: PreTokenizer) -> int | None:
    bos, stated = text.token_id("bos"), text.get("add_bos_token", bool)
    if stated and bos is None:
        raise text.damaged("every text is to begin with a token that it doesn't name")
    by_default = stated is None or pre is GEMMA4  # whose early files deny it wrongly
    return bos if stated or (by_default and pre.add_bos) else None


def _tokens(text: TextMetadata, pre: PreTokenizer) -> tuple[dict[str, int], dict[int, AddedToken]]:
    """The ordinary ones and the added ones. What only pads the head is neither."""
    ordinary, added, stops = dict[str, int](), dict[int, str](), text.stops_by_text
    if len(set(filter(None, text.tokens))) + text.tokens.count("") < len(text.tokens):
        raise text.damaged("two of its tokens have the same text, or text that is not UTF-8")
    for n, (token, kind) in enumerate(zip(text.tokens, text.types, strict=True)):
        if kind in (UNKNOWN, CONTROL, USER_DEFINED) or n in stops:
            if token not in ("", f"[PAD{n}]"):
                added[n] = token
        elif token and kind != UNUSED:
            ordinary[token] = n
    if not ordinary:
        raise text.damaged("it has no token for ordinary text")
    if sum(map(len, added.values())) > MAX_ADDED_CHARACTERS:
        raise text.damaged(f"its added tokens are over the limit of {MAX_ADDED_CHARACTERS:,} characters")
    if pre.model != "characters" and "\ufffd" in "".join(ordinary):  # no byte is spelled so
        raise text.damaged("a token's text is not UTF-8")
    # Plain text may hold a user-defined token, but tiktoken knows only special ones.
    plain = () if pre.model == "ranks" else {n for n in added if text.types[n] == USER_DEFINED} - stops
    return ordinary, {n: AddedToken(t, normalized=False, special=n not in plain) for n, t in added.items()}


def _merges(text: TextMetadata, ordinary: dict[str, int]) -> list[tuple[str, str]]:
    """Those among ordinary tokens."""
    merges, others = [], set(text.tokens).difference(ordinary)
    for merge in text.strings("merges"):
        left, _, right = merge.partition(" ")
        if left in ordinary and right in ordinary and left + right in ordinary:
            merges.append((left, right))
        elif not all(token in ordinary or token in others for token in (left, right, left + right)):
            raise text.damaged(f"it merges {reprlib.repr(merge)}, and lacks a token for that")
    return merges


def _set_pipeline(backend: tokenizers.Tokenizer, pre: PreTokenizer) -> None:
    if pre.model == "characters":
        backend.normalizer = normalizers.Replace(" ", _SPACE)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps)
    else:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        backend.decoder = decoders.ByteLevel()


def _by_merges(backend: tokenizers.Tokenizer) -> Encode:
    return lambda plain: backend.encode(plain, add_special_tokens=False).ids


def _by_ranks(text: TextMetadata, ordinary: dict[str, int]) -> Encode:
    ranks = dict(zip(map(from_byte_level, ordinary), ordinary.values(), strict=True))
    if len(ranks) < len(ordinary) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise text.damaged("it lacks the token for some byte, or spells some bytes in two ways")
    return encoder_of(ranks)
