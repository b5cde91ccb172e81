"""The sampler's rules in float64 NumPy, by sorting."""

import numpy as np


def filtered_weights(logits, temperature, top_k, top_p, min_p):
    """Each token's relative probability: 0 if a filter drops it."""
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights[logits < np.sort(logits)[-top_k]] = 0
    if top_p < 1:
        ranked = np.sort(weights)[::-1]
        weights[weights < ranked[np.searchsorted(ranked.cumsum(), top_p * ranked.cumsum()[-1])]] = 0
    return np.where(weights >= min_p, weights, 0)


def noise(seed, position):
    return np.random.Generator(np.random.Philox(key=seed % 2**64, counter=position)).random()


def drawn(weights, seed, position):
    cumulative = weights.cumsum()
    return np.searchsorted(cumulative, noise(seed, position) * cumulative[-1], side="right")
