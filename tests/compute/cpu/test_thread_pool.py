import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import same_bits

from coli.compute.cpu.intrinsics import atomic_add
from coli.compute.cpu.jit import Ints, kernel
from coli.compute.cpu.matmul import Matrix
from coli.compute.cpu.thread_pool import ASLEEP, MOST_QUEUES, parallel_for, task, thread_pool
from coli.compute.encodings import Q8
from coli.compute.quant.quantize import quantize


def product(threads):
    x = np.random.default_rng(0).standard_normal((200, 256), np.float32)
    thread_pool.use(threads)
    return Matrix(quantize(x, Q8), Q8, *x.shape)(x)


@task
def tally(index, runs):
    atomic_add(runs, index, 1)


@kernel
def tally_all(pool: Ints, runs: Ints, alike: int):
    parallel_for(pool, len(runs), tally(runs), alike > 0)


@pytest.mark.parametrize("threads", [1, 2, 3, MOST_QUEUES + 3])
def test_every_task_runs_once(threads):
    thread_pool.use(threads)
    for tasks, alike in np.random.default_rng(threads).integers([40, 2], size=(3000, 2)).tolist():
        runs = np.zeros(tasks + 1, np.int64)
        tally_all.run(thread_pool.shared, runs[:tasks], alike)
        assert runs.tolist() == [1] * tasks + [0]


def all_answer(threads):
    """Whether so many threads are seen within tasks at once. On a busy machine that may take some tries."""
    return any(thread_pool.concurrent_threads() == threads for _ in range(10))


@pytest.mark.parametrize("threads", [2, 3, MOST_QUEUES + 3])
def test_every_worker_works_even_after_it_has_slept(threads):
    thread_pool.use(threads)
    assert all_answer(threads)
    while not thread_pool.shared[ASLEEP + 1 : ASLEEP + threads].all():
        time.sleep(0.01)
    assert all_answer(threads)


@pytest.mark.parametrize("alike", [0, 1])
def test_workers_take_tasks_from_one_queue_or_from_several(alike):
    thread_pool.use(2)
    before, runs = thread_pool.worker_tasks, np.zeros(50_000, np.int64)
    while thread_pool.worker_tasks == before and runs[0] < 2000:
        tally_all.run(thread_pool.shared, runs, alike)
    assert 0 < thread_pool.worker_tasks - before <= len(runs) and (runs == runs[0]).all()


def test_python_threads_may_call_kernels_at_once():
    expected = product(1)
    with ThreadPoolExecutor(4) as pool:
        assert all(same_bits(result, expected) for result in pool.map(product, [1, 2, 7, 3] * 50))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_thread_pool_of_its_own():
    expected = product(2)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not (same_bits(product(2), expected) and all_answer(2))), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
