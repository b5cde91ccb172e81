"""colibri's names for coli's settings. Each works as soon as `Settings` has a field of that name."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

Notice = Callable[[str], None]


def _negated(value: str) -> str:
    opposites = {"0": "1", "off": "1", "false": "1", "1": "0", "on": "0", "true": "0"}
    return opposites.get(value.strip().lower(), value)


def _device(value: str) -> str:
    return {"0": "cuda", "1": "cpu"}.get(_negated(value), value)


class Alias(NamedTuple):
    variable: str
    setting: str
    translate: Callable[[str], str] = str


VARIABLES = (
    Alias("SNAP", "model"),
    Alias("RAM_GB", "ram"),
    Alias("IDOT", "float_inputs", _negated),
    Alias("DSA", "dsa"),
    Alias("DSA_TOPK", "dsa_topk"),
    Alias("DRAFT", "draft"),
    Alias("PILOT", "prefetch"),
    Alias("KVSAVE", "save_state"),
    Alias("GRAMMAR", "grammar"),
    Alias("GRAMMAR_DRAFT", "grammar_draft"),
    Alias("PIN", "pin"),
    Alias("PIN_GB", "pin_budget"),
    Alias("COLI_MODEL_MIRROR", "mirror"),
    Alias("COLI_CUDA", "device", _device),
    Alias("CUDA_EXPERT_GB", "vram"),
)
FLAGS = {"--ngen": "max_tokens"}
# In colibri these drop experts, so taking them for the flags that they resemble would mislead.
FALSE_FRIENDS = {"--topp": "--top-p", "--topk": "--top-k"}


def aliased(
    environment: Mapping[str, str], decided: Collection[str], notice: Notice
) -> Iterator[tuple[Alias, str]]:
    """The aliases that are set, and their values, for the settings that aren't `decided` already."""
    for alias in VARIABLES:
        if not (value := environment.get(alias.variable)) or alias.setting in decided:
            continue
        if alias.variable != "SNAP" or _holds_model(value):
            yield alias, alias.translate(value)
        elif "SNAP_NAME" not in environment:  # Ubuntu's snapd sets both, for programs of its own
            notice(f"Ignoring SNAP={value}: it is no folder with a config.json and safetensors files.")


def _holds_model(name: str) -> bool:
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises for an unknown user
    return os.path.isfile(folder / "config.json") and any(folder.glob("*.safetensors"))  # noqa: PTH113
