"""What Qwen's templates refuse or drop since 3.5, though agents send it: a system message that is not the
first message, and a conversation in which no user asks anything.

The template gets a user's message in each one's place, and its text is put right afterwards.
"""

import secrets
from collections.abc import Callable

from coli.text.messages import Message


def render_in_any_order(
    render: Callable[[list[Message]], str], messages: list[Message], tag: Callable[[str], str]
) -> str:
    """`tag` writes special tokens as the template does."""
    mark = secrets.token_hex(12)
    # As a tool's result it begins no new turn, which would drop the reasoning before it from the prefix.
    before, after = tag("<tool_response>") + mark, mark + tag("</tool_response>")
    given = [
        {"role": "user", "content": before + message["content"].strip() + after}
        if index and message["role"] == "system"
        else message
        for index, message in enumerate(messages)
    ]
    if all(message["role"] != "user" for message in messages):
        given.insert(int(messages[0]["role"] == "system"), {"role": "user", "content": mark})
    text = render(given).replace(tag(f"<|im_start|>user\n{mark}<|im_end|>\n"), "")
    return text.replace(f"user\n{before}", "system\n").replace(after, "")
