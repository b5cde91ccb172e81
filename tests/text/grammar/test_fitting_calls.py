"""Calls under a grammar, in each family's syntax: all are valid, and the model's own stand."""

import json
import re
from functools import cache

import numpy as np
import pytest
from chat_formats import HEAD_ROWS, reply_to
from masked import stands
from preferences import FAMILIES, GLM, GRANITE, write_format
from spellings import REAL, is_valid

from coli import ColiError, Grammar
from coli.text.detokenizer import Detokenizer
from coli.text.grammar.constraint import Constraints, with_calls
from coli.text.tokenizer import Tokenizer
from coli.text.tool_calls.use import ToolUse

pytestmark = pytest.mark.usefixtures("here")
QUESTION = [{"role": "user", "content": "Hello"}]
OBJECTS = [name for name in REAL if name != "pydantic RootModel[list[Person]]"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}


class Family:
    def __init__(self, name, folder):
        self.name, self.tokenizer = name, Tokenizer(write_format(name, folder), HEAD_ROWS)
        self.shared = Constraints(self.tokenizer, HEAD_ROWS, frozenset(self.tokenizer.stop_ids))

    def start(self, prompt, use, answer=None):
        return self.shared.start(with_calls(answer, use, self.tokenizer, prompt), prompt, [])

    def calls_in(self, prompt, tokens, use):
        detokenizer = Detokenizer(self.tokenizer, prompt, [], use=use)
        for token in tokens:
            detokenizer.add(token)
        detokenizer.end(final=True)
        return [call.arguments for call in detokenizer.calls]

    def random_arguments(self, schema, strict):
        """None if chance hasn't ended the call."""
        use = ToolUse([{"name": "f", "parameters": schema, "strict": strict}], {"name": "f"}, False)
        prompt = list(self.tokenizer.encode_chat(QUESTION, thinking=False))
        constraint, random, tokens = self.start(prompt, use), np.random.default_rng(0), []
        singles = [token for text in '"]},' for token in self.tokenizer.encode_plain(text)]
        closer = list(self.tokenizer.encode("\n</parameter>", parse_special=False))
        special_tokens = [*self.tokenizer.call_sentinels.by_token, *self.tokenizer.encode_plain("</")]
        while len(tokens) < 900 and not constraint.finished:
            logits = random.gumbel(size=HEAD_ROWS).astype(np.float32)
            logits[[*singles, *special_tokens]] += 3.5
            logits[closer[0]] += 3
            for done in range(1, len(closer)):  # chance would never spell it
                logits[closer[done]] += 20 * (tokens[-done:] == closer[:done])
            logits[self.tokenizer.padding_rows] = -np.inf
            if self.tokenizer.think_start is not None:
                logits[self.tokenizer.think_start] = -np.inf
            constraint.mask(logits)
            if (token := int(logits.argmax())) in self.shared.stop_ids:
                break
            tokens.append(token)
            constraint.accept(token)
        if len(tokens) == 900:
            return None
        (arguments,) = self.calls_in(prompt, tokens, use)
        return arguments

    def reply(self, text, *calls):
        made = [{"name": "f", "arguments": arguments} for arguments in calls]
        message = {"role": "assistant", "content": text, "reasoning_content": "hm", "tool_calls": made}
        return reply_to(self.tokenizer, QUESTION, message)

    def lets_stand(self, prompt, tokens, use, answer=None):
        """Up to where the grammar is done, which may be before the last markup."""
        constraint = self.start(prompt, use, answer)
        for token in tokens:
            if constraint.finished:
                return True
            if not stands(constraint, token):
                return False
            constraint.accept(token)
        return stands(constraint, min(self.shared.stop_ids))


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda name: Family(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", FAMILIES)
def test_real_schemas_can_be_strict_and_their_calls_are_valid(family, name):
    """Each family takes its share of them, and calls some."""
    share, finished = OBJECTS[FAMILIES.index(name) :: len(FAMILIES)], 0
    share = [REAL[each] for each in share if each not in ("pydantic Article", "pydantic Citation")]
    for schema in share:
        family(name).start([1], ToolUse([{"name": "f", "parameters": schema, "strict": True}], "auto", True))
    for schema in share[::6]:
        if arguments := family(name).random_arguments(schema, strict=True):
            assert is_valid(arguments, schema), arguments
            finished += 1
    assert finished >= 2


@pytest.mark.parametrize("name", FAMILIES)
def test_what_cannot_be_enforced_in_a_forced_call_costs_only_itself(family, name):
    properties = {
        "unit": {"enum": ["C", "F"]},
        "ids": {"type": "array", "uniqueItems": True, "items": {"type": "integer"}, "contains": {}},
        "code": {"type": "string", "pattern": r"(a)\1", "maxLength": 2},
        "either": {"oneOf": [{"type": "number"}, {"type": "integer"}]},
        "odd": {"type": "boolean", "required": True, "$ref": "#/nowhere"},
    }
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    got = json.loads(family(name).random_arguments(schema, strict=False))
    assert got.keys() == properties.keys() and got["unit"] in ("C", "F") and len(got["code"]) <= 2
    assert all(n % 1 == 0 for n in got["ids"]) and type(got["either"]) in (int, float)
    assert type(got["odd"]) is bool
    with pytest.raises(ColiError, match=r"'f' is strict, but can't be.* at #/properties/ids: .*'contains'"):
        family(name).random_arguments(schema, strict=True)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (CITY, {"days": 2, "city": "Zürich 🙂\n"}),
        (CITY, {"city": 'a "</parameter>" <parameter=days>\n</function> b</parameter>'}),
        (CITY, {"other": [1, {"a": None}], "city": "12"}),
        (REAL["pydantic Outline"], {"children": [{"title": "a"}], "title": "1"}),
        (REAL["pydantic Shell"], {"cwd": None, "env": {"A": "b"}, "command": ["ls", "-l"]}),
        (REAL["pydantic Shell"], {"command": "ls", "cwd": "/tmp"}),
        (REAL["pydantic Training"], {"batch": 16, "rate": 1e-05}),
        (REAL["pydantic Meeting"], {"length": "PT1H", "start": "2024-02-29T10:00:00Z"}),
    ],
    ids=range(8),
)
def test_a_call_that_fits_stands_and_is_read_as_it_was_meant(family, name, schema, arguments):
    calls = [arguments, {}] if schema is CITY else [arguments]
    prompt, tokens = family(name).reply("", *calls)
    tools = [{"name": "f", "parameters": schema, "strict": True}]
    ways = [("required", None), ("auto", None), ("auto", Grammar.json_schema(CITY))]
    for choice, answer in ways if schema is CITY else ways[:1]:
        assert family(name).lets_stand(prompt, tokens, use := ToolUse(tools, choice, True), answer)
    assert list(map(json.loads, family(name).calls_in(prompt, tokens, use))) == calls


