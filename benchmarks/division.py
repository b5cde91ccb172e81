"""How a step's work divides among more threads than this machine has. The figures are **simulated**.

Every task of every job runs on one thread and is timed, and goes to the least busy of N imagined ones. Each
job and task also costs what handing it to a second real thread does. All else stays serial, Python and the
sampler too. Memory's bandwidth is left out.

Two real threads show whether the simulation is right. They share that bandwidth, so it is also given the
times that the tasks take on them.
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
from coli.compute.cpu.intrinsics import address_of, atomic_add, atomic_load, call, pause, stack, view
from coli.compute.cpu.isa import Generic
from coli.compute.cpu.thread_pool import DISPATCH, POOL_CELLS, THREADS, parallel_for, task, thread_pool
from coli.engine.sampler import Sampler
from coli.engine.sampling import Sampling

REAL, SHARING = "2 real", "2, with the tasks' times on two"
WAYS = {count: (count, 1, False) for count in (2, 8, 16, 32, 64)} | {
    SHARING: (2, 2, False),
    REAL: (2, 2, True),
}
# Free cells of the pool: four for ticks, the address of each task's, and any real dispatch to time them on.
SERIAL, DIVIDED, JOB_COST, TASK_COST, COSTS, TIMED_ON = range(56, 62)
MOST_TASKS = 2**20


@intrinsic
def ticks(_typing):
    return types.int64(), lambda _context, builder, *_: Generic(builder).call(
        "llvm.readcyclecounter", ir.IntType(64)
    )


@cfunc(types.void(types.int64, types.int64))
def timed_task(index, address):
    job, began = view(address, 3, np.int64), ticks()
    call(job[0], (index, job[1]))
    view(job[2], MOST_TASKS, np.int64)[index] = ticks() - began


TIMED_TASK = timed_task.address


@cfunc(types.void(*[types.int64] * 5))
def simulated_dispatch(address, tasks, function, arguments, alike):
    pool, first = view(address, POOL_CELLS, np.int64), ticks()
    job, costs, shared = stack(3, np.int64), view(pool[COSTS], tasks, np.int64), pool[THREADS] > 1
    job[0], job[1], job[2] = function, arguments, pool[COSTS]
    if pool[TIMED_ON]:
        call(pool[TIMED_ON], (address, tasks, TIMED_TASK, address_of(job), alike))
    else:
        for index in range(tasks):
            call(TIMED_TASK, (index, address_of(job)))
    loads = stack(64, np.int64)[: pool[THREADS]]
    loads[:] = 0
    for cost in costs:
        loads[loads.argmin()] += cost + shared * pool[TASK_COST]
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
    costs = np.ones(MOST_TASKS, np.int64)
    pool[COSTS] = costs.ctypes.data

    def seconds(sequence, rows: int, threads: int, running: int, real: bool) -> float:
        """Without any wait for the disk. The tasks are `running` on so many real threads."""
        thread_pool.use(running)
        runner.threads, pool[TIMED_ON] = running, real_dispatch if running > 1 else 0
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
        """Of each of the `WAYS`, over one real thread."""
        ways = [(1, 1, True), *WAYS.values()]
        one, *others = np.median([[seconds(sequence, rows, *way) for way in ways] for _ in range(steps)], 0)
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
        found[rows] = dict(zip(WAYS, own, strict=True))
        print(
            f"{name}, times one thread:",
            *(f"{n}: {spread(list(each), 2)}" for n, each in found[rows].items()),
            sep="\n  ",
        )
    error, sharing = (median(found[1][way] / found[1][REAL]) - 1 for way in (2, SHARING))
    conclude(
        {
            "16 simulated threads decode 7 times as fast as one": median(found[1][16]) >= 7,
            f"two real threads are within 15% of the simulation ({error:+.0%})": abs(error) <= 0.15,
            f"and of the one with the tasks' times on two ({sharing:+.0%})": abs(sharing) <= 0.15,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    main(**vars(parser.parse_args()))
