"""GLM-5.2 at its true dimensions: the whole model against the bound, a long prompt, and colibri's layout."""

import argparse
import json
import math
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import mean, median

import numpy as np
import psutil
from common import conclude, machine, output_of, spread

import coli
from coli.checkpoint.table import Role
from coli.decoding.meter import Meter
from coli.decoding.runner import Cancelled
from coli.memory.machine import peak_rss_bytes
from coli.memory.pages import pages_for
from coli.models.batch import Sequence

random = np.random.default_rng(0)


def feed(engine, sequence, steps: int, rows: int):
    """Seconds for each step on random tokens, missed bytes for each, and the hit rate."""
    meter = Meter(engine.runner)
    for tokens in random.integers(engine.vocab_size, size=(steps, rows)).tolist():
        with meter.step(meter.decode, 1):
            engine.runner.next_logits(sequence, tokens)
    stats = meter.stats(0, 0, steps)
    return 1 / stats.decode_tok_s, stats.decode_bytes_per_token, stats.hit_rate


def operations(engine, rows: int) -> tuple[float, float]:
    """Integer and float operations of a pass over so many rows from an empty context."""
    config = engine.runner.model.config
    integers, floats = config.vocab_size * config.hidden_size, 0
    for layer in engine.runner.model.tensors(config).layers:
        chosen = [tensor for expert in layer.experts[: config.num_experts_per_tok] for tensor in expert]
        for tensor in (*layer.dense.values(), *chosen):
            floats += rows * math.prod(tensor.head_shape) * (tensor.role is Role.ROUTER)
            integers += rows * math.prod(tensor.head_shape) * (tensor.role in (Role.DENSE, Role.EXPERT))
        width = config.num_attention_heads * (2 * config.kv_lora_rank + config.qk_rope_head_dim)
        floats += width * sum(min(row + 1, config.index_topk) for row in range(rows))
    return 2 * integers, 2 * floats


def describe(engine) -> None:
    print(f"{machine()}{'; synthetic weights' * engine.synthetic}\nmemory {engine.plan}", flush=True)


def within_budget(engine) -> dict[str, bool]:
    peak, budget = peak_rss_bytes(), engine.plan.budget_bytes
    return {f"peak RSS within the budget ({peak / 1e9:.2f} of {budget / 1e9:.2f} GB)": peak <= budget}


def whole(model: str, ram: str, prompt: int) -> None:
    engine = coli.load(model, ram=ram, history="frozen")
    ready = time.time() - psutil.Process().create_time()
    describe(engine)

    def probe() -> dict[str, float]:  # in a process of its own, to keep it out of this one's RSS
        script = Path(__file__).with_name("machine_speeds.py")
        return json.loads(output_of(sys.executable, script, engine.folder, engine.threads))

    targets, before = {f"ready in 15 s ({ready:.1f})": ready <= 15}, probe()
    with engine.runner.sequence() as sequence:
        feed(engine, sequence, 3, 1)
    runs = [("decode", 16, 1, 0.7 if engine.plan.streamed_bytes else 0.85), ("prompt", 1, prompt, 0.5)]
    for name, steps, rows, least in runs if prompt else runs[:1]:
        with engine.runner.sequence() as sequence:
            seconds, missed, hit_rate = feed(engine, sequence, steps, rows)
        after = probe()
        speed, before = {key: mean((before[key], after[key])) for key in after}, after
        integers, floats = operations(engine, rows)
        experts = (missed - engine.plan.streamed_bytes) / (1 - hit_rate)
        times = {
            "disk": missed / speed["disk"],
            "memory": (engine.plan.needs.dense + experts) / speed["memory"],
            "arithmetic": integers / speed["integers"] + floats / speed["floats"],
        }
        share = max(times.values()) / seconds
        print(f"{name}: {rows / seconds:.3f} tok/s, {seconds:.2f} s a pass, hit rate {hit_rate:.1%}")
        print("  least seconds:", {key: round(value, 2) for key, value in times.items()})
        print(
            "  billions a second:", {key: round(value / 1e9, 1) for key, value in speed.items()}, flush=True
        )
        targets[f"{name} at {least:.0%} of the bound ({share:.0%})"] = share >= least
    conclude(targets | within_budget(engine))


