"""Whether it pays to prefetch the experts that the next router predicts. It sees only forward passes' times.

Prefetching wins on a disk with idle time, and loses where it takes cores or bandwidth from needed work. So
now and then one pass runs the other way, and is compared with the passes on either side of it.
"""

import math
from typing import NamedTuple

MOST_ROWS = 8  # a larger pass needs more experts than an idle moment could fetch
LEAST_CHUNK_ROWS = 64  # from here on, attention leaves the disk idle for long enough to fetch many
LARGE_EXPERT_BYTES = 4_000_000  # beside such a read, a prediction costs little: prefetching starts on
_LEAST_PREFILL_BYTES = 2_000_000  # from experts of this size on, it was measured to pay in prefill
_FIRST_BELIEF = 0.03
_TRIAL_COST = 0.004  # the share of all time that trials may lose, once the gain is known
_LEAST_GAP, _MOST_GAP = 2, 128  # in passes
_REMEMBERED_TRIALS = 8
_OUTLIER = 0.3  # more than prefetching can do to a pass: something else has happened
_UNSETTLED = 0.5  # between a trial's neighbours, as while a new cache first touches its memory
_RANKS, _REMEMBERED_PREDICTIONS, _LEAST_RIGHT = 8, 64, 2 / 3


class Timing(NamedTuple):
    rows: int
    seconds: float
    waited: float  # for the disk
    missed_bytes: int


class PrefetchPrecision:
    """How often a predicted, absent expert is needed, by its rank. A wrong read holds right ones up."""

    def __init__(self) -> None:
        self._right = [1.0] * _RANKS

    def suffices(self, rank: float) -> bool:
        return self._right[int(rank * _RANKS)] >= _LEAST_RIGHT

    def record(self, rank: float, right: bool) -> None:
        place = int(rank * _RANKS)
        self._right[place] += (right - self._right[place]) / _REMEMBERED_PREDICTIONS


class Prefetcher:
    def __init__(self, forced: bool | None, expert_bytes: int) -> None:
        self.forced = forced
        self._in_prefill = expert_bytes >= _LEAST_PREFILL_BYTES if forced is None else forced
        self.gain = _FIRST_BELIEF if expert_bytes >= LARGE_EXPERT_BYTES else -_FIRST_BELIEF
        self._trials, self._until_trial = 0, _LEAST_GAP
        self._before: Timing | None = None
        self._trial: Timing | None = None
        self._all_cached = False

    def wanted_for_chunk(self, rows: int) -> bool:
        """Among so many rows the favourites are all but certain, so this needs no trial."""
        return self._in_prefill and rows >= LEAST_CHUNK_ROWS

    def wanted(self, rows: int) -> bool:
        """For the next pass."""
        if rows > MOST_ROWS or self.forced is not None:
            return rows <= MOST_ROWS and bool(self.forced)
        return not self._all_cached and (self.gain > 0) != self._trial_is_due(rows)

    def _trial_is_due(self, rows: int) -> bool:
        comparable = self._before is not None and self._before.rows == rows
        return self._until_trial <= 0 and comparable and not self._trial

    def record(self, timing: Timing) -> None:
        """Of a pass that ran as `wanted` said."""
        if timing.rows > MOST_ROWS or self.forced is not None:
            return
        was_idle, self._all_cached = self._all_cached, not timing.missed_bytes
        if was_idle or self._all_cached:
            self._before = self._trial = None
            self._until_trial = max(self._until_trial, _LEAST_GAP)
        elif self._trial_is_due(timing.rows):
            self._trial, self._until_trial = timing, _LEAST_GAP
        else:
            if self._trial and self._before and self._trial.rows == timing.rows:
                self._judge(self._before, self._trial, timing)
            self._before, self._trial, self._until_trial = timing, None, self._until_trial - 1

    def _judge(self, before: Timing, trial: Timing, after: Timing) -> None:
        if abs(math.log(before.seconds / after.seconds)) > _UNSETTLED:
            return
        waited, missed = before.waited + after.waited, before.missed_bytes + after.missed_bytes
        usual = (before.seconds + after.seconds - waited) / 2 + waited * trial.missed_bytes / missed
        loss = max(-_OUTLIER, min(_OUTLIER, math.log(trial.seconds / usual)))
        self._trials = min(self._trials + 1, _REMEMBERED_TRIALS)
        self.gain += ((loss if self.gain > 0 else -loss) - self.gain) / (self._trials + 1)
        affordable = abs(self.gain) / _TRIAL_COST
        self._until_trial = round(max(_LEAST_GAP, min(affordable, 2 ** (self._trials + 1), _MOST_GAP)))
