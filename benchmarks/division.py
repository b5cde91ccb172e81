"""How a step's work divides among more threads than this machine has. The figures are **simulated**.

Every task of every job runs on one thread and is timed, and goes to the least busy of N imagined ones. Each
job and task also costs what handing it to a second real thread does. All else stays serial, Python and the
sampler too. Memory's bandwidth is left out. Two real threads show whether the simulation is right.
"""

import argparse
import time
from statistics import median

import numpy as np
from common import conclude, machine, spread
from llvmlite import ir
from numba import cfunc, njit, types
from numba.extending import intrinsic

import coli
from coli.compute.cpu.intrinsics import atomic_add, atomic_load, call, pause, stack, view
from coli.compute.cpu.isa import Generic
from coli.compute.cpu.thread_pool import DISPATCH, POOL_CELLS, THREADS, parallel_for, task, thread_pool
from coli.engine.sampler import Sampler
from coli.engine.sampling import Sampling

COUNTS = 1, 2, 8, 16, 32, 64
SERIAL, DIVIDED, JOB_COST, TASK_COST = range(56, 60)  # free cells of the pool, for ticks


@intrinsic
def ticks(_typing):
    return types.int64(), lambda _context, builder, *_: Generic(builder).call(
        "llvm.readcyclecounter", ir.IntType(64)
    )


@cfunc(types.void(*[types.int64] * 5))
def simulated_dispatch(address, tasks, function, arguments, _alike):
    pool, first = view(address, POOL_CELLS, np.int64), ticks()
    loads, shared = stack(64, np.int64)[: pool[THREADS]], pool[THREADS] > 1
    loads[:] = 0
    for index in range(tasks):
        began = ticks()
        call(function, (index, arguments))
        loads[loads.argmin()] += ticks() - began + shared * pool[TASK_COST]
    pool[DIVIDED] += loads.max() + shared * pool[JOB_COST]
    pool[SERIAL] += ticks() - first


@task
def meet(index, arrived):
    """The first two tasks wait for each other, so a second thread must take part."""
    if index < 2:
        atomic_add(arrived, 0, 1)
        while atomic_load(arrived, 0) < 2:
            pause()


@njit(_nrt=False)
def ticks_of_empty_job(pool, tasks):
    arrived, began = stack(1, np.int64), ticks()
    arrived[0] = 0
    parallel_for(pool, tasks, meet(arrived))
    return ticks() - began


def main(model: str, depth: int, rounds: int) -> None:
    engine = coli.load(model, history="off", ctx=depth + 600, threads=2)
    runner, clock, pool, random = (
        engine.runner,
        njit(lambda: ticks()),
        thread_pool.shared,
        np.random.default_rng(0),
    )
    runner.memory.finish_warming(runner.progress)
    sample, real_dispatch = (
        Sampler(Sampling(temperature=1, top_p=0.95), np.empty(0, np.int64)),
        pool[DISPATCH],
    )
    few, many = (median(ticks_of_empty_job(pool, tasks) for _ in range(2000)) for tasks in (2, 202))
    pool[JOB_COST], pool[TASK_COST] = few, (many - few) / 100

    def seconds(sequence, rows: int, threads: int, real: bool = False) -> float:
        """Without any wait for the disk."""
        runner.threads = threads if real else 1
        thread_pool.use(runner.threads)
        pool[THREADS], pool[DISPATCH] = threads, real_dispatch if real else simulated_dispatch.address
        pool[SERIAL], pool[DIVIDED], start = 0, 0, sequence.snapshot()
        tokens = random.integers(engine.vocab_size, size=rows).tolist()
        began, first, waited = time.perf_counter(), clock(), runner.memory.waited
        sample(runner.next_logits(sequence, tokens), 0)
        taken, last = time.perf_counter() - began, clock()
        sequence.restore(start)
        pool[THREADS], pool[DISPATCH] = runner.threads, real_dispatch
        return (
            taken - (runner.memory.waited - waited) + (pool[DIVIDED] - pool[SERIAL]) * taken / (last - first)
        )

    def gains(sequence, rows: int, steps: int) -> list[float]:
        """Of each count of simulated threads, and last of two real ones, over one real thread."""
        ways = [(1, True), *((threads, False) for threads in COUNTS[1:]), (2, True)]
        one, *others = np.median(
            [[seconds(sequence, rows, *way) for way in ways] for _ in range(steps)], axis=0
        )
        return [one / each for each in others]

    clock()
    print(f"{machine()}{'; synthetic weights' * engine.synthetic}")
    print(f"handing out takes {pool[JOB_COST]} ticks a job, and {pool[TASK_COST]} a task")
    found = {}
    for name, earlier, rows, steps in (
        (f"decode after {depth:,}", depth, 1, 9),
        ("prefill of 512", 0, 512, 1),
    ):
        with runner.sequence() as sequence:
            if earlier:
                runner.next_logits(sequence, random.integers(engine.vocab_size, size=earlier).tolist())
            own = np.array([gains(sequence, rows, steps) for _ in range(rounds if rows == 1 else 1)]).T
        found[rows] = dict(zip([*COUNTS[1:], "2 real"], own, strict=True))
        print(
            f"{name}, times one thread:",
            *(f"{n}: {spread(list(each), 2)}" for n, each in found[rows].items()),
            sep="\n  ",
        )
    error = median(found[1][2] / found[1]["2 real"]) - 1
    conclude(
        {
            "16 simulated threads decode 7 times as fast as one": median(found[1][16]) >= 7,
            f"two real threads are within 15% of the simulation ({error:+.0%})": abs(error) <= 0.15,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    main(**vars(parser.parse_args()))
