"""Filling cards with what saves the most time for each byte. It works on sizes and speeds alone.

Every token uses all dense matrices and few of the experts, so matrices come first, but for those too small
to repay a call. The plan for the CPU alone decides context and block, and so still holds if a card is lost.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from coli.checkpoint.layout import Layout, Part, Record, aligned
from coli.devices import Device, host_bytes
from coli.devices.cards import Card
from coli.devices.experts import pair_bytes
from coli.devices.matrix import row_bytes
from coli.memory.plan import Plan, dealt
from coli.units import format_size

QUEUES = 2  # one for matrices and one for experts, which work at the same time
MOST_WORK_BYTES, MOST_PASSING_SLOTS = 32 << 20, 8
_WORK_SHARE, _PASSING_SHARE = 32, 4  # a card gives each at most one part in so many


@dataclass
class Share:
    """What one card holds."""

    card: Card
    work_bytes: int  # of each queue
    quotas: list[int]  # slots for experts, by layer
    matrices: dict[str, list[Part]] = field(default_factory=dict)  # by their record's name
    passing_slots: int = 0  # for a long prompt's experts, on their way through
    dense_bytes: int = 0
    expert_bytes: int = 0
    passing_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return QUEUES * self.work_bytes + self.passing_bytes + self.dense_bytes + self.expert_bytes

    @property
    def ram_bytes(self) -> int:
        return QUEUES * host_bytes(self.work_bytes) + self.total_bytes * self.card.device.unified

    def figures(self) -> dict[str, Any]:
        device = self.card.device
        return {
            "name": device.name,
            "kind": device.kind,
            "unified": device.unified,
            "budget_bytes": self.card.budget,
            "total_bytes": self.total_bytes,
            "dense_bytes": self.dense_bytes,
            "expert_bytes": self.expert_bytes,
            "experts": sum(self.quotas),
        }

    def __str__(self) -> str:
        return f"{self.card.device}, {self.holding}"

    @property
    def holding(self) -> str:
        device, budget = self.card.device, self.card.budget
        limit = f" of {format_size(budget)}" if budget else ""
        return (
            f"{format_size(self.total_bytes)}{limit}{' within the RAM budget' * device.unified}: "
            f"dense {format_size(self.dense_bytes)}, "
            f"experts {format_size(self.expert_bytes)} ({sum(self.quotas):,})"
            f"{'; long prompts pass through' * bool(self.passing_slots)}"
        )


@dataclass(frozen=True)
class VramPlan:
    alone: Plan  # for the CPU
    layout: Layout
    shares: list[Share] = field(default_factory=list)

    @property
    def dense_records(self) -> list[Record]:
        """Those that can't stream first."""
        layout, needs = self.layout, self.alone.needs
        draft = [layout.draft_dense] if needs.drafts and layout.draft_dense else []
        return [layout.outer, *draft, *(layout.dense[index] for index in needs.streaming_order)]

    @property
    def ram(self) -> Plan:
        """The plan for RAM, beside these cards."""
        if not self.shares:
            return self.alone
        needs, placed = (
            self.alone.needs,
            {name: parts for each in self.shares for name, parts in each.matrices.items()},
        )
        moved = sum(r.size - rest_bytes(r, placed[r.name]) for r in self.dense_records if r.name in placed)
        held = tuple(map(sum, zip(*(share.quotas for share in self.shares), strict=True)))
        needs = replace(
            needs,
            runtime=needs.runtime + sum(share.ram_bytes for share in self.shares),
            dense=needs.dense - moved,
            layers=tuple(0 if record.name in placed else record.size for record in self.layout.dense),
            on_cards=held,
        )
        fixed = self.alone.fixed_quotas and tuple(map(min, self.alone.fixed_quotas, needs.cacheable))
        return replace(self.alone, needs=needs, fixed_quotas=fixed)

    def without(self, device: Device) -> Self:
        return replace(self, shares=[share for share in self.shares if share.card.device is not device])


def rest_bytes(record: Record, placed: list[Part]) -> int:
    """Of the parts that stay in RAM."""
    return sum(aligned(part.stop - part.start) for part in record.parts if part not in placed)


