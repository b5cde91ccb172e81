"""The grammar that makes an answer call a tool, or holds its calls to their schemas."""

import json
from collections.abc import Iterable

from llguidance import regex_to_lark

from coli.chat.calls.syntax import JsonCalls, TaggedCalls
from coli.chat.calls.use import Schema, Tool, ToolUse
from coli.chat.tokenizer import Tokenizer
from coli.errors import ColiError
from coli.grammar.definition import Grammar

_ANY_TEXT = "/(?s:.*)/"
_ANY_OBJECT = Tool({"type": "object", "additionalProperties": True}, strict=False)


def with_calls(answer: Grammar | None, use: ToolUse, tokenizer: Tokenizer) -> Grammar | None:
    """`answer` is for an answer that calls nothing. Calls that are neither required nor strict stay free."""
    if not (use.allowed and (answer or use.required or any(tool.strict for tool in use.tools.values()))):
        return answer
    if (syntax := tokenizer.call_syntax) is None:
        raise ColiError(
            "coli doesn't know how this model writes calls, so it can't enforce them. Use another."
        )
    writer = _Writer(tokenizer, syntax)
    call = " | ".join(writer.call(name, use.tools[name], use.required) for name in use.allowed)
    sequel = writer.after_opener(use.parallel)
    if use.required:
        start = "opener sequel"
    elif answer:
        start = f"opener sequel | {writer.part(answer)}"
    else:
        start = " | ".join(["TEXT", *(f"{writer.text_up_to(opener)} sequel" for opener in syntax.openers)])
    rules = [f"start: {start}", f"opener: {writer.tag(syntax.opener)}", f"sequel: {sequel}", f"call: {call}"]
    own = {"lark_grammar": "\n".join([*rules, f"TEXT: {_ANY_TEXT}", *writer.rules])}
    return Grammar("tool call", json.dumps({"grammars": [own, *writer.parts]}))


class _Writer:
    """In llguidance's notation. A schema is a grammar of its own, which the rules refer to."""

    def __init__(self, tokenizer: Tokenizer, syntax: JsonCalls | TaggedCalls) -> None:
        self._marks, self._syntax = tokenizer.call_marks, syntax
        self.parts: list[Schema] = []
        self.rules: list[str] = []

    def tag(self, tag: str) -> str:
        return " ".join(
            f"<[{part}]>" if isinstance(part, int) else _literal(part) for part in self._marks.parts(tag)
        )

    def text_up_to(self, opener: str) -> str:
        if self._marks.marked(opener) != opener:
            return f"TEXT {self.tag(opener)}"
        self.rules.append(f"{(name := f'lead{len(self.rules)}')}[lazy]: TEXT {_literal(opener)}")
        return name

    def part(self, grammar: Grammar) -> str:
        is_lark = not grammar.definition.startswith("{")
        (own,) = (
            [{"lark_grammar": grammar.definition}] if is_lark else json.loads(grammar.definition)["grammars"]
        )
        self.parts.append({**own, "name": (name := f"part{len(self.parts)}")})
        return f"@{name}"

    def after_opener(self, parallel: bool) -> str:
        syntax = self._syntax
        if isinstance(syntax, JsonCalls) and syntax.listed:
            return '"[" call ' + '(", " call)* ' * parallel + f'"]" {self.tag(syntax.closer)}'
        return (one := f"call {self.tag(syntax.closer)}") + f" (opener {one})*" * parallel

    def call(self, name: str, tool: Tool, required: bool) -> str:
        if tool.strict or required:
            try:
                return self._call(name, tool)
            except ColiError as error:
                if tool.strict:
                    raise ColiError(f"The tool {name!r:.80} is strict, but can't be. {error}") from None
        return self._call(name, _ANY_OBJECT)

    def _call(self, name: str, tool: Tool) -> str:
        schema = {"type": "object", "additionalProperties": False, **tool.parameters}
        checked = Grammar.json_schema(schema)
        if isinstance(syntax := self._syntax, JsonCalls):
            head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            return f'{_literal(head)} {self.part(checked)} "}}"'

        def argument(key: str, value: str) -> str:
            tags = [self.tag(tag) for tag in (*syntax.key, *syntax.value)]
            return f"({tags[0]} {key} {tags[1]} {tags[2]} ({value}) {tags[3]})"

        _refuse(schema, ("anyOf", "oneOf", "allOf", "$ref", "minProperties", "maxProperties"))
        needed = schema.get("required", [])
        arguments = [
            argument(_literal(key), self._value(tool, key)) + "?" * (key not in needed)
            for key in dict.fromkeys([*tool.properties, *needed])
        ]
        if schema["additionalProperties"] is not False and not arguments:
            arguments.append(argument(r"/[^\s]+/", self._value(tool, "")) + "*")
        return " ".join([_literal(name), *arguments])

    def _value(self, tool: Tool, key: str) -> str:
        shared: Schema = {
            name: tool.parameters[name] for name in ("$defs", "definitions") if name in tool.parameters
        }
        return " | ".join(
            self._string(schema)
            if schema.get("type", "string") == "string"
            else self.part(Grammar.json_schema({**schema, **shared}))
            for schema in tool.alternatives(key)
        )

    def _string(self, schema: Schema) -> str:
        if "const" in schema:
            return _literal(schema["const"])
        _refuse(schema, ("format", "allOf", "anyOf", "oneOf"))
        conditions = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        if pattern := schema.get("pattern"):
            core = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            before, after = (
                "(?s:.*)" * (not anchored) for anchored in (pattern[0] == "^", pattern[-1] == "$")
            )
            conditions.append(f"/{before}({core}){after}/")
        self.rules.append(f"{(name := f'STRING{len(self.rules)}')}: {' & '.join(conditions)}")
        return name


def _refuse(schema: Schema, keywords: Iterable[str]) -> None:
    if used := [keyword for keyword in keywords if keyword in schema]:
        raise ColiError(f"This model's calls can't be held to {used[0]} in that place. Remove it, or strict.")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
