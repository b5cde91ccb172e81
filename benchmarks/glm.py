"""GLM-5.2 at its true dimensions: the whole model against the bound, a long prefill, and colibri's layout."""

import argparse
import time
from statistics import median

import psutil
from bound import against_the_bound, describe, feed, random, within_budget
from common import conclude, spread

import coli
from coli.engine.runner import ForwardPass
from coli.memory.pages import pages_for
from coli.models.batch import Sequence


def whole(model: str, ram: str, prompt: int, rounds: int) -> None:
    engine = coli.load(model, ram=ram, history="frozen")
    ready = time.time() - psutil.Process().create_time()
    describe(engine)
    for_decode, for_prefill = (0.7, 0.5) if engine.plan.streamed_bytes else (0.92, 0.75)
    runs = [("decode", 16, 1, for_decode)] * rounds
    runs += [("prefill", 1, prompt, for_prefill)] * rounds * bool(prompt)
    targets = {f"ready in 15 s ({ready:.1f})": ready <= 15} | against_the_bound(engine, runs)
    conclude(targets | within_budget(engine))


def fullest(model: str, ram: str) -> None:
    """The most memory that any prefill takes: the last chunk of a full context, after the cache has filled.

    The earlier tokens' KV cache is simulated, and the step ends after the first two layers with experts.
    """
    engine = coli.load(model, ram=ram, history="frozen")
    describe(engine)
    runner, plan = engine.runner, engine.plan
    with runner.sequence() as sequence:
        feed(engine, sequence, 2, 1)
    with runner.sequence() as sequence:
        sequence.tokens = [0] * (plan.ctx - plan.chunk_rows)
        sequence.pages = [runner.pool.take() for _ in range(pages_for(plan.ctx))]
        with runner.memory.serving(1):
            runner.pool.memory[:] = 0x11
        layers = iter(range(next(n for n, (count, _) in enumerate(plan.needs.experts) if count) + 1))
        chunk = random.integers(engine.vocab_size, size=plan.chunk_rows).tolist()
        forward = ForwardPass(runner, [(sequence, chunk)])
        forward.run(lambda _share: next(layers, None) is not None, whole=True)
        forward.abandon()
    with runner.sequence() as sequence:
        feed(engine, sequence, 2, 1)
    print(f"a chunk of {plan.chunk_rows:,} at the end of {plan.ctx:,} tokens")
    conclude(within_budget(engine))


def long(model: str, ram: str) -> None:
    engine = coli.load(model, ram=ram, ctx=10_240, history="frozen")
    describe(engine)
    near, far = Sequence(engine.runner.pool), Sequence(engine.runner.pool)
    print(f"a prefill of 10,000: {10_000 / feed(engine, far, 1, 10_000)[0]:.1f} tok/s")
    near.tokens, near.pages = far.tokens[:1984], far.pages[:31]  # whole pages never change, so both use them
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
    commands.choices["whole"].add_argument("--rounds", type=int, default=1)
    command.add_argument("tiles", help="what `coli convert` makes of the model, a container of colibri's")
    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)
