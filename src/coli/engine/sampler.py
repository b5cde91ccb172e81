"""Choosing the next token. The noise depends only on the seed and the position."""

import secrets
from collections import Counter, deque
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from coli.compute.cpu.sampling import sample
from coli.engine.sampling import BAN, RANDOM_SEED, Sampling
from coli.text.logits_processors import Choose
from coli.utils.errors import ColiError, check_number

Logits = NDArray[np.float32]


class Sampler:
    """Chooses the tokens of one answer. It counts each token that it returns as a part of that answer."""

    def __init__(
        self,
        sampling: Sampling,
        banned: NDArray[np.int64],
        prompt: Sequence[int] = (),
        earlier: Sequence[int] = (),
        vocab_size: int | None = None,
        repeat_last_n: int | None = None,
    ) -> None:
        """`banned` are the head's rows that stand for no token. `earlier` is the answer so far.

        With `repeat_last_n`, all three penalties count that many of the latest tokens, the prompt's too,
        as in llama.cpp; -1 is all.
        """
        check_number("repeat_last_n", repeat_last_n, -1, 2**31, whole=True)
        self._banned, seed = banned, sampling.seed
        seed = secrets.randbits(64) if seed is None or seed == RANDOM_SEED else int(seed)
        # A filter asks for sampling, unless it lets every token pass.
        filtered = bool(sampling.top_k or sampling.min_p) or sampling.top_p not in (None, 1)
        self._options = (
            float(filtered if sampling.temperature is None else sampling.temperature),
            int(sampling.top_k or 0),
            float(1 if sampling.top_p is None else sampling.top_p),
            float(sampling.min_p or 0),
            (seed + 2**63) % 2**64 - 2**63,
        )

        bias = sampling.logit_bias or {}
        if bias and vocab_size is not None and max(bias) >= vocab_size:
            raise ColiError(
                f"logit_bias names {max(bias)}, which is not a token of this model. "
                f"Give ids from 0 to {vocab_size - 1:,}."
            )
        self._biased = np.fromiter(bias, np.int64)
        self._bias = np.fromiter(bias.values(), np.float32)
        self._forbidden = self._biased[self._bias == BAN]

        self._repetition = float(sampling.repetition_penalty or 1)
        self._presence = float(sampling.presence_penalty or 0)
        self._frequency = float(sampling.frequency_penalty or 0)
        self._penalises = bool(self._repetition != 1 or self._presence or self._frequency)
        self._seen = np.unique(np.array([*prompt, *earlier] if self._repetition != 1 else [], np.int64))
        self._counts = Counter(earlier)
        self._window: deque[int] | None = None
        if repeat_last_n is not None:
            self._window = deque([*prompt, *earlier], None if repeat_last_n < 0 else repeat_last_n)

    def __call__(self, logits: Logits, position: int) -> int:
        """The token at `position`, never one whose logit is -inf. It overwrites the logits."""
        self.adjust(logits)
        token = sample.run(logits, self._banned, *self._options, position)
        if token < 0:
            raise ColiError("Every token is ruled out here. Loosen the grammar or the answer's other limits.")
        if self._penalises:
            self._count(token)
        return token

    def adjust(self, logits: Logits) -> None:
        """Apply the bias and the penalties, in place."""
        if len(self._biased):
            logits[self._biased] += self._bias
        if self._penalises:
            self._penalise(logits)
        if len(self._forbidden):
            logits[self._banned] = -np.inf  # they must not pass for tokens that are left
            _forbid(logits, self._forbidden)

    def _penalise(self, logits: Logits) -> None:
        if self._window is not None:
            self._counts = Counter(self._window)
            self._seen = np.fromiter(self._counts, np.int64)
        if self._repetition != 1:
            seen = logits[self._seen]
            logits[self._seen] = np.where(seen < 0, seen * self._repetition, seen / self._repetition)
        if self._presence or self._frequency:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[np.fromiter(self._counts, np.int64)] -= self._presence + self._frequency * counts

    def _count(self, token: int) -> None:
        if self._repetition != 1 and token not in self._seen:
            self._seen = np.append(self._seen, token)
        self._counts[token] += 1
        if self._window is not None:
            self._window.append(token)


def not_before(choose: Choose, tokens: Collection[int], first: float) -> Choose:
    """Chooses none of these tokens at a position before `first`."""
    ids = np.fromiter(tokens, np.int64)

    def chosen(logits: Logits, position: int) -> int:
        if position < first:
            _forbid(logits, ids[ids < len(logits)])
        return choose(logits, position)

    return chosen


def _forbid(logits: Logits, tokens: NDArray[np.int64]) -> None:
    before = logits[tokens]
    logits[tokens] = -np.inf
    # If a grammar allows nothing else, it wins. Without one, a look at any ordinary token spares the search.
    if logits[len(logits) // 2] == -np.inf and logits.max() == -np.inf:
        logits[tokens] = before
