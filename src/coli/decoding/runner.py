"""A model in memory, and the passes over it."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from coli.errors import ColiError
from coli.experts.cpu import CpuExperts
from coli.kernels.jit import Floats, Rows
from coli.kernels.team import team
from coli.memory.hierarchy import Hierarchy
from coli.memory.needs import LOGIT_ROWS
from coli.models.base import Model
from coli.models.batch import Batch, Sequence
from coli.progress import Advance, Progress


class Cancelled(Exception):
    """A pass was stopped between two layers. Its sequence is as it was before the pass."""


class Runner:
    def __init__(self, model: Model[Any], memory: Hierarchy, threads: int, progress: Progress) -> None:
        """It takes the memory over, and closes it."""
        self.model, self.memory, self.threads, self.progress = model, memory, threads, progress
        self.plan, self.cache, self.pool = memory.plan, memory.cache, memory.pool
        self.reader = memory.reads.reader
        self._close_memory = weakref.finalize(self, memory.close)
        try:
            model.attach(memory.weights, CpuExperts(memory, model.activation()))
            memory.load(progress)
        except BaseException:
            self._close_memory()
            raise
        self._lock = threading.RLock()
        self._idle = Sequence(self.pool)
        self._closed = False

    @contextmanager
    def sequence(self, prefix: list[int]) -> Iterator[Sequence]:
        """A sequence that holds as much of `prefix` as the last one left behind."""
        with self._lock:
            sequence, self._idle = self._idle, Sequence(self.pool)
            sequence.keep_prefix(prefix)
        try:
            yield sequence
        finally:
            with self._lock:
                self._idle.release()
                self._idle = sequence

    def feed(
        self,
        sequence: Sequence,
        tokens: list[int],
        advance: Advance | None = None,
        cancel: threading.Event | None = None,
    ) -> Iterator[Rows]:
        """Run tokens through the model, and yield the hidden rows of each block."""
        blocks = -(-len(tokens) // self.plan.block_rows)
        for block in range(blocks):  # of even sizes: a short last one would read as much for less
            part = tokens[block * len(tokens) // blocks : (block + 1) * len(tokens) // blocks]
            yield self.forward([(sequence, part)], advance, cancel)

    def forward(
        self,
        parts: list[tuple[Sequence, list[int]]],
        advance: Advance | None = None,
        cancel: threading.Event | None = None,
    ) -> Rows:
        """One pass over a ragged batch. `advance` counts tokens, a fraction with each layer."""
        with self._lock:
            if self._closed:
                raise ColiError("This engine is closed. Load the model again.")
            team.use(self.threads)
            self._idle.release()  # its pages may be needed
            snapshots = [sequence.snapshot() for sequence, _ in parts]
            try:
                batch = Batch(parts)
                with self.memory.serving(len(batch.tokens)):
                    return self._run(batch, advance, cancel)
            except BaseException:
                for (sequence, _), snapshot in zip(parts, snapshots, strict=True):
                    sequence.restore(snapshot)
                raise

    def _run(self, batch: Batch, advance: Advance | None, cancel: threading.Event | None) -> Rows:
        layers = self.model.forward(batch)
        try:
            while not (cancel and cancel.is_set()):
                next(layers)
                if advance:
                    advance(len(batch.tokens) / self.model.config.num_hidden_layers)
        except StopIteration as end:
            hidden: Rows = end.value
            return hidden
        raise Cancelled

    def logits(self, hidden: Rows) -> Rows:
        logits = self.model.logits(hidden)
        if not np.isfinite(logits).all():
            raise ColiError(
                "The model produced a NaN or infinite logit, so its weights or config are damaged, or "
                "its values overflow. Download it again and convert it into a new folder; "
                "if that fails too, convert it with --dense f32."
            )
        return logits

    def next_logits(
        self,
        sequence: Sequence,
        tokens: list[int],
        advance: Advance | None = None,
        cancel: threading.Event | None = None,
    ) -> Floats:
        """Feed the tokens, and return the logits after the last."""
        (hidden,) = deque(self.feed(sequence, tokens, advance, cancel), maxlen=1)
        logits: Floats = self.logits(hidden[-1:])[0]
        return logits

    def all_logits(self, tokens: list[int], advance: Advance | None = None) -> Iterator[Rows]:
        """The logits after each of the tokens, a few rows at a time."""
        with self.sequence([]) as sequence:
            for hidden in self.feed(sequence, tokens, advance):
                for first in range(0, len(hidden), LOGIT_ROWS):
                    yield self.logits(hidden[first : first + LOGIT_ROWS])

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._close_memory()
