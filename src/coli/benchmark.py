"""Speed on random tokens, measured as llama-bench does it."""

from dataclasses import replace

import numpy as np

from coli.decoding.events import Stats
from coli.decoding.meter import Meter, Phase
from coli.engine import Engine
from coli.errors import ColiError, ContextOverflow, check_number

_WARM_UP_STEPS = 4


def bench(engine: Engine, prompt_tokens: int, decode_tokens: int, seed: int = 0) -> Stats:
    """A prompt, then single tokens from an empty context, after a warm-up on other tokens.

    `bytes_read` covers loading and the warm-up too; the other figures cover the two measured runs.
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
        with runner.sequence([]) as sequence, runner.progress.task(label, steps * rows) as advance:
            for tokens in random.integers(engine.vocab_size, size=(steps if rows else 0, rows)).tolist():
                with meter.step(phase, rows):
                    runner.next_logits(sequence, tokens, advance)

    runner.memory.finish_warming(runner.progress)
    with runner.memory.history_frozen():
        for label, steps in (
            ("Warming up", min(decode_tokens, _WARM_UP_STEPS)),
            ("Measuring", decode_tokens),
        ):
            meter = Meter(runner, engine.synthetic)
            run(f"{label}: prompt", meter, meter.prefill, 1, prompt_tokens)
            run(f"{label}: decode", meter, meter.decode, steps, 1)
    return replace(meter.stats(prompt_tokens, 0, decode_tokens), bytes_read=engine.bytes_read)
