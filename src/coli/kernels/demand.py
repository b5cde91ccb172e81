"""The loops behind `memory/demand.py`, which says what their arrays mean."""

from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray

from coli.kernels.jit import Floats, Ints, Rows, kernel

Ring = Annotated[NDArray[np.uint16], types.uint16[:, ::1]]  # token t's experts are in row t % its length
_FLOOR = 1e-25  # keeps fading shares out of the denormal numbers, which are slow


@kernel
def count_token(ring: Ring, time: int, shares: Rows, steps: Floats, totals: Ints) -> None:
    """Move each row of `shares` by its step towards the experts of the token at `time`."""
    experts = ring[time % len(ring)]
    for scale in range(len(shares)):
        row, kept = shares[scale], np.float32(1) - steps[scale]
        for expert in range(len(row)):
            row[expert] = row[expert] * kept + np.float32(_FLOOR)
        for expert in experts:
            row[expert] += steps[scale] / len(experts)
    for expert in experts:
        totals[expert] += 1


@kernel
def add_sequels(
    ring: Ring, now: int, by_overlap: Floats, by_age: Floats, by_lag: Floats, marks: Ints, votes: Floats
) -> float:
    """Earlier tokens vote for the experts that came after them, the more the more they resemble token `now`.

    Returns the sum of the votes. `marks` is scratch, all zero before and after.
    """
    length, k = ring.shape
    latest, total, share = now % length, 0.0, np.float32(1 / k)
    for rank in range(k):
        marks[ring[latest, rank]] = 1
    for age in range(1, min(now + 1, length)):
        row, overlap = latest - age, 0  # a negative row counts from the end, as the ring needs
        for rank in range(k):
            overlap += marks[ring[row, rank]]
        if by_overlap[overlap]:
            for lag in range(min(age, len(by_lag))):
                vote = by_overlap[overlap] * by_age[age] * by_lag[lag]
                total += vote
                for rank in range(k):
                    votes[ring[row + 1 + lag, rank]] += vote * share
    for rank in range(k):
        marks[ring[latest, rank]] = 0
    return total
