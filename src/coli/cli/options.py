"""The flags that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from coli import aliases
from coli.cli.inputs import chosen_grammar
from coli.errors import ColiError, check_number
from coli.settings import Settings, flag_name, variable_name
from coli.terminal import note

Command = Callable[..., None]
Values = dict[str, Any]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
System = Annotated[str | None, Option("--system", metavar="TEXT", help="A system message to begin with.")]
Thinking = Annotated[
    bool | None, Option("--think/--no-think", help="Reason before answering. Default: the model's way.")
]
Effort = Annotated[
    str | None, Option("--effort", metavar="LEVEL", help="How hard to reason; GLM has high and max.")
]

_GENERATION = {
    "temperature": (float, "--temp", "Temperature; 0 takes the likeliest token. Default: the model's."),
    "top_p": (float, "--top-p", "Keep the likeliest tokens that together reach this probability."),
    "top_k": (int, "--top-k", "Keep this many of the likeliest tokens; 0 keeps all."),
    "min_p": (float, "--min-p", "Drop tokens less likely than this share of the likeliest."),
    "seed": (int, "--seed", "The same seed gives the same answer."),
    "repetition_penalty": (
        float,
        "--repetition-penalty",
        "Above 1, discourages tokens that have come before.",
    ),
    "presence_penalty": (float, "--presence-penalty", "Taken once from the logits of the answer's tokens."),
    "frequency_penalty": (float, "--frequency-penalty", "Taken from them for each time that they came."),
    "logit_bias": (list[str], "--logit-bias", "ID=BIAS: add to a token's logit; -100 bans it. Repeatable."),
    "stop": (list[str], "--stop", "End the answer before this text. Repeatable."),
    "logprobs": (int, "--logprobs", "For JSON output: log probabilities, with so many alternatives."),
    "json_schema": (str, "--json-schema", "A JSON Schema that answers must follow: a file, or its text."),
    "regex": (str, "--regex", "A regular expression that answers must match."),
    "max_tokens": (int, "--max-tokens", "Cut an answer off after this many tokens."),
}


def _flag_group(
    target: str, flags: dict[str, Any], gather: Callable[[Values, Values], Any]
) -> Callable[[Command], Command]:
    """A decorator that replaces a command's parameter `target` with flags, and fills it from their values.

    `gather` gets those, and the command's other arguments.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            group = gather({name: arguments.pop(name) for name in flags}, arguments)
            command(**arguments, **{target: group})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != target]
        kind = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, kind, default=None, annotation=flag) for name, flag in flags.items()]
        wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in own + added}
        return wrapper

    return decorate


def _setting_flags() -> dict[str, Any]:
    flags = {}
    for setting in fields(Settings):
        about = setting.metadata
        flag, help = flag_name(setting.name), f"{about['help']} [{variable_name(setting.name)}]"
        if not about["metavar"]:
            flags[setting.name] = Annotated[bool | None, Option(f"{flag}/--no-{flag[2:]}", help=help)]
        else:
            names = filter(None, (flag, about["short"]))
            flags[setting.name] = Annotated[str | None, Option(*names, metavar=about["metavar"], help=help)]
    for flag in aliases.FALSE_FRIENDS:
        flags[flag[2:]] = Annotated[str | None, Option(flag, hidden=True)]
    return flags


def _generation_flags() -> dict[str, Any]:
    flags: dict[str, Any] = {
        name: Annotated[kind | None, Option(flag, help=help)]
        for name, (kind, flag, help) in _GENERATION.items()
    }
    for flag, name in aliases.FLAGS.items():
        flags[flag[2:]] = Annotated[_GENERATION[name][0] | None, Option(flag, hidden=True)]
    return flags


def _checked_settings(given: Values, _others: Values) -> Settings:
    for flag, ours in aliases.FALSE_FRIENDS.items():
        if given.pop(flag[2:]) is not None:
            raise ColiError(
                f"colibri's {flag} drops experts, which coli never does. "
                f"Leave it out; to narrow the choice of tokens, use {ours}."
            )
    return Settings.resolve(given, os.environ, note)


def _biases(pairs: list[str] | None) -> dict[str, float] | None:
    biases = {}
    for pair in pairs or ():
        token, _, bias = pair.partition("=")
        try:
            biases[token] = float(bias)
        except ValueError:
            raise ColiError(
                f"--logit-bias is {pair!r}. Give a token's id and a number, as in 42=-100."
            ) from None
    return biases or None


def _checked_generation(options: Values, others: Values) -> Values:
    from coli.chat.stops import StopStrings
    from coli.decoding.logprobs import MAX_TOP
    from coli.decoding.sampler import Sampling

    for flag, name in aliases.FLAGS.items():
        if (value := options.pop(flag[2:])) is not None and options[name] is None:
            options[name] = value
            note(f"Taking colibri's {flag} {value} as {_GENERATION[name][1]} {value}.")
    # A mistake here shouldn't wait for a model to load.
    options |= {"logit_bias": _biases(options["logit_bias"]), "stop": options["stop"] or None}
    Sampling(**{each.name: options[each.name] for each in fields(Sampling)})
    StopStrings(options["stop"])
    check_number("logprobs", options["logprobs"], 0, MAX_TOP, whole=True)
    file, others["grammar"] = others["grammar"], None  # it may be a pipe, which can be read only once
    options["grammar"] = chosen_grammar(file, options.pop("json_schema"), options.pop("regex"))
    check_number("max-tokens", options["max_tokens"], 0, 2**62, whole=True)
    return options


with_settings = _flag_group("settings", _setting_flags(), _checked_settings)
with_generation = _flag_group("generation", _generation_flags(), _checked_generation)