CALL = '{"name": "f", "arguments": {"days": 2}}'


@pytest.mark.parametrize(
    ("name", "output"),
    [
        (GRANITE, f"<tool_call>[{CALL}]"),
        (GRANITE, f" <|tool_call|>\n[\n  {CALL},\n  {CALL}\n]\n"),
        (GRANITE, f"<tool_call>{CALL}"),
        (GRANITE, f"[{CALL}]"),
        (GRANITE, '<tool_call>[{"arguments":{"days":2},"name":"f"}]'),
        (GLM, "\n<tool_call>f\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"),
        ("qwen3", f"<tool_call>{CALL}</tool_call>"),
        ("qwen3_coder", "<tool_call><function=f><parameter=days>\n2\n</parameter></function></tool_call>"),
        ("qwen3_coder", "<function=f>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"),
    ],
)
def test_calls_that_no_template_would_write_stand_if_they_fit(family, name, output):
    made, tools = family(name), [{"name": "f", "parameters": CITY, "strict": True}]
    prompt = list(made.tokenizer.encode_chat(QUESTION, thinking=False))
    good, bad = (
        list(made.tokenizer.encode(text, parse_special=True)) for text in (output, re.sub("2", "2.5", output))
    )
    for choice, answer in [("required", None), ("auto", None), ("auto", Grammar.regex("<t[a-z]"))]:
        assert made.lets_stand(prompt, good, use := ToolUse(tools, choice, True), answer)
        assert not made.lets_stand(prompt, bad, use, answer)
    assert json.loads(made.calls_in(prompt, good, use)[0]) == {"days": 2}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (
            lambda: Grammar.json_schema(REAL["pydantic RootModel[list[Person]]"]),
            '[{"name": "Bob", "age": 4}]',
        ),
        (lambda: Grammar.gbnf('root ::= "<" root ">" | "toe"'), "<toe>"),
    ],
)
def test_a_format_that_begins_like_a_call_stands_beside_tools(family, name, answer, text):
    use = ToolUse([{"name": "f", "parameters": CITY}], "auto", True)
    assert family(name).lets_stand(*family(name).reply(text), use, answer())


@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_allowed_tools_can_be_called(family, name):
    def use(allowed):
        choice = {"allowed_tools": {"mode": "auto", "tools": [{"name": allowed}]}}
        return ToolUse([{"name": "f"}, {"name": "g"}], choice, True)

    reply = family(name).reply("So.", {"a": 1})
    assert family(name).lets_stand(*reply, use("f")) and not family(name).lets_stand(*reply, use("g"))
