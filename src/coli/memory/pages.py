"""The pool that attention state lives in. A page holds a run of tokens, for all layers."""

import heapq

from coli.errors import ColiError
from coli.kernels.attention import PAGE_TOKENS
from coli.memory.arena import allocate, release


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, tokens: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self.memory = allocate(pages_for(tokens) * page_bytes)
        self._free = list(range(pages_for(tokens)))  # a heap, so that touched memory is used again first
        self._taken: set[int] = set()
        self.extent = 0  # one more than the highest page in use

    def take(self) -> int:
        if not self._free:
            raise ColiError(
                "The answers in progress together need more attention state than the context holds. "
                "Finish or close one, or raise --ctx."
            )
        self._taken.add(page := heapq.heappop(self._free))
        self.extent = max(self.extent, page + 1)
        return page

    def give_back(self, page: int) -> None:
        heapq.heappush(self._free, page)
        self._taken.remove(page)
        while self.extent and self.extent - 1 not in self._taken:
            self.extent -= 1

    def trim(self) -> None:
        """The memory beyond the pages in use goes back to the system."""
        release(self.memory[self.extent * self.page_bytes :])
