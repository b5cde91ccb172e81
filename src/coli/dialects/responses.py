"""OpenAI's Responses: the request. coli stores no responses, so `input` is the whole conversation."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from coli.dialects.ask import ApiError, Ask, Effort, Fields, Shape
from coli.dialects.bodies import (
    Body,
    Content,
    Count,
    Name,
    Part,
    TopLogprobs,
    function_tool,
    not_text,
    one_or_many,
    past_call,
    text_of,
)
from coli.dialects.responses_reply import Origin, ResponsesReply

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Item(Part):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    name: Name | None = None
    namespace: str | None = None
    call_id: str = ""
    arguments: Any = None
    input: str = ""
    output: Content | None = None


class Tool(Part):
    type: str
    name: Name | None = None
    description: str | None = None
    parameters: Fields | None = None
    strict: bool = False
    format: Fields | None = None
    tools: list["Tool"] | None = None


class NamedChoice(Part):
    type: Literal["function", "custom"]
    name: Name
    namespace: str | None = None


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    content: Fields | None = Field(default=None, alias="schema")


class TextOptions(Part):
    format: TextFormat = TextFormat()
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Part):
    effort: Effort | None = None


class ResponsesBody(Body):
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("conversation", "prompt"), ()),
        "background": (False,),
    }

    input: Annotated[list[Item], one_or_many(lambda text: {"role": "user", "content": text}, list[Item])]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] | None = None
    top_logprobs: TopLogprobs | None = None
    previous_response_id: str | None = None
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)

    def _ask(self) -> Ask:
        if self.previous_response_id:
            remedy = "It stores no responses: send the whole conversation as input."
            raise ApiError.unsupported("previous_response_id", remedy)
        choice, scored = self.tool_choice, "message.output_text.logprobs" in (self.include or ())
        options = self.sampling | {
            "max_tokens": self.max_output_tokens,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logprobs": (self.top_logprobs or 0) if scored else self.top_logprobs or None,
            "tools": [function for function, _ in self._functions] or None,
            "tool_choice": choice
            if isinstance(choice, str)
            else {"name": _flat(choice.namespace, choice.name)},
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        return Ask(
            [{"messages": self._messages()}], options, shape=self._shape(), effort=self.reasoning.effort
        )

    def reply(self, model: str) -> ResponsesReply:
        repeated = {
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "parallel_tool_calls",
            "tool_choice",
        }
        echoed = self.model_dump(include=repeated, exclude_none=True)
        echoed["tools"] = [tool.model_dump(exclude_unset=True) for tool in self.tools or ()]
        origins = {function["function"]["name"]: origin for function, origin in self._functions}
        return ResponsesReply(model, echoed, origins)

    def _shape(self) -> Shape | None:
        wanted = self.text.format
        if wanted.type == "json_schema" and wanted.content is None:
            raise ApiError("text.format has no schema. Add it.", "text.format.schema")
        schema = wanted.content if wanted.type == "json_schema" else {"type": "object"}
        return None if wanted.type == "text" else Shape("text.format", "json_schema", schema)

    @cached_property
    def _functions(self) -> list[tuple[Fields, Origin]]:
        return list(_flattened(self.tools or [], None, "tools"))

    def _messages(self) -> list[Fields]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.input):
            _add(messages, item, f"input[{index}]")
        if not messages:
            raise ApiError("input is empty. Give a text, or a list of messages.", "input")
        return messages


def _flat(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _flattened(tools: list[Tool], namespace: str | None, place: str) -> Iterator[tuple[Fields, Origin]]:
    """Tools that OpenAI would run itself, such as web_search, are left out."""
    for index, tool in enumerate(tools):
        if tool.type not in ("function", "custom", "namespace"):
            continue
        if not tool.name:
            raise ApiError(f"{place}[{index}].name is missing. Add it.", f"{place}[{index}].name")
        name, origin = _flat(namespace, tool.name), Origin(tool.name, namespace, tool.type == "custom")
        if tool.type == "namespace":
            yield from _flattened(tool.tools or [], name, f"{place}[{index}].tools")
        elif origin.custom:
            grammar = (tool.format or {}).get("definition")
            about = [tool.description, grammar and f"The input must follow this grammar:\n{grammar}"]
            yield function_tool(name, "\n\n".join(filter(None, about)), _FREE_TEXT, False), origin
        else:
            yield function_tool(name, tool.description, tool.parameters, tool.strict), origin


def _add(messages: list[Fields], item: Item, place: str) -> None:
    def assistant() -> Fields:
        """Reasoning, text and calls are items of their own, and parts of one message."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    def needed(name: str) -> Any:
        if (value := getattr(item, name)) is None:
            raise ApiError(f"{place}.{name} is missing. Add it.", f"{place}.{name}")
        return value

    match item.type:
        case "message":
            role, text = needed("role"), text_of(needed("content"), f"{place}.content")
            if role == "assistant":
                assistant()["content"] += text
            else:
                messages.append({"role": "user" if role == "user" else "system", "content": text})
        case "reasoning":
            if text := text_of(item.content or item.summary or [], f"{place}.content"):
                assistant()["reasoning_content"] = assistant().get("reasoning_content", "") + text
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            assistant()["tool_calls"].append(
                past_call(item.call_id, _flat(item.namespace, needed("name")), arguments)
            )
        case "function_call_output" | "custom_tool_call_output":
            text = text_of(item.output or [], f"{place}.output")
            messages.append({"role": "tool", "content": text, "tool_call_id": item.call_id})
        case "item_reference":
            raise ApiError.unsupported(place, "It stores no items: send the item itself.")
        case kind if not kind.endswith("_search_call"):
            raise not_text(kind, place)
