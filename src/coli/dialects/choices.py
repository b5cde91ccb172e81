"""What OpenAI's two kinds of completion share: their options, and replies that are lists of choices."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from coli.decoding.events import Done
from coli.dialects.ask import ApiError, Fields, Shape
from coli.dialects.bodies import Body, Count, Part, Stops, one_or_many
from coli.dialects.reply import Frames, PromptProgress, Reply

Penalty = Annotated[float, Field(ge=-2, le=2)]
Repetition = Annotated[float, Field(ge=0.01, le=100)]


class NamedSchema(Part):
    content: Fields | None = Field(None, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Part):
    include_usage: bool = False


class ChoicesBody(Body):
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        # OpenAI's own
        **dict.fromkeys(("audio", "web_search_options", "functions", "function_call"), ([], "none")),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "suffix": ("",),
        # and what clients send to llama.cpp and vLLM
        **dict.fromkeys(("typical_p", "tfs_z", "length_penalty", "best_of", "add_generation_prompt"), (1,)),
        **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
        **dict.fromkeys(("min_tokens", "ignore_eos", "use_beam_search", "continue_final_message"), (0,)),
        **dict.fromkeys(
            ("include_stop_str_in_output", "truncate_prompt_tokens", "prompt_logprobs"), (False,)
        ),
        **dict.fromkeys(("stop_token_ids", "bad_words", "allowed_token_ids", "documents"), ([],)),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("structured_outputs", "json_schema", "chat_template"), ()),
    }

    n: int = Field(1, ge=1, le=128)
    max_tokens: Count | None = None
    stop: Annotated[Stops, one_or_many(str, Stops)] | Literal[""] = []  # noqa: RUF012 - pydantic copies it
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Repetition | None = None
    repeat_penalty: Repetition | None = None  # llama.cpp's name for it
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}  # noqa: RUF012
    response_format: ResponseFormat | None = None
    grammar: str = ""  # GBNF
    stream_options: StreamOptions = StreamOptions()
    return_progress: bool = False

    @property
    def options(self) -> Fields:
        return self.sampling | {
            "max_tokens": self.max_tokens,
            "stop": self.stop or None,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty or self.repeat_penalty,
            "logit_bias": self.logit_bias or None,
        }

    @property
    def shape(self) -> Shape | None:
        wanted = self.response_format
        if not wanted or wanted.type == "text":
            return Shape("grammar", "gbnf", self.grammar) if self.grammar else None
        if self.grammar:
            raise ApiError("An answer follows one grammar. Drop grammar or response_format.", "grammar")
        if wanted.type == "json_object":
            return Shape(
                "response_format", "json_schema", (wanted.model_extra or {}).get("schema", {"type": "object"})
            )
        if not wanted.json_schema or wanted.json_schema.content is None:
            raise ApiError(
                "response_format has no json_schema.schema. Add it.", "response_format.json_schema"
            )
        return Shape("response_format", "json_schema", wanted.json_schema.content)


class ChoicesReply(Reply):
    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, model: str, body: ChoicesBody, choices: int) -> None:
        super().__init__(model, body.n)
        self._with_usage, self._with_progress = body.stream_options.include_usage, body.return_progress
        self._choices = range(choices)

    @abstractmethod
    def _nothing(self, choice: int) -> Fields:
        """A chunk that adds nothing to a choice."""

    @abstractmethod
    def _choice(self, choice: int, done: Done) -> Fields: ...

    def _chunk(
        self, choice: int, reason: str | None = None, logprobs: Fields | None = None, **content: Any
    ) -> Fields:
        return self._envelope(
            self.CHUNK, [{"index": choice, **content, "logprobs": logprobs, "finish_reason": reason}]
        )

    def _envelope(self, kind: str, choices: list[Fields]) -> Fields:
        id = f"{self.PREFIX}-{self.label}"
        return {"id": id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def keep_alive(self) -> Frames:
        yield self._nothing(next((choice for choice in self._choices if choice not in self.endings), 0))

    def progress(self, progress: PromptProgress) -> Frames:
        if self._with_progress:
            yield next(self.keep_alive()) | {"prompt_progress": progress._asdict()}

    def end(self) -> Frames:
        if self._with_usage:
            yield self._envelope(self.CHUNK, []) | self._figures()

    def whole(self) -> Fields:
        choices = [
            {"index": choice, "finish_reason": finish_reason(done), **self._choice(choice, done)}
            for choice, done in sorted(self.endings.items())
        ]
        return self._envelope(self.WHOLE, choices) | self._figures()

    def _figures(self) -> Fields:
        usage, stats = self.usage, self.endings[0].stats
        return {
            "usage": {
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.generated,
                "total_tokens": usage.prompt + usage.generated,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            },
            # Under llama.cpp's names, which some clients show.
            "timings": {"prompt_per_second": stats.prefill_tok_s, "predicted_per_second": stats.decode_tok_s},
        }


def finish_reason(done: Done) -> str:
    return "length" if done.reason != "stop" else "tool_calls" if done.tool_calls else "stop"
