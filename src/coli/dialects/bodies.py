"""What the dialects' request bodies share. Null is absent, and unknown fields are passed over."""

import json
import re
import reprlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from coli.dialects.ask import ApiError, Ask, Fields
from coli.dialects.reply import Reply

Count = Annotated[int, Field(ge=0, le=2**62)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Stops = Annotated[list[_Stop], Field(max_length=64)]
_BILLING = re.compile(r"x-anthropic-billing-header:.*\n*")


def whole(value: Any) -> Any:
    """JSON has one kind of number, so 2.0 is an integer too. Some clients can't write it otherwise."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**64 else value


class Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: whole(value) for key, value in given.items() if value is not None}


class Body(Part):
    # Fields that coli has no use for, but that would change the answer unless they have one of these values.
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    model: str = ""
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=1000)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)

    def ask(self) -> Ask:
        for name, value in (self.model_extra or {}).items():
            if name in self.NEUTRAL and value not in self.NEUTRAL[name]:
                raise ApiError.unsupported(name)
        return self._ask()

    @abstractmethod
    def _ask(self) -> Ask: ...

    @abstractmethod
    def reply(self, model: str) -> Reply: ...

    @property
    def sampling(self) -> Fields:
        top_k = None if self.top_k is None else max(0, self.top_k)  # vLLM's clients send -1 for all
        return {"top_k": top_k} | {
            name: getattr(self, name) for name in ("temperature", "top_p", "min_p", "seed")
        }


class TextPart(Part):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


def one_or_many(wrap: Any, many: Any) -> BeforeValidator:
    """For a list that may be given as a single text."""
    return BeforeValidator(lambda given: [wrap(given)] if isinstance(given, str) else given, str | many)


Content = Annotated[list[TextPart], one_or_many(lambda text: {"text": text}, list[TextPart])]


def text_of(parts: Sequence[TextPart], place: str, between: str = "", first: int = 0) -> str:
    texts = []
    for index, part in enumerate(parts, first):
        if (text := part.refusal if part.text is None else part.text) is None:
            if "text" in part.type:
                raise ApiError(f"{place}[{index}] has no `text`. Give it one.", f"{place}[{index}].text")
            raise not_text(part.type, f"{place}[{index}]")
        texts.append(text)
    return between.join(texts)


def not_text(kind: str, place: str) -> ApiError:
    return ApiError(
        f"{place} is of the type {kind!r:.60}, but coli takes only text. Leave that part out.", place
    )


def without_billing(parts: Sequence[TextPart]) -> list[TextPart]:
    """Claude Code begins with a line that differs in each request, which would spoil every prefix."""
    if not (parts and (header := _BILLING.match(text := parts[0].text or ""))):
        return list(parts)
    rest = text[header.end() :]
    return [TextPart(text=rest), *parts[1:]] if rest else list(parts[1:])


def function_tool(name: str, description: str | None, parameters: Fields | None, strict: bool) -> Fields:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def past_call(id: str, name: str, arguments: object) -> Fields:
    """Arguments that are missing or cut off are none: the conversation must be able to go on."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    function = {"name": name, "arguments": arguments if isinstance(arguments, dict) else {}}
    return {"id": id, "type": "function", "function": function}


def invalid(errors: Sequence[Mapping[str, Any]], body: object) -> ApiError:
    """Of pydantic's complaints, the one about the innermost field."""

    def place(error: Mapping[str, Any]) -> list[str | int]:
        steps, value = [], body
        for step in error["loc"]:  # some steps name an option of a union, and not a field
            if (isinstance(value, dict) and step in value) or (
                isinstance(value, list) and isinstance(step, int)
            ):
                steps.append(step)
                value = value[step]
        return (
            [*steps, error["loc"][-1]]
            if error["type"] == "missing" and steps[-1:] != [error["loc"][-1]]
            else steps
        )

    error = max(errors, key=lambda error: len(place(error)))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in place(error)).lstrip(
        "."
    )
    if not param:
        return ApiError("The body is not a JSON object. Send the request's fields as one.")
    if error["type"] == "missing":
        return ApiError(f"{param} is missing. Add it.", param)
    wanted = re.sub(r" or instance of \w+", "", error["msg"])
    return ApiError(f"{param} is {reprlib.repr(error['input'])}. {wanted}.", param)
