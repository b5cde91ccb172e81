"""The loop that continues a prompt, in token ids."""

import threading
from collections.abc import Generator
from dataclasses import dataclass, field

from coli.decoding.events import Reason, Stats
from coli.decoding.meter import Meter
from coli.decoding.runner import Cancelled, Runner
from coli.decoding.sampler import Sampler
from coli.models.batch import Sequence
from coli.progress import Progress


@dataclass
class Generation:
    """Iterate over `run()` for the tokens. Then `reason` and `stats` say how it went."""

    runner: Runner
    prompt: list[int]
    sampler: Sampler
    stops: frozenset[int]
    max_tokens: int | None
    cancel: threading.Event | None
    synthetic: bool = False
    reason: Reason = field(init=False)
    stats: Stats = field(init=False)

    def run(self) -> Generator[int, None, None]:
        meter = Meter(self.runner, self.synthetic)
        self._count = 0
        with self.runner.sequence(self.prompt[:-1]) as sequence:  # the last token must run, for its logits
            cached = len(sequence.tokens)
            try:
                self.reason = yield from self._continue(sequence, meter)
            except Cancelled:
                self.reason = "cancelled"
        self.stats = meter.stats(len(self.prompt), cached, self._count)

    def _continue(self, sequence: Sequence, meter: Meter) -> Generator[int, None, Reason]:
        runner, pending = self.runner, self.prompt[len(sequence.tokens) :]
        phase, progress = meter.prefill, runner.progress
        while self._count != self.max_tokens:
            if len(sequence.tokens) + len(pending) > runner.plan.ctx:
                return "context"
            with (
                meter.step(phase, len(pending)),
                progress.task("Reading the prompt", len(pending)) as advance,
            ):
                logits = runner.next_logits(sequence, pending, advance, self.cancel)
                token = self.sampler(logits, len(sequence.tokens))
            if token in self.stops:
                return "stop"
            self._count += 1
            yield token
            pending, phase, progress = [token], meter.decode, Progress()
        return "length"
