"""Which of a layer's experts stay in memory. It sees only integers, so routing traces replay through it.

Each layer has its own quota: one cache for all, if smaller than a token's experts, would never hit.
"""

from collections import OrderedDict


class LayerPolicy:
    """Keeps the most recently used experts in slots 0 to quota - 1."""

    def __init__(self, quota: int) -> None:
        self.quota = quota
        self._slots: OrderedDict[int, int] = OrderedDict()  # by expert, the least recently used first

    def request(self, experts: list[int]) -> tuple[dict[int, int], dict[int, int | None]]:
        """Place the distinct experts of one pass, given with the most deserving first.

        Returns the hits and the misses, each with its slot. A miss that isn't admitted has none. No
        expert of the pass loses its slot to another, so a prompt that needs them all flushes nothing.
        """
        slots = self._slots
        hits = {expert: slots[expert] for expert in experts if expert in slots}
        for expert in reversed(hits):
            slots.move_to_end(expert)
        if len(hits) == len(experts):
            return hits, {}
        misses: dict[int, int | None] = {expert: None for expert in experts if expert not in hits}
        admitted = list(misses)[: self.quota - len(hits)]
        for expert in reversed(admitted):
            slot = len(slots) if len(slots) < self.quota else slots.popitem(last=False)[1]
            misses[expert] = slots[expert] = slot
        return hits, misses

    def clear(self) -> None:
        self._slots.clear()
