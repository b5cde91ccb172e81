"""Run Mixture-of-Experts models larger than your RAM, with experts streamed from disk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from coli.errors import ColiError, ContextOverflow
from coli.grammar.definition import Grammar
from coli.progress import Progress

if TYPE_CHECKING:
    from coli.calibration import calibrate
    from coli.decoding.events import Call, Done, Reasoning, Stats, Text, ToolArguments, ToolCall
    from coli.engine import Engine, convert, load
    from coli.synthetic.command import synth

__all__ = [
    "Call",
    "ColiError",
    "ContextOverflow",
    "Done",
    "Engine",
    "Grammar",
    "Progress",
    "Reasoning",
    "Stats",
    "Text",
    "ToolArguments",
    "ToolCall",
    "calibrate",
    "convert",
    "load",
    "synth",
]


def __getattr__(name: str) -> Any:
    # Numba takes half a second to import, which `coli --help` shouldn't wait for.
    if name not in __all__:
        raise AttributeError(f"module 'coli' has no attribute {name!r}")
    homes = {"synth": "synthetic.command", "calibrate": "calibration"}
    homes |= dict.fromkeys(("Engine", "convert", "load"), "engine")
    return getattr(import_module(f"coli.{homes.get(name, 'decoding.events')}"), name)
