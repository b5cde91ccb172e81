"""The shape of a conversation."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from coli.errors import ColiError

_EXAMPLE = 'Give a list such as [{"role": "user", "content": "Hello"}].'


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ColiError(f"{reprlib.repr(messages)} is not a conversation. {_EXAMPLE}")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise ColiError(f"Message {number} has no text as its content. {_EXAMPLE}")
        if not re.fullmatch(r"[a-z_]{1,32}", str(message.get("role", ""))):  # templates paste it into markers
            raise ColiError(f"Message {number} has the role {reprlib.repr(message.get('role'))}. {_EXAMPLE}")
    return [dict(message) for message in messages]
