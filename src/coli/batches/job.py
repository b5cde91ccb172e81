"""Answering the lines of a batch that have no record yet."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from coli.batches.requests import Defaults, Fields, Id, without_nulls
from coli.batches.results import Results, Stamp
from coli.batches.source import Source
from coli.batches.ticker import ticking
from coli.errors import ColiError
from coli.memory.mirrors.index import fingerprint
from coli.progress import Advance, Progress
from coli.settings import Settings

if TYPE_CHECKING:
    from coli.batches.spread import Spread
    from coli.engine import Engine


class _Running(NamedTuple):
    id: Id
    line: int
    fields: Fields
    stamp: Stamp


class Job:
    """It checks the output when it is made, so that a mistake needn't wait for the model."""

    def __init__(
        self, source: Source, results: Results, defaults: Defaults, settings: Settings, retry_failed: bool
    ) -> None:
        self._source, self._results, self._defaults = source, results, defaults
        self._settings, self.by_node = settings, dict[str, int]()  # lines, if they were dealt whole
        self._options = _options_digest(source.kind, defaults, settings)
        results.check(self._options, source.digests, retry_failed)
        self.answered = self.failed = self.generated_tokens = 0  # in this run
        self.first_failure: tuple[int, str] | None = None

    def run(self, engine: "Engine", progress: Progress, split: str = "auto") -> None:
        source, results, model = self._source, self._results, fingerprint(engine.store)[:8]
        results.resume(model)
        left = source.count - results.earlier
        if results.earlier:
            progress.notice(f"Resuming: {results.earlier:,} of {source.count:,} lines are done already.")
        spread = self._spread(engine, left, split, progress)
        answer = partial(spread.outcomes, count=left) if spread else engine.batch
        with (
            progress.task(f"Answering {left:,} line{'s' * (left != 1)}", left) as task,
            ticking(task) as advance,
            closing(answer(self._requests(engine, model, advance))) as outcomes,
        ):
            for (id, line, fields, stamp), outcome in outcomes:
                if isinstance(outcome, ColiError):
                    self._fail(id, line, stamp, outcome)
                else:
                    results.write(source.format.answered(id, line, fields, outcome, engine), stamp)
                    self.answered += 1
                    self.generated_tokens += len(outcome.tokens)
                advance(1)
        self.by_node = dict(spread.answered) if spread else {}

    def _spread(
        self, engine: "Engine", left: int, split: str, progress: Progress
    ) -> "Spread[_Running] | None":
        if not (engine.cluster and left):
            return None
        from coli.batches.split import by_prompts
        from coli.batches.spread import Spread

        if not by_prompts(engine, engine.cluster, left, split):
            return None
        progress.notice("Each node answers whole prompts. --split experts shares out the experts instead.")
        return Spread(engine, engine.cluster, self._settings, progress)

    def _requests(self, engine: "Engine", model: str, advance: Advance) -> Iterator[tuple[_Running, Fields]]:
        for line in self._source.lines:
            if self._results.has(line.number):
                continue
            id, stamp = None, Stamp(model, self._options, line.digest)
            try:
                id, fields = self._source.read(line)
                request = self._source.format.request(fields, self._defaults, engine)
            except ColiError as error:
                self._fail(id, line.number, stamp, error)
                advance(1)
            else:
                yield _Running(id, line.number, fields, stamp), request

    def _fail(self, id: Id | None, line: int, stamp: Stamp, error: ColiError) -> None:
        self._results.write(self._source.format.failed(id, line, error), stamp)
        self.failed += 1
        self.first_failure = self.first_failure or (line, str(error))


def _options_digest(kind: str, defaults: Defaults, settings: Settings) -> str:
    """Of all that changes answers. Memory, threads, slots and drafts don't, so a resumed run may differ."""
    options: Fields = asdict(defaults) | {"kind": kind}  # a grammar becomes its fields
    options |= options.pop("generation")
    options |= {name: getattr(settings, name) for name in ("float_inputs", "dsa", "dsa_topk")}
    return xxhash.xxh32_hexdigest(json.dumps(without_nulls(options), sort_keys=True).encode())
