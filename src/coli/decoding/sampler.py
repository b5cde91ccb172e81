"""Choosing the next token. The noise depends only on the seed and the position."""

import secrets
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coli.errors import ColiError, check_number

_FILTERS = ("top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Sampling:
    """None leaves the choice to the model. Temperature applies first; then top-k, top-p and min-p."""

    temperature: float | None = None  # 0 takes the likeliest token
    top_k: int | None = None  # 0 keeps all
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1000)
        check_number("top-k", self.top_k, 0, 2**31, whole=True)
        check_number("top-p", self.top_p, 0, 1)
        check_number("min-p", self.min_p, 0, 1)
        check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)

    @classmethod
    def recommended(cls, generation_config: dict[str, Any]) -> Self:
        """The model's own defaults. One that states none is greedy, as in transformers."""
        if generation_config.get("do_sample") is False:
            return cls()
        stated = {name: generation_config.get(name) for name in ("temperature", *_FILTERS)}
        if stated["temperature"] is None and generation_config.get("do_sample"):
            stated["temperature"] = 1.0
        try:
            return cls(**stated)
        except ColiError as error:
            raise ColiError(f"In the model's generation_config.json, {error}") from None

    def over(self, defaults: Self) -> Self:
        own = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}
        return replace(defaults, **own)


class Sampler:
    def __init__(self, sampling: Sampling, banned: NDArray[np.int64]) -> None:
        """`banned` are the head's rows that stand for no token."""
        self._sampling, self._banned = sampling, banned
        self._seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed) % 2**64
        # A filter asks for sampling, unless it lets every token pass.
        filtered = bool(sampling.top_k or sampling.min_p) or sampling.top_p not in (None, 1)
        self._temperature = float(filtered) if sampling.temperature is None else sampling.temperature

    def __call__(self, logits: NDArray[np.float32], position: int) -> int:
        """The token at `position`. It overwrites the logits."""
        logits[self._banned] = -np.inf
        if not self._temperature:
            return int(logits.argmax())
        tokens, weights = self.candidates(logits)
        cumulative = np.cumsum(weights)
        draw = np.random.Generator(np.random.Philox(key=self._seed, counter=position)).random()
        return int(tokens[np.searchsorted(cumulative, draw * cumulative[-1], side="right")])

    def candidates(self, logits: NDArray[np.float32]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The tokens that pass the filters, and their relative probabilities. Ties pass together."""
        top_k, top_p, min_p = (getattr(self._sampling, name) for name in _FILTERS)
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self._temperature)
        least = max(min_p or 0, np.finfo(np.float64).tiny)
        if top_k and top_k < len(weights):
            least = max(least, kth := np.partition(weights, -top_k)[-top_k])
            weights[weights < kth] = 0
        if top_p is not None and top_p < 1:
            ranked = np.sort(weights)[::-1]
            cumulative = np.cumsum(ranked)
            least = max(least, ranked[np.searchsorted(cumulative, top_p * cumulative[-1])])
        tokens = np.flatnonzero(weights >= least)
        return tokens, weights[tokens]
