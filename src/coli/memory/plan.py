"""Dividing one memory budget. It works on sizes alone, so a model needn't be here to be planned."""

import math
from dataclasses import dataclass

from coli.checkpoint.layout import Layout
from coli.errors import ColiError
from coli.kernels.attention import PAGE_TOKENS
from coli.memory.pages import pages_for
from coli.units import format_size

DEFAULT_CTX, LEAST_CTX = 32_768, 256
LEAST_STAGING, MOST_STAGING = 2, 8  # two slots let a read overlap the arithmetic
# Rows in one pass. Each pass reads the missing experts again, so streaming wants many.
LEAST_BLOCK, CACHED_BLOCK, STREAMED_BLOCK = 16, 512, 8192
LOGIT_ROWS = 16  # rows that go through the head together
_BLOCK_SHARE, _STATE_SHARE = 0.15, 0.25  # of what is spare, while the experts don't all fit


class BudgetTooSmall(ColiError):
    def __init__(self, budget: int, floor: int, fixed: list[str]) -> None:
        """`fixed` names the user's own choices that are part of the floor."""
        super().__init__(budget, floor, fixed)
        self.budget, self.floor, self.fixed = budget, floor, fixed

    def shared_by(self, models: int) -> "BudgetTooSmall":
        return BudgetTooSmall(self.budget * models, self.floor * models, self.fixed)

    def __str__(self) -> str:
        megabytes = math.ceil(self.floor / 1e7 + 0.5) * 10  # with a margin: the interpreter's share varies
        return (
            f"A memory budget of {format_size(self.budget)} is too small: "
            f"this needs at least {megabytes} MB. "
            f"Pass --ram {megabytes}MB or more{', or lower ' * bool(self.fixed)}{' or '.join(self.fixed)}."
        )


@dataclass(frozen=True)
class Needs:
    """What a model takes, in bytes."""

    runtime: int  # the interpreter, its libraries, the tokenizer and the logits
    dense: int
    experts: list[tuple[int, int]]  # for each layer, how many it has and the size of each
    page: int
    row: int  # a row's activations within a pass
    longest: int  # the model's own limit on a sequence, in tokens

    @classmethod
    def of(
        cls,
        layout: Layout,
        page: int,
        longest: int,
        chosen: int,
        runtime: int,
        dense_rows: int = 0,
        extra_row: int = 0,
    ) -> "Needs":
        """A token uses `chosen` experts in a layer. The last two are a `Model`'s."""
        vocabulary, hidden = next(p.tensor.matrix_shape for p in layout.outer.parts if p.key == "head")
        projected = max(sum(part.tensor.matrix_shape[0] for part in record.parts) for record in layout.dense)
        width = max(
            part.tensor.shape[-1] for r in layout.experts if r for part in r[0].parts if part.key == "down"
        )
        middles = chosen * layout.precision.experts.prepared_bytes(width)
        # Every projection's output and a handful of hidden rows are alive at once; half as much again is
        # for what the allocator holds on to.
        projections, rest = 6 * projected, (4 * 8 * hidden + middles + extra_row) * 3 // 2
        return cls(
            runtime=runtime + 3 * LOGIT_ROWS * 4 * vocabulary + dense_rows * projections,
            dense=sum(record.size for record in (layout.outer, *layout.dense)),
            experts=[
                (len(layer), max((record.size for record in layer), default=0)) for layer in layout.experts
            ],
            page=page,
            row=rest + (0 if dense_rows else projections),
            longest=longest,
        )


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    runtime_bytes: int
    dense_bytes: int
    expert_cache_bytes: int
    work_bytes: int  # staging slots and activations
    state_bytes: int
    ctx: int
    block_rows: int
    staging_slots: int
    quotas: tuple[int, ...]  # cache slots, by layer
    experts: int

    @property
    def total_bytes(self) -> int:
        return (
            self.runtime_bytes
            + self.dense_bytes
            + self.expert_cache_bytes
            + self.work_bytes
            + self.state_bytes
        )

    def __str__(self) -> str:
        return (
            f"{format_size(self.total_bytes)} of {format_size(self.budget_bytes)}: "
            f"dense {format_size(self.dense_bytes)}, "
            f"expert cache {format_size(self.expert_cache_bytes)} ({sum(self.quotas)} of {self.experts}), "
            f"context {format_size(self.state_bytes)} ({self.ctx:,} tokens), "
            f"other {format_size(self.runtime_bytes + self.work_bytes)}"
        )


def make_plan(needs: Needs, budget: int, expert_cache: int | None = None, ctx: int | None = None) -> Plan:
    """Give everything its least, or what the user fixed; then grow staging, block, context and cache."""
    if ctx and ctx > needs.longest:
        raise ColiError(f"--ctx {ctx} is more than this model can attend to. Use {needs.longest} or less.")
    slot = max(size for _, size in needs.experts)
    everything = _cache_bytes(needs, _quotas(needs, math.inf))
    cache = _cache_bytes(needs, _quotas(needs, expert_cache or 0))
    staging, rows, pages = LEAST_STAGING, LEAST_BLOCK, pages_for(ctx or min(LEAST_CTX, needs.longest))

    def spare() -> int:
        return (
            budget
            - needs.runtime
            - needs.dense
            - cache
            - staging * slot
            - rows * needs.row
            - pages * needs.page
        )

    def share(fraction: float, unit: int) -> int:
        """How many units to add. The cache has first call on the rest, unless its size is fixed."""
        left = spare()
        return int(max(fraction * left, left - (everything if expert_cache is None else 0)) // unit)

    if spare() < 0:
        fixed = [f"--expert-cache ({format_size(cache)})"] if cache else []
        fixed += [f"--ctx ({format_size(pages * needs.page)})"] if ctx and ctx > LEAST_CTX else []
        raise BudgetTooSmall(budget, budget - spare(), fixed)
    staging += min(MOST_STAGING - staging, share(_BLOCK_SHARE, slot))
    longest = ctx or min(DEFAULT_CTX, needs.longest)
    streamed = (spare() if expert_cache is None else cache) < everything
    wanted_rows = min(longest, STREAMED_BLOCK if streamed else CACHED_BLOCK)
    rows += max(0, min(wanted_rows - rows, int(_BLOCK_SHARE * spare() // needs.row)))
    pages += min(pages_for(longest) - pages, share(_STATE_SHARE, needs.page))
    quotas = _quotas(needs, cache + (spare() if expert_cache is None else 0))
    return Plan(
        budget_bytes=budget,
        runtime_bytes=needs.runtime,
        dense_bytes=needs.dense,
        expert_cache_bytes=_cache_bytes(needs, quotas),
        work_bytes=staging * slot + rows * needs.row,
        state_bytes=pages * needs.page,
        ctx=min(longest, pages * PAGE_TOKENS),
        block_rows=rows,
        staging_slots=staging,
        quotas=quotas,
        experts=sum(count for count, _ in needs.experts),
    )


def _quotas(needs: Needs, room: float) -> tuple[int, ...]:
    """Deal slots to the layers in turn."""
    quotas = [0] * len(needs.experts)
    for _ in range(max(count for count, _ in needs.experts)):
        for layer, (count, size) in enumerate(needs.experts):
            if quotas[layer] < count:
                if size > room:
                    return tuple(quotas)
                quotas[layer] += 1
                room -= size
    return tuple(quotas)


def _cache_bytes(needs: Needs, quotas: tuple[int, ...]) -> int:
    return sum(quota * size for quota, (_, size) in zip(quotas, needs.experts, strict=True))
