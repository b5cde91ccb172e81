"""Encoding a GGUF file's header."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from coli.checkpoint.gguf.header import MAGIC, GgufTensor

ALIGNMENT = 32  # unless the metadata says otherwise
_VERSION = 3
_NUMBERS = {int: (4, "I"), float: (6, "f"), bool: (7, "?")}  # their types' ids, and struct's codes
_SIGNED, _STRING, _ARRAY, _LONG = 5, 8, 9, 10


def encode_header(metadata: Mapping[str, Any], tensors: Iterable[GgufTensor]) -> bytes:
    """For tensors that follow it in this order, each padded to `ALIGNMENT`. Their own offsets don't count."""
    entries, offset = [], 0
    for tensor in tensors:
        sizes = struct.pack(f"<I{len(tensor.shape)}Q", len(tensor.shape), *reversed(tensor.shape))
        entries.append(_string(tensor.name) + sizes + struct.pack("<IQ", tensor.type.id, offset))
        offset += tensor.size + -tensor.size % ALIGNMENT
    pairs = [_string(key) + _value(value) for key, value in metadata.items()]
    header = b"".join([MAGIC, struct.pack("<IQQ", _VERSION, len(entries), len(pairs)), *pairs, *entries])
    return header + bytes(-len(header) % ALIGNMENT)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(encoded := text.encode())) + encoded


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, np.ndarray):  # where llama.cpp wants 64 bits
        return struct.pack(f"<IIQ{len(value)}Q", _ARRAY, _LONG, len(value), *value.tolist())
    if not isinstance(value, list):
        kind, code = _NUMBERS[type(value)]
        return struct.pack(f"<I{code}", kind, value)
    if all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    # llama.cpp wants signed integers in arrays.
    kind, code = (_SIGNED, "i") if type(value[0]) is int else _NUMBERS[type(value[0])]
    return struct.pack(f"<IIQ{len(value)}{code}", _ARRAY, kind, len(value), *value)
