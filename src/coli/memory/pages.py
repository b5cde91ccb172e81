"""The pool that attention state lives in. A page holds a run of tokens, for all layers."""

import heapq

from coli.errors import ColiError
from coli.kernels.attention import PAGE_TOKENS
from coli.memory.arena import allocate


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PagePool:
    def __init__(self, tokens: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self.memory = allocate(pages_for(tokens) * page_bytes)
        self._free = list(range(pages_for(tokens)))  # a heap, so that touched memory is used again first

    def take(self) -> int:
        if not self._free:
            raise ColiError(
                "The answers in progress together need more attention state than the context holds. "
                "Finish or close one, or raise --ctx."
            )
        return heapq.heappop(self._free)

    def give_back(self, page: int) -> None:
        heapq.heappush(self._free, page)
