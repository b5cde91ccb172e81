"""The time of a token and of a long prompt, from a plan and a machine's speeds. Drafts are left out."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from coli.checkpoint.layout import Layout, Record
from coli.kernels.encodings import F32, Encoding
from coli.memory.lookahead import LARGE_EXPERT_BYTES
from coli.memory.pages import pages_for
from coli.memory.plan import Plan
from coli.models.base import Model

LONG_PROMPT = 25_000  # what a coding agent sends first
# Rough values, which benchmarks/plan_accuracy.py checks for decoding.
_PYTHON_SECONDS = 180e-6  # for each layer of a pass
_STALL_SECONDS = 400e-6  # for each layer that misses: threads must wake, and the disk begins from idle
_HIDDEN_BY_LOOKAHEAD = 0.6  # of the time between two layers' reads
_PROMPT_EFFICIENCY = 0.75  # of the rate of a matrix in the CPU's cache


@dataclass(frozen=True)
class Speeds:
    disk: float  # bytes a second
    token: Mapping[Encoding, float]  # weights a second, for one row
    block: Mapping[Encoding, float]  # products a second, for many


class Forecast(NamedTuple):
    hit_rate: float
    bytes_per_token: float
    decode_tok_s: float
    bottleneck: str  # of decoding: disk or memory
    prompt_seconds: float
    prompt_bottleneck: str  # disk or arithmetic


def expected_hit_rate(slots: float, experts: int, chosen: int) -> float:
    """A curve through the hit rates of two real models' routing."""
    reach = math.pow(slots / chosen, 0.6)
    return min(slots / chosen, reach / (reach + 1.75 * math.pow(max(0, 1 - slots / experts), 1.7)))


def forecast(model: Model[Any], layout: Layout, plan: Plan, speeds: Speeds, prompt: int) -> Forecast:
    chosen = model.config.num_experts_per_tok
    routed = [record for layer in layout.experts for record in layer[:chosen]]
    slots = sum(plan.quotas[: len(layout.experts)]) / sum(map(bool, layout.experts))
    hit_rate = expected_hit_rate(slots, max(map(len, layout.experts)), chosen)
    missed = (1 - hit_rate) * sum(record.size for record in routed) + plan.streamed_bytes

    # A layer's reads can't begin before its attention ends, unless they are guesses or dense weights.
    dense = _seconds([layout.outer, *layout.dense], speeds.token.__getitem__)
    dense += _PYTHON_SECONDS * len(layout.dense)
    arithmetic, disk = dense + _seconds(routed, speeds.token.__getitem__), missed / speeds.disk
    if plan.streamed_bytes or plan.needs.slot >= LARGE_EXPERT_BYTES:
        seconds = max(arithmetic, disk + (1 - _HIDDEN_BY_LOOKAHEAD) * dense)
    else:  # small reads take the cores about as long as they take the disk
        seconds = arithmetic + disk
    seconds += _STALL_SECONDS * (1 - hit_rate**chosen) * len(routed) / chosen
    bottleneck = "disk" if disk > arithmetic else "memory"
    return Forecast(hit_rate, missed, 1 / seconds, bottleneck, *_prompt(model, layout, plan, speeds, prompt))


def _prompt(model: Model[Any], layout: Layout, plan: Plan, speeds: Speeds, tokens: int) -> tuple[float, str]:
    chosen, blocks = model.config.num_experts_per_tok, -(-tokens // plan.block_rows)
    routed = [record for layer in layout.experts for record in layer[:chosen]]
    attention = float(model.attention_products(np.arange(1.0, tokens + 1)).sum()) / speeds.block[F32]
    dense = (tokens * _seconds(layout.dense, speeds.block.__getitem__) + attention) / _PROMPT_EFFICIENCY
    experts = tokens * _seconds(routed, speeds.block.__getitem__) / _PROMPT_EFFICIENCY

    rows, needs = tokens // blocks, plan.needs
    streamed, quotas = plan.placement(pages_for(tokens // 2), rows)
    missed = sum(needs.layers[layer] for layer in streamed)
    for (count, size), quota in zip(needs.experts[: len(layout.experts)], quotas, strict=False):
        missed += (count - quota) * size * (1 - (1 - chosen / count) ** rows) if count else 0
    disk = blocks * missed / speeds.disk
    return dense + max(disk, experts), "disk" if disk > dense + experts else "arithmetic"


def _seconds(records: Iterable[Record], rate: Callable[[Encoding], float]) -> float:
    """For one row to pass through the records' matrices."""
    parts = (part for record in records for part in record.parts if part.tiled)
    return sum(math.prod(part.tensor.matrix_shape) / rate(part.encoding) for part in parts)
