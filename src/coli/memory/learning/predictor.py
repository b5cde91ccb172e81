"""A prediction of which of a layer's experts the next tokens will choose.

It has two sources. Each expert's share of the choices, fading at several speeds, gives recency and frequency.
And text repeats itself: what followed earlier tokens routed like this one is likely to follow again.
"""

import threading
from collections import deque
from collections.abc import Sequence
from functools import cache

import numpy as np

from coli.compute.cpu.expert_predictor import count_tokens, predict
from coli.compute.cpu.hits import Log
from coli.compute.cpu.jit import Floats, IntRows, Rows

# benchmarks/cache_prompts.py says what these were fitted on.
HALF_LIVES = np.array([1, 8, 64, 256], np.float32)  # of the shares, in tokens
BLEND = np.array([0.15, 0.3, 0.45, 0.1], np.float32)
MOST_TOKENS = np.array([1, 2, 16, 16], np.float32)  # that one pass counts as, so prefill erases nothing
REMEMBERED = 1024  # tokens
STALE_TOKENS = 160  # unused for so long, an expert's few counts say less than its age
PREFILL_ROWS = 8  # a pass in which more rows than this choose one expert starts a new answer
EARLIER_ANSWER = 0.1  # the weight of its tokens, beside those of this answer
BY_LAG = np.array([1, 0.4, 0.2], np.float32)  # votes for the next token's experts, and for two more
LEAST_COMMON = 0.5  # tokens with a smaller part of their experts in common don't vote, which saves time
SHARPNESS = 8  # a token's vote is the part of its experts that it has in common, to this power
CONTEXT_BONUS = 3  # and grows by up to so many times if the tokens before the two are alike as well
SHARES_VOTE = 0.25  # the shares count as a vote of this weight,
SHARES_PART = 0.15  # and as this part of the prediction however many tokens vote

_MOST_UNCOUNTED = 32  # tokens
_STEPS = (1 - 0.5 ** (1 / HALF_LIVES)).astype(np.float32)


class ExpertPredictor:
    def __init__(self, experts: int, history: Sequence[float]) -> None:
        self.experts = experts = max(experts, len(history))
        past = np.pad(np.array(history, np.float64), (0, experts - len(history)))
        self._in_history = past > 0
        self._shares = np.zeros((len(HALF_LIVES), experts), np.float32)
        self._shares[1:] = past / (past.sum() or 1)
        self._totals, self._marks = np.zeros(experts, np.int64), np.zeros((2, experts), np.int64)
        self._last = np.zeros(experts, np.int64)
        self._ring = np.zeros((REMEMBERED, 0), np.uint16)
        self._tokens = 0  # that went into the ring
        self._answer_tokens = 0  # the last so many of them came after the latest prefill
        self._after_token = False
        self._uncounted, self._counting = deque[list[int]](), threading.Lock()

    def add(self, experts: list[int], rows: list[int] | None) -> None:
        """Single tokens are counted once they matter, or many in a row, which is cheaper."""
        if rows is None:
            self._uncounted.append(list(experts))
            if len(self._uncounted) >= _MOST_UNCOUNTED:
                self._catch_up()
        else:
            self._catch_up()
            self._count(experts, rows)

    def add_passes(self, counts: Log, rows: Log) -> None:
        """For each, how many of its rows chose each expert."""
        self._catch_up()
        with self._counting:
            if rows.max() == counts.max() == 1:
                self._count_tokens(np.nonzero(counts)[1].reshape(len(counts), -1))
                return
            for own, size in zip(counts, rows, strict=True):
                experts = np.flatnonzero(own)
                self._count(experts.tolist(), own[experts].tolist() if size > 1 else None)

    def _catch_up(self) -> None:
        with self._counting:  # a watcher may ask for the shares
            while self._uncounted:
                self._count(self._uncounted.popleft(), None)

    def _count_tokens(self, experts: IntRows) -> None:
        if experts.shape[1] != self._ring.shape[1]:
            self._ring, self._tokens = np.zeros((REMEMBERED, experts.shape[1]), np.uint16), 0
            self._last[:] = 0
        ids = np.ascontiguousarray(experts)
        count_tokens.run(self._ring, self._tokens, ids, self._shares, _STEPS, self._totals, self._last)
        self._tokens += len(experts)
        self._answer_tokens += len(experts)
        self._after_token = True

    def _count(self, experts: list[int], rows: list[int] | None) -> None:
        if rows is None:
            return self._count_tokens(np.array([experts]))
        counts = np.zeros(self.experts, np.int64)
        counts[experts] = rows
        steps = _steps_of_pass(min(max(rows), int(MOST_TOKENS[-1])))
        self._shares += steps * ((counts / sum(rows)).astype(np.float32) - self._shares)
        self._totals += counts
        self._last[experts] = self._tokens * self._ring.shape[1]
        self._after_token = False
        if max(rows) > PREFILL_ROWS:
            self._answer_tokens = 0

    def soon(self) -> Floats:
        """Each expert's likely share of the next few tokens' choices; stale ones are below 0, by age."""
        shares = self.lately()
        if not self._after_token:
            return shares
        votes, weights = np.empty_like(shares), (EARLIER_ANSWER, _by_overlap(self._ring.shape[1]), BY_LAG)
        successors = self._ring, self._tokens - 1, self._answer_tokens, *weights, self._marks
        predict.run(*successors, shares, SHARES_VOTE, SHARES_PART, self._last, STALE_TOKENS, votes)
        return votes

    def lately(self) -> Floats:
        """The same from recency and frequency alone, which holds for longer."""
        self._catch_up()
        shares: Floats = BLEND @ self._shares
        return shares

    def long_term(self) -> Floats:
        """Each expert's share over hundreds of tokens."""
        self._catch_up()
        shares: Floats = self._shares[-1]
        return shares

    def ever_used(self) -> list[int]:
        self._catch_up()
        used: list[int] = np.flatnonzero(self._in_history | (self._totals > 0)).tolist()
        return used

    def take_usage(self) -> list[float]:
        self._catch_up()
        usage: list[float] = self._totals.astype(float).tolist()
        self._in_history |= self._totals > 0
        self._totals[:] = 0
        return usage


@cache
def _by_overlap(k: int) -> Rows:
    common = np.arange(k + 1) / k
    own = np.where(common >= LEAST_COMMON, common**SHARPNESS, 0)
    return np.array([own, 1 + CONTEXT_BONUS * common**4], np.float32)


@cache
def _steps_of_pass(tokens: int) -> Floats:
    steps = 1 - 0.5 ** (np.minimum(tokens, MOST_TOKENS) / HALF_LIVES)
    return steps.astype(np.float32)[:, None]
