"""OpenAI's batch format, for chat completions and plain completions."""

import reprlib
import secrets
import time
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from coli.batches.requests import OPTIONS, Defaults, Fields, Id, refuse_unknown, without_nulls
from coli.decoding.events import Done
from coli.errors import ColiError, ContextOverflow
from coli.grammar.definition import Grammar

if TYPE_CHECKING:
    from coli.chat.tokenizer import Tokenizer
    from coli.decoding.logprobs import Logprob
    from coli.engine import Engine

ID_FIELD = "custom_id"
_CHAT_URL, _COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
_CHAT_FIELDS = ("messages", "max_completion_tokens", "reasoning_effort", "top_logprobs")
# `--model` chooses the model, and the others can't change an answer.
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "stream_options", "parallel_tool_calls"),
)
# What coli can't do is accepted only with a value that asks for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "stream": (False,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
}
_KNOWN = (*OPTIONS, "logprobs", "response_format", *_WITHOUT_EFFECT, *_NEUTRAL)


def request(fields: Fields, defaults: Defaults) -> Fields:
    url, body = fields.get("url"), fields.get("body")
    if ID_FIELD not in fields or not isinstance(body, dict):
        raise ColiError("The line lacks a `custom_id` or a `body`. In OpenAI's format, give each line both.")
    refuse_unknown(fields, (ID_FIELD, "method", "url", "body"))
    if fields.get("method", "POST") != "POST":
        raise ColiError(f"method is {reprlib.repr(fields['method'])}. Give POST.")
    is_chat = url in (_CHAT_URL, _CHAT_URL.removeprefix("/v1"))
    if not is_chat and url not in (_COMPLETION_URL, _COMPLETION_URL.removeprefix("/v1")):
        raise ColiError(f"url is {reprlib.repr(url)}. Give {_CHAT_URL} or {_COMPLETION_URL}.")

    body = without_nulls(body)
    refuse_unknown(body, (*_KNOWN, *(_CHAT_FIELDS if is_chat else ["prompt"])))
    for name, neutral in _NEUTRAL.items():
        if name in body and body[name] not in neutral:
            raise ColiError(f"A batch can't honour {name} = {reprlib.repr(body[name])}. Leave it out.")
    options = {name: body[name] for name in OPTIONS if name in body}
    if "response_format" in body:
        options |= _response_format(body["response_format"])
    if is_chat:
        return defaults.chatting(_messages(body.get("messages")), options | _chat_options(body))
    if "logprobs" in body:
        options["logprobs"] = body["logprobs"]
    return defaults.continuing(_only_prompt(body.get("prompt")), options)


def _response_format(wanted: object) -> Fields:
    match wanted:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"grammar": Grammar.json_schema({"type": "object"})}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"grammar": Grammar.json_schema(schema)}
    raise ColiError(
        f"response_format is {reprlib.repr(wanted)}. "
        "Give the type text, json_object, or json_schema with a `json_schema.schema`."
    )


def _messages(messages: object) -> object:
    if not isinstance(messages, list):
        return messages  # the engine says what is wrong with it
    return [
        {**m, "role": "system"} if isinstance(m, dict) and m.get("role") == "developer" else m
        for m in messages
    ]


def _chat_options(body: Fields) -> Fields:
    options: Fields = {}
    if "max_completion_tokens" in body:
        options["max_tokens"] = body["max_completion_tokens"]
    if (effort := body.get("reasoning_effort")) is not None:
        options |= {"thinking": False} if effort == "none" else {"effort": effort}
    if not isinstance(logprobs := body.get("logprobs", False), bool):
        raise ColiError(f"logprobs is {reprlib.repr(logprobs)}. Give true, and a number as top_logprobs.")
    if logprobs:
        options["logprobs"] = body.get("top_logprobs", 0)
    elif body.get("top_logprobs"):
        raise ColiError("top_logprobs is given without logprobs. Set logprobs to true.")
    elif "logprobs" in body:
        options["logprobs"] = None
    return options


def _only_prompt(prompt: object) -> object:
    match prompt:
        case [str() | list() as only]:
            return only
        case [str() | list(), *_]:
            raise ColiError("The line has several prompts. Give each a line of its own.")
    return prompt


def answered(id: Id, line: int, is_chat: bool, done: Done, engine: "Engine") -> Fields:
    choice: Fields = {"index": 0, "finish_reason": "stop" if done.reason == "stop" else "length"}
    if is_chat:
        reasoning = {"reasoning_content": done.reasoning} if done.reasoning else {}
        choice["message"] = {"role": "assistant", "content": done.answer, "refusal": None, **reasoning}
    else:
        choice["text"] = done.answer
    choice["logprobs"] = None
    if done.logprobs is not None:
        logprobs = _of_answer(done.logprobs, engine.tokenizer) if done.reasoning else done.logprobs
        choice["logprobs"] = (_chat_logprobs if is_chat else _plain_logprobs)(logprobs, engine.tokenizer)
    label = secrets.token_hex(12)
    body = {
        "id": f"chatcmpl-{label}" if is_chat else f"cmpl-{label}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": engine.name,
        "choices": [choice],
        "usage": {
            "prompt_tokens": len(done.prompt),
            "completion_tokens": len(done.tokens),
            "total_tokens": len(done.prompt) + len(done.tokens),
        },
    }
    return _record(id, line, {"status_code": 200, "request_id": f"req_{label}", "body": body}, None)


def failed(id: Id | None, line: int, error: ColiError) -> Fields:
    code = "context_length_exceeded" if isinstance(error, ContextOverflow) else "invalid_request"
    return _record(id, line, None, {"code": code, "message": str(error)})


def _record(id: Id | None, line: int, response: Fields | None, error: Fields | None) -> Fields:
    return {"id": f"batch_req_{line}", "custom_id": id, "line": line, "response": response, "error": error}


def _of_answer(logprobs: list["Logprob"], tokenizer: "Tokenizer") -> list["Logprob"]:
    ends = (n + 1 for n, entry in enumerate(logprobs) if entry.token == tokenizer.think_end)
    return logprobs[next(ends, len(logprobs)) :]


def _text(token: int, tokenizer: "Tokenizer") -> str:
    return str(tokenizer.backend.decode([token], skip_special_tokens=False))


def _chat_logprobs(logprobs: list["Logprob"], tokenizer: "Tokenizer") -> Fields:
    def described(token: int, logprob: float) -> Fields:
        text = _text(token, tokenizer)
        return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}

    content = [
        {**described(token, logprob), "top_logprobs": [described(*other) for other in top]}
        for token, logprob, top in logprobs
    ]
    return {"content": content, "refusal": None}


def _plain_logprobs(logprobs: list["Logprob"], tokenizer: "Tokenizer") -> Fields:
    texts = [_text(entry.token, tokenizer) for entry in logprobs]
    return {
        "tokens": texts,
        "token_logprobs": [entry.logprob for entry in logprobs],
        # Reversed, so that of two tokens with the same text the likelier one stays.
        "top_logprobs": [{_text(n, tokenizer): value for n, value in reversed(e.top)} for e in logprobs],
        "text_offset": list(accumulate(map(len, texts), initial=0))[:-1],
    }
