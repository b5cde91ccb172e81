"""One question with a tool, through each official client: the reasoning, text, calls and why it ended."""

import json

USER = [{"role": "user", "content": "sky"}]


def by_chat(site, streams, schema, most=None, stop=None, **options):
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    asked = {"model": "m", "messages": USER, "tools": tools, "max_tokens": most, "stop": stop, **options}
    if streams:
        with site.openai.chat.completions.stream(**asked) as stream:
            (choice,) = stream.until_done().current_completion_snapshot.choices
    else:
        (choice,) = site.openai.chat.completions.create(**asked).choices
    calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]
    reason = {"tool_calls": "calls"}.get(choice.finish_reason, choice.finish_reason)
    return getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls, reason


def by_responses(site, streams, schema, most=None, **options):
    tools = [{"type": "function", "name": "note", "parameters": schema}]
    asked = {"model": "m", "input": USER, "tools": tools, "max_output_tokens": most, **options}
    if streams:
        with site.openai.responses.stream(**asked) as stream:
            *events, last = stream
        response = last.response
        pieces = (event.delta for event in events if event.type == "response.output_text.delta")
        assert "".join(pieces) == response.output_text
    else:
        response = site.openai.responses.create(**asked)
    calls = [(item.name, item.arguments) for item in response.output if item.type == "function_call"]
    reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
    reason = "length" if response.status == "incomplete" else "calls" if calls else "stop"
    return reasoning, response.output_text, calls, reason


def by_messages(site, streams, schema, most=2000, stop=None, **options):
    asked = {"model": "m", "messages": USER, "tools": [{"name": "note", "input_schema": schema}], **options}
    asked |= {"max_tokens": most, "stop_sequences": stop and [stop], "thinking": {"type": "adaptive"}}
    if streams:
        with site.anthropic.messages.stream(**asked) as stream:
            message = stream.get_final_message()
    else:
        message = site.anthropic.messages.create(**asked)
    reasoning, text = (
        "".join(getattr(block, key, "") for block in message.content) for key in ("thinking", "text")
    )
    calls = [(block.name, json.dumps(block.input)) for block in message.content if block.type == "tool_use"]
    return (
        reasoning,
        text,
        calls,
        {"tool_use": "calls", "max_tokens": "length"}.get(message.stop_reason, "stop"),
    )


WAYS = [(dialect, streams) for dialect in (by_chat, by_responses, by_messages) for streams in (False, True)]