def fullest(model: str, ram: str) -> None:
    """The most memory that any prompt takes: the last block of a full context, after the cache has filled.

    The earlier tokens' state is simulated, and the pass ends after the first two layers with experts.
    """
    engine = coli.load(model, ram=ram, history="frozen")
    describe(engine)
    runner, plan, cancel = engine.runner, engine.plan, threading.Event()
    with runner.sequence() as sequence:
        feed(engine, sequence, 2, 1)
    with runner.sequence() as sequence:
        sequence.tokens = [0] * (plan.ctx - plan.block_rows)
        sequence.pages = [runner.pool.take() for _ in range(pages_for(plan.ctx))]
        with runner.memory.serving(1):
            runner.pool.memory[:] = 0x11
        layers = iter(range(next(n for n, (count, _) in enumerate(plan.needs.experts) if count) + 1))
        block = random.integers(engine.vocab_size, size=plan.block_rows).tolist()
        with suppress(Cancelled):
            runner.forward([(sequence, block)], lambda _: next(layers, None) is None and cancel.set(), cancel)
    with runner.sequence() as sequence:
        feed(engine, sequence, 2, 1)
    print(f"a block of {plan.block_rows:,} at the end of {plan.ctx:,} tokens")
    conclude(within_budget(engine))


def long(model: str, ram: str) -> None:
    engine = coli.load(model, ram=ram, ctx=10_240, history="frozen")
    describe(engine)
    near, far = Sequence(engine.runner.pool), Sequence(engine.runner.pool)
    print(f"a prompt of 10,000: {10_000 / feed(engine, far, 1, 10_000)[0]:.1f} tok/s")
    near.tokens, near.pages = (
        far.tokens[:1984],
        far.pages[:31],
    )  # whole pages never change, so two can share them
    feed(engine, near, 1, 16)
    after_2000, after_10000 = zip(
        *([feed(engine, s, 3, 1)[0] for s in (near, far)] for _ in range(15)), strict=True
    )
    print(f"seconds a token after 2,000: {spread(after_2000, 3)}; after 10,000: {spread(after_10000, 3)}")
    ratio = median(after_10000) / median(after_2000)
    conclude({f"at most 1.5 times as long ({ratio:.2f})": ratio <= 1.5} | within_budget(engine))


def layouts(model: str, ram: str, tiles: str) -> None:
    engines, ratios = (
        [coli.load(folder, ram=ram, ctx=1024, history="frozen") for folder in (model, tiles)],
        [],
    )
    for engine in engines:
        describe(engine)
    sequences = [Sequence(engine.runner.pool) for engine in engines]
    for _ in range(11):
        state, results = random.bit_generator.state, []
        for engine, sequence in zip(engines, sequences, strict=True):
            random.bit_generator.state = state  # the same tokens for both
            results.append(feed(engine, sequence, 8, 1))
        print("; ".join(f"{1 / seconds:.2f} tok/s, hit rate {hits:.0%}" for seconds, _, hits in results))
        ratios.append(results[1][0] / results[0][0])
    conclude(
        {f"colibri's layout at 0.8 of the speed of tiles: {spread(ratios[1:], 2)}": median(ratios[1:]) >= 0.8}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for function, ram in ((whole, "20GB"), (fullest, "20GB"), (long, "6GB"), (layouts, "6GB")):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        command.add_argument("model")
        command.add_argument("--ram", default=ram)
    commands.choices["whole"].add_argument("--prompt", type=int, default=512, help="its tokens; 0 for none")
    command.add_argument("tiles", help="what `coli convert` makes of the model, a container of colibri's")
    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)
