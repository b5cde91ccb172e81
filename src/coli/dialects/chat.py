"""OpenAI's chat completions."""

from collections import defaultdict
from typing import Any, Literal

from pydantic import Field

from coli.decoding.events import Done, Event, Reasoning, Text, ToolArguments, ToolCall
from coli.dialects.ask import ApiError, Ask, Effort, Fields
from coli.dialects.bodies import (
    Content,
    Count,
    Name,
    Part,
    TopLogprobs,
    function_tool,
    past_call,
    text_of,
    without_billing,
)
from coli.dialects.choices import ChoicesBody, ChoicesReply, finish_reason
from coli.dialects.reply import Frames


class Called(Part):
    name: Name
    arguments: Any = None


class PastCall(Part):
    id: str = ""
    function: Called


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def plain(self, index: int) -> Fields:
        role, place = (
            {"developer": "system", "function": "tool"}.get(self.role, self.role),
            f"messages[{index}].content",
        )
        if self.content is None and role in ("system", "user"):
            raise ApiError(f"{place} is missing. Add it.", place)
        parts = without_billing(self.content or []) if role == "system" else self.content or []
        return {
            "role": role,
            "content": text_of(parts, place),
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [
                past_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()
            ],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }


class Function(Part):
    name: Name
    description: str | None = None
    parameters: Fields | None = None
    strict: bool = False


class FunctionTool(Part):
    type: Literal["function"] = "function"
    function: Function


class TemplateSwitches(Part):
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None


class ChatBody(ChoicesBody):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()

    def _ask(self) -> Ask:
        switches, choice = self.chat_template_kwargs, self.tool_choice
        if switches.model_extra:
            raise ApiError.unsupported(f"chat_template_kwargs.{min(switches.model_extra):.60}")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs is given without logprobs. Set logprobs to true.", "top_logprobs")
        functions = [tool.function for tool in self.tools or ()]
        options = self.options | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": [function_tool(f.name, f.description, f.parameters, f.strict) for f in functions]
            or None,
            "tool_choice": choice if isinstance(choice, str) else {"name": choice.function.name},
            "parallel_tool_calls": self.parallel_tool_calls,
            "thinking": switches.enable_thinking,
        }
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        messages = [message.plain(index) for index, message in enumerate(self.messages)]
        effort = self.reasoning_effort or switches.reasoning_effort
        return Ask([{"messages": messages}], options, self.n, self.shape, effort)

    def reply(self, model: str) -> "ChatReply":
        return ChatReply(model, self)


class ChatReply(ChoicesReply):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: ChatBody) -> None:
        super().__init__(model, body, body.n)
        self._scored = defaultdict[int, list[Fields]](list)

    def begin(self) -> Frames:
        for choice in self._choices:
            yield self._chunk(choice, delta={"role": "assistant"})

    def _nothing(self, choice: int) -> Fields:
        return self._chunk(choice, delta={})

    def _on(self, choice: int, event: Event) -> Frames:
        match event:
            case Reasoning(text):
                yield self._chunk(choice, delta={"reasoning_content": text})
            case Text(text, logprobs):
                self._scored[choice] += (scored := list(map(self.scored, logprobs)))
                yield self._chunk(
                    choice, None, _logprobs(scored) if scored else None, delta={"content": text}
                )
            case ToolCall(index, id, name):
                call = {
                    "index": index,
                    "id": id,
                    "type": "function",
                    "function": {"name": name, "arguments": ""},
                }
                yield self._chunk(choice, delta={"tool_calls": [call]})
            case ToolArguments(index, text):
                yield self._chunk(
                    choice, delta={"tool_calls": [{"index": index, "function": {"arguments": text}}]}
                )
            case Done():
                silent = not (event.answer or event.tool_calls)
                yield self._chunk(choice, finish_reason(event), delta={"content": ""} if silent else {})

    def _choice(self, choice: int, done: Done) -> Fields:
        logprobs = None if done.logprobs is None else _logprobs(self._scored[choice])
        return {"message": done.message | {"refusal": None}, "logprobs": logprobs}


def _logprobs(scored: list[Fields]) -> Fields:
    return {"content": scored, "refusal": None}
