"""Anthropic's Messages: the request."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from coli.dialects.ask import ApiError, Ask, Effort, Fields, Shape
from coli.dialects.bodies import (
    Body,
    Content,
    Count,
    Name,
    Part,
    Stops,
    TextPart,
    function_tool,
    one_or_many,
    past_call,
    text_of,
    without_billing,
)
from coli.dialects.messages_reply import MessagesReply

_BETWEEN_BLOCKS = "\n\n"
_HOSTED_TOOLS = (
    "web_search",
    "web_fetch",
    "code_execution",
    "tool_search",
    "advisor",
)  # Anthropic runs them itself


class Block(TextPart):
    thinking: str = ""
    id: str = ""
    name: Name | None = None
    input: Any = None
    tool_use_id: str = ""
    content: Any = None
    is_error: bool = False


class Result(Part):
    content: Content | None = None


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], one_or_many(lambda text: {"text": text}, list[Block])]

    def plain(self, place: str) -> Iterator[Fields]:
        """Tools' results are messages of their own, before the text."""
        texts, calls, results = [], [], 0
        for index, block in enumerate(self.content):
            here = f"{place}[{index}]"
            if block.type == "tool_use" and block.name:
                calls.append(past_call(block.id, block.name, block.input))
            elif block.type == "tool_result":
                results += 1
                yield {"role": "tool", "content": _result(block, here), "tool_call_id": block.tool_use_id}
            elif not block.type.endswith(("thinking", "server_tool_use", "_tool_result")):
                texts.append(text_of([block], place, first=index))
        if texts or calls or not results:
            text = ("" if self.role == "assistant" else _BETWEEN_BLOCKS).join(texts)
            reasoning = "".join(block.thinking for block in self.content) or None
            yield {"role": self.role, "content": text, "reasoning_content": reasoning, "tool_calls": calls}


def _result(block: Block, place: str) -> str:
    try:
        parts = Result.model_validate({"content": block.content}).content or []
    except ValueError:
        raise ApiError(
            f"{place}.content is no text or list of blocks. Give one.", f"{place}.content"
        ) from None
    parts = [
        TextPart(text=str(part.model_extra)) if part.type == "tool_reference" else part for part in parts
    ]
    return "Error: " * block.is_error + text_of(parts, f"{place}.content", _BETWEEN_BLOCKS)


class Tool(Part):
    type: str = "custom"
    name: Name
    description: str | None = None
    input_schema: Fields | None = None
    strict: bool = False


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Count | None = None


class Format(Part):
    type: Literal["json_schema"]
    content: Fields = Field(alias="schema")


class Output(Part):
    effort: Effort | None = None
    format: Format | None = None


class MessagesBody(Body):
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {"mcp_servers": ([],), "container": ()}

    messages: list[Message] = Field(min_length=1)
    system: Content | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: Output = Output()
    output_format: Format | None = None  # its earlier place

    def _ask(self) -> Ask:
        choice, prompt = self.tool_choice, self._prompt()
        options = self.sampling | {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": list(self._functions()) or None,
            "tool_choice": {"any": "required", "tool": {"name": choice.name}}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking": self.thinking.type != "disabled" and "prefill" not in prompt,
            "reasoning_budget": self.thinking.budget_tokens,
        }
        wanted = self.output_config.format or self.output_format
        shape = Shape("output_config.format", "json_schema", wanted.content) if wanted else None
        return Ask([prompt], options, shape=shape, effort=self.output_config.effort)

    def counting(self) -> Ask:
        return replace(self.ask(), only_count=True)

    def reply(self, model: str) -> MessagesReply:
        return MessagesReply(model)

    def _prompt(self) -> Fields:
        system = text_of(without_billing(self.system or []), "system", _BETWEEN_BLOCKS)
        messages = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += message.plain(f"messages[{index}].content")
        last = messages[-1]
        if len(messages) > 1 and last["role"] == "assistant" and not last["tool_calls"]:
            return {"messages": messages[:-1], "prefill": last["content"]}
        return {"messages": messages}

    def _functions(self) -> Iterator[Fields]:
        for index, tool in enumerate(self.tools or ()):
            if tool.type == "custom":
                yield function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            elif not tool.type.startswith(_HOSTED_TOOLS):
                raise ApiError.unsupported(f"tools[{index}].type", "Describe the tool with an input_schema.")
