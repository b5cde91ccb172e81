"""Guesses from a model's own draft layer."""

import numpy as np

from coli.decoding.drafts.odds import Odds
from coli.decoding.generation import Generation
from coli.decoding.runner import Runner
from coli.kernels.jit import Rows
from coli.memory.needs import LOGIT_ROWS
from coli.models.batch import Batch, Sequence

_PRIORS = (0.75, 0.65, 0.55, 0.5)  # by depth
_KEPT_BY_PASS = 0.98  # failures are forgotten, so that it is tried again


class DraftLayer:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._odds = runner, [Odds(prior) for prior in _PRIORS]

    def chances(self, most: int) -> list[float]:
        return [self._odds[min(depth, len(_PRIORS) - 1)].chance for depth in range(most)]

    def record(self, drafted: int, accepted: int) -> None:
        for depth in range(min(drafted, accepted + 1)):
            self._odds[min(depth, len(_PRIORS) - 1)].record(depth < accepted)

    def fade(self) -> None:
        for odds in self._odds:
            odds.fade(_KEPT_BY_PASS)

    def note(self, kept: list[tuple[Sequence, Rows, list[int]]]) -> None:
        """For each sequence, the hidden rows of its newest tokens, and the token that follows each."""
        batch = Batch.at([(each, len(each.tokens) - len(rows), len(rows)) for each, rows, _ in kept])
        hidden = np.concatenate([rows for _, rows, _ in kept])
        following = np.array([token for _, _, tokens in kept for token in tokens], np.int64)
        with self._runner.turn():
            self._runner.model.note_for_drafts(batch, hidden, following)

    def guess(self, depths: dict[Generation, int]) -> dict[Generation, list[int]]:
        """Each has a `last_row`, and pages for its guesses. All go through the layer together."""
        runner, guesses = self._runner, {job: list[int]() for job in depths}
        rows = {job: job.last_row[1] for job in depths if job.last_row}
        for depth in range(max(depths.values(), default=0)):
            jobs = [job for job in depths if depths[job] > depth]
            batch = Batch.at([(job.sequence, len(job.tokens) - 2 + depth, 1) for job in jobs])
            following = np.array([(guesses[job] or job.tokens)[-1] for job in jobs], np.int64)
            with runner.turn(), runner.memory.serving(len(jobs), timed=False):
                hidden = runner.model.draft(batch, np.stack([rows[job] for job in jobs]), following)
                parts = (hidden[first : first + LOGIT_ROWS] for first in range(0, len(jobs), LOGIT_ROWS))
                tokens = [token for part in parts for token in runner.model.logits(part).argmax(1).tolist()]
            for job, row, token in zip(jobs, hidden, tokens, strict=True):
                rows[job] = row
                guesses[job].append(token)
        return guesses
