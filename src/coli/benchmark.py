"""Speed on random tokens, measured as llama-bench does it."""

from collections import deque
from dataclasses import replace

import numpy as np

from coli.decoding.events import Stats
from coli.decoding.generation import Generation, Rules
from coli.decoding.meter import Meter, Phase
from coli.engine import Engine
from coli.errors import ColiError, ContextOverflow, check_number

_WARM_UP_STEPS = 4


def bench(
    engine: Engine, prompt_tokens: int, decode_tokens: int, seed: int = 0, drafts: bool = False
) -> Stats:
    """A prompt, then single tokens from an empty context, after a warm-up on other tokens.

    `bytes_read` covers loading and the warm-up too; the other figures cover the two measured runs.
    Nothing can guess random tokens, so with `drafts` the model continues one token with its own likeliest.
    """
    check_number("-p", prompt_tokens, 0, 2**31, whole=True)
    check_number("-n", decode_tokens, 0, 2**31, whole=True)
    if not prompt_tokens + decode_tokens:
        raise ColiError("-p and -n are both 0, so there is nothing to measure. Raise one of them.")
    if (longest := max(prompt_tokens, decode_tokens)) > engine.plan.ctx:
        raise ContextOverflow(
            f"A run of {longest:,} tokens exceeds the context of {engine.plan.ctx:,}. "
            f"Shorten it, or {engine.way_to_fit(longest)}."
        )
    runner, random = engine.runner, np.random.default_rng(seed)

    def run(label: str, meter: Meter, phase: Phase, steps: int, rows: int) -> None:
        with runner.sequence() as sequence, runner.progress.task(label, steps * rows) as advance:
            for tokens in random.integers(engine.vocab_size, size=(steps if rows else 0, rows)).tolist():
                with meter.step(phase, rows):
                    runner.next_logits(sequence, tokens, advance)

    def continue_with_drafts(meter: Meter, steps: int) -> None:
        rules = Rules(lambda logits, _: int(logits.argmax()), max_tokens=steps + 1)
        job = Generation([int(random.integers(engine.vocab_size))], engine.plan.ctx, rules)
        deque(engine.batcher.results(job), maxlen=0)
        meter.decode, meter.drafted, meter.accepted = job.meter.decode, job.meter.drafted, job.meter.accepted

    runner.memory.finish_warming(runner.progress)
    if engine.cluster:
        engine.cluster.finish_warming()
    with runner.memory.history_frozen():
        for label, steps in (
            ("Warming up", min(decode_tokens, _WARM_UP_STEPS)),
            ("Measuring", decode_tokens),
        ):
            meter = Meter(runner, engine.synthetic)
            run(f"{label}: prompt", meter, meter.prefill, 1, prompt_tokens)
            if drafts and steps:
                continue_with_drafts(meter, steps)
            else:
                run(f"{label}: decode", meter, meter.decode, steps, 1)
    return replace(meter.stats(prompt_tokens, 0, decode_tokens), bytes_read=engine.bytes_read)
