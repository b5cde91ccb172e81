"""Are real answers valid? Samples Granite under varied grammars, and checks each without coli's code."""

import argparse
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import jsonschema
from common import conclude, machine

import coli

HAND_TYPED = r"""
# Nested notes, typed as people do
root   ::= ws object ws
object ::= "{" ws pair (ws "," ws pair){0,2} ws "}"
pair   ::= string ws ":" ws value

value  ::= string | number | object
         | "true" | "false"
string ::= "\"" [^"]* "\""     # anything but a quote
number ::= "-"? [0-9]+
ws     ::= ([ \t\n] ws)?
"""
SUMS = """
root   ::= sum " = " number
sum    ::= term (" " [-+*] " " term){1,2}
term   ::= number | "(" sum ")"
number ::= "0" | [1-9] [0-9]{0,3}
"""
# A greedy lexer would never get past `stem`.
WORDS = """
root   ::= stem ending (", " root)? | "(" root ")"
stem   ::= [a-z]+
ending ::= "ing" | "ed"
"""
POEM = """
root ::= line "\\uFF0C" line "。"
line ::= [一-鿿]{5}
"""


class Case(NamedTuple):
    name: str
    grammar: coli.Grammar
    is_valid: Callable[[str], object]
    prompts: list[str]


def reduces(text: str, step: str, symbol: str, goal: str) -> bool:
    """Nesting, checked by replacing the innermost part with a symbol until none is left."""
    while text != (text := re.sub(step, symbol, text)):
        pass
    return bool(re.fullmatch(goal, text))


def is_notes(text: str) -> bool:
    outline = re.sub(r'"[^"]*"', '"', text)
    pair = r'[ \t\n]*"[ \t\n]*:[ \t\n]*("|-?[0-9]+|\0|true|false)[ \t\n]*'
    return "\0" not in outline and reduces(
        outline, rf"\{{{pair}(,{pair}){{0,2}}\}}", "\0", "[ \t\n]*\0[ \t\n]*"
    )


def is_sum(text: str) -> bool:
    number = "(0|[1-9][0-9]{0,3})"
    terms = rf"(#|{number})( [-+*] (#|{number})){{1,2}}"
    return "#" not in text and reduces(text, rf"\({terms}\)", "#", f"{terms} = {number}")


def is_words(text: str) -> bool:
    if text.startswith("(") and text.endswith(")"):
        return is_words(text[1:-1])
    word, comma, rest = text.partition(", ")
    return bool(re.fullmatch("[a-z]+(ing|ed)", word)) and (not comma or is_words(rest))


def schema_case(name: str, schema: dict, *prompts: str) -> Case:
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())

    def is_valid(text: str) -> bool:
        try:
            return validator.is_valid(json.loads(text))
        except ValueError:
            return False

    return Case(name, coli.Grammar.json_schema(schema), is_valid, list(prompts))


def regex_case(name: str, pattern: str, *prompts: str) -> Case:
    return Case(name, coli.Grammar.regex(pattern), re.compile(pattern, re.ASCII).fullmatch, list(prompts))


def record(**properties: dict) -> dict:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def cases() -> list[Case]:
    gbnf, short = coli.Grammar.gbnf, {"type": "string", "maxLength": 20}
    person = record(
        name=short,
        age={"type": "integer", "minimum": 0, "maximum": 120},
        born={"format": "date", "type": "string"},
    )
    city = record(城市=short, 气候={"enum": ["寒冷", "温和", "炎热"]}, 沿海={"type": "boolean"})
    tree = record(name=short, parts={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})
    mixed = {
        "type": "array",
        "items": {
            "anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "string", "pattern": "^[A-Z]{3}$"}]
        },
        "minItems": 2,
        "maxItems": 4,
    }
    return [
        Case(
            "hand-typed GBNF",
            gbnf(HAND_TYPED),
            is_notes,
            ["Give a cat's name and age in JSON.", "用JSON写出一种水果的名字和颜色。"],
        ),
        Case("nested sums", gbnf(SUMS), is_sum, ["Write a sum with brackets.", "写一个算式。"]),
        Case("colliding words", gbnf(WORDS), is_words, ["List two verbs that end in -ing, in lower case."]),
        Case(
            "Chinese verse",
            gbnf(POEM),
            re.compile("[一-鿿]{5}\uff0c[一-鿿]{5}。").fullmatch,
            ["写两句关于月亮的诗。"],
        ),
        schema_case("person", person, "Invent a person, in JSON.", "用JSON虚构一个人物。"),
        schema_case("Chinese keys", city, "用JSON介绍一座中国城市。", "Describe Oslo in JSON."),
        schema_case("tree", tree, "Name a bicycle's two wheels, as a small JSON tree."),
        schema_case("mixed list", mixed, "List two currencies and their rates.", "列出三个数字。"),
        regex_case("telephone", r"\+\d{1,3} \d{3}-\d{4}", "Invent a telephone number.", "编一个电话号码。"),
        regex_case("verdict", r"(yes|no|是|否): [^\n.。]{5,40}[.。]", "Is ice cold?", "天空是蓝色的吗"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    every = cases()

    def request(seed: int) -> dict:
        turn, case = seed // len(every), every[seed % len(every)]
        messages = [{"role": "user", "content": case.prompts[turn % len(case.prompts)]}]
        return {
            "messages": messages,
            "grammar": case.grammar,
            "temperature": 1,
            "seed": seed,
            "max_tokens": 96,
        }

    tally = {case.name: Counter() for case in every}
    with coli.load(arguments.model, threads=arguments.threads) as engine:
        for seed, done in engine.batch((seed, request(seed)) for seed in range(arguments.count)):
            case = every[seed % len(every)]
            if isinstance(done, coli.ColiError):
                outcome = "failed"
            else:
                outcome = (
                    "cut off"
                    if done.reason != "stop"
                    else "valid"
                    if case.is_valid(done.answer)
                    else "invalid"
                )
            tally[case.name][outcome] += 1
            if outcome in ("failed", "invalid"):
                print(f"{outcome}: {case.name}, seed {seed}: {getattr(done, 'answer', done)!r}")

    total = sum(tally.values(), Counter())
    print(machine())
    for name, counts in {**tally, "all": total}.items():
        print(
            f"{name:16}", *(f"{counts[kind]:4} {kind}" for kind in ("valid", "invalid", "cut off", "failed"))
        )
    conclude(
        {
            "every finished answer is valid": not total["invalid"],
            "no request fails": not total["failed"],
            "each grammar has finished answers": all(counts["valid"] for counts in tally.values()),
        }
    )


if __name__ == "__main__":
    main()