def plan_vram(
    alone: Plan, layout: Layout, chosen: int, cards: list[Card], notice: Callable[[str], None]
) -> VramPlan:
    """A token uses `chosen` experts in a layer."""
    plan = VramPlan(alone, layout)
    if not cards:
        return plan
    packer, usage = _Packer(plan, chosen), chosen / max(count for count, _ in alone.needs.experts)
    for card in cards:
        packer.open(card)
    packer.place_matrices(lambda card, size: not card.speeds or card.speeds.gain(size) > usage)
    packer.place_experts()
    packer.place_matrices(lambda card, size: card.named or bool(card.speeds and card.speeds.gain(size) > 0))
    plan.shares[:] = [share for share in plan.shares if share.total_bytes > QUEUES * share.work_bytes]
    for card in cards:
        if card.named and all(share.card is not card for share in plan.shares):
            notice(f"{card.device} is left out, since nothing fits. Raise --vram or --ram.")
    return plan


class _Packer:
    def __init__(self, plan: VramPlan, chosen: int) -> None:
        self._plan, self._chosen, self._needs = plan, chosen, plan.alone.needs
        self._expert_bytes = sum(count * size for count, size in self._needs.experts)

    def open(self, card: Card) -> None:
        plan, slot = self._plan, self._needs.slot
        spare, weights = plan.ram.spare_bytes, self._needs.dense + self._expert_bytes
        room = spare if card.budget is None else card.budget
        row = max(self._row_bytes())
        block = row * plan.alone.block_rows * self._chosen
        work = max(row, min(MOST_WORK_BYTES, block, min(room, spare) // _WORK_SHARE))
        plan.shares.append(share := Share(card, work, [0] * len(self._needs.experts)))
        passes = card.speeds and card.speeds.passing_rows(slot) < plan.alone.block_rows
        if passes and room < weights + QUEUES * work and slot <= card.device.largest_buffer_bytes:
            share.passing_slots = min(MOST_PASSING_SLOTS, room // _PASSING_SHARE // slot) // 2 * 2
            share.passing_bytes = share.passing_slots * slot
        if not self._fits(share):
            plan.shares.pop()

    def _row_bytes(self) -> Iterator[int]:
        for record in self._plan.dense_records:
            yield from (
                row_bytes(part.encoding, *part.tensor.head_shape) for part in record.parts if part.tiled
            )
        for layer in filter(None, self._plan.layout.experts_in_use(self._needs.drafts)):
            gate = next(part for part in layer[0].parts if part.key == "gate")
            yield pair_bytes(gate.encoding, *gate.tensor.matrix_shape[::-1])

    def _fits(self, share: Share, passing_through_ram: int = 0) -> bool:
        budget = share.card.budget
        return (
            budget is None or share.total_bytes <= budget
        ) and self._plan.ram.spare_bytes >= passing_through_ram

    def place_matrices(self, worthwhile: Callable[[Card, int], bool]) -> None:
        """A record's go together, to one card, so that what is left of it is small and needn't stream."""
        for record in self._plan.dense_records:
            holders = [share for share in self._plan.shares if record.name in share.matrices]
            for share in holders or self._plan.shares:
                before, had = share.dense_bytes, dict(share.matrices)
                own = had.get(record.name, [])
                parts = [
                    p
                    for p in record.parts
                    if p.tiled and p not in own and worthwhile(share.card, p.stop - p.start)
                ]
                share.matrices[record.name] = own + parts
                share.dense_bytes += sum(part.stop - part.start for part in parts)
                if parts and self._fits(share, record.size * share.card.device.unified):
                    break
                share.dense_bytes, share.matrices = before, had

    def place_experts(self) -> None:
        """They are dealt to the layers in turn, so that every card has work in each."""
        sizes, in_ram = [size for _, size in self._needs.experts], self._plan.ram
        streams = sum(in_ram.quotas) < in_ram.experts
        for share in self._plan.shares:
            card, ram = share.card, self._plan.ram
            room = self._room_for_experts(share, ram)
            for layer in dealt([count for count, _ in self._needs.experts]):
                if (size := sizes[layer]) > card.device.largest_buffer_bytes:
                    continue
                pays = bool(card.speeds and card.speeds.gain(self._chosen * size) > 0)
                if not (card.named or pays or (streams and not card.device.unified)):
                    continue
                if share.quotas[layer] < ram.needs.cacheable[layer]:
                    if share.expert_bytes + size > room:
                        break
                    share.quotas[layer] += 1
                    share.expert_bytes += size

    def _room_for_experts(self, share: Share, ram: Plan) -> int:
        budget, spare = share.card.budget, ram.spare_bytes - ram.needs.yielding
        if budget is not None:
            return min(budget - share.total_bytes, spare if share.card.device.unified else budget)
        # The cache in RAM follows the routing more quickly, and lends its memory to the context.
        return spare if spare >= self._expert_bytes else spare // 2
