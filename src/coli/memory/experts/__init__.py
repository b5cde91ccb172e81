"""The seam between a tape and the memory hierarchy: a fused MoE that has begun gets its experts."""

from typing import Protocol

from coli.compute.cpu.fused_moe import ExpertLayout, FusedMoe
from coli.compute.cpu.jit import IntRows


class Pending(Protocol):
    def finish(self) -> None:
        """Add all its experts to the fused MoE."""


class Experts(Protocol):
    skips_hits: bool  # whether a tape may compute a layer without a word, if the cache has all its experts

    def layout(self, layer: int) -> ExpertLayout: ...

    def start(self, layer: int, moe: FusedMoe) -> Pending:
        """Reads start here."""

    def expect(self, layer: int, topk_ids: IntRows, certain: bool = False) -> None:
        """The next `start` will probably have these [rows, k], each row's likeliest first."""
