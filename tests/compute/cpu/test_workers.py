"""How the pool's workers sleep, wake and end."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from coli.compute.cpu.intrinsics import atomic_load, call
from coli.compute.cpu.jit import Ints, kernel
from coli.compute.cpu.thread_pool import ASLEEP, THREADS, YIELD, _meet, parallel_for, thread_pool

CROWDED = """
import os, sys, time
import numpy as np
from coli.compute.cpu.matmul import Matrix
from coli.compute.cpu.thread_pool import thread_pool
from coli.compute.encodings import F32

if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
random = np.random.default_rng(0)
matrix = Matrix(random.random(512 * 64, np.float32).view(np.uint8), F32, 512, 64)
expected = matrix(x := random.random((9, 64), np.float32))
for threads in *random.choice([1, 2, 5, 16, 16, 16], 60).tolist(), 16:
    thread_pool.use(threads)
    for _ in range(5):
        assert np.array_equal(matrix(x), expected)
    time.sleep(0.003 * random.random())  # about as long as a worker takes to fall asleep
assert any(thread_pool.concurrent_threads() == 16 for _ in range(10))
if hasattr(os, "fork"):
    if not (child := os.fork()):
        sys.exit(not np.array_equal(matrix(x), expected))
    assert os.waitpid(child, 0)[1] == 0
thread_pool.use(3)
print(np.array_equal(matrix(x), expected))
"""
SLOW_TO_WAKE = """
import ctypes, time
from coli.compute.cpu.thread_pool import ACQUIRE, ASLEEP, LOCKS, thread_pool

Acquire = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
acquire, pool, wakes = Acquire(int(thread_pool.shared[ACQUIRE])), thread_pool.shared, []

@Acquire
def slowly(lock, waits):
    wakes.append(acquire(lock, waits))
    time.sleep(0.1)
    return 1

def rests():
    before = len(wakes)
    time.sleep(0.5)
    return len(wakes) == before

pool[ACQUIRE] = ctypes.cast(slowly, ctypes.c_void_p).value
thread_pool.use(4)
while not pool[ASLEEP + 1 : ASLEEP + 4].all():
    time.sleep(0.01)
pool[ASLEEP + 1] = 0  # as a job does that is over before its worker is up
ctypes.pythonapi.PyThread_release_lock(ctypes.c_void_p(int(pool[LOCKS + 1])))
print(any(rests() for _ in range(10)) and bool(wakes))
"""
with_thread_clocks = pytest.mark.skipif(sys.platform != "linux", reason="it has no clocks of other threads")


@kernel
def meet_after_sleep(pool: Ints, present: Ints, over: Ints):
    for rank in range(1, pool[THREADS]):
        while not atomic_load(pool, ASLEEP + rank):
            call(pool[YIELD], (0,))
    parallel_for(pool, pool[THREADS], _meet(pool, present, over))


def all_meet_after_sleep(threads):
    assert thread_pool.concurrent_threads()  # wakes them
    meet_after_sleep.run(
        thread_pool.shared, present := np.zeros(threads + 1, np.int64), np.zeros(1, np.int64)
    )
    return present[threads]


@pytest.mark.parametrize("threads", [2, 6])
def test_workers_that_fall_asleep_during_a_native_call_join_its_later_jobs(threads):
    thread_pool.use(threads)
    assert any(all_meet_after_sleep(threads) for _ in range(10))


def cpu_clocks(ids):
    threads = [thread for thread in threading.enumerate() if thread.native_id in ids]
    assert len(threads) == len(ids) > 0
    return [time.clock_gettime_ns(time.pthread_getcpuclockid(thread.ident)) for thread in threads]


def stand_still(ids, meanwhile):
    """Whether, once they have settled, those threads don't get a nanosecond of CPU."""

    def once():
        before = cpu_clocks(ids)
        meanwhile()
        return cpu_clocks(ids) == before

    return any(once() for _ in range(50))


@with_thread_clocks
def test_idle_workers_use_no_cpu():
    thread_pool.use(4)
    before = cpu_clocks(ids := thread_pool.worker_ids())
    assert any(thread_pool.concurrent_threads() == 4 for _ in range(10))
    assert all(np.greater(cpu_clocks(ids), before))
    assert stand_still(ids, lambda: time.sleep(0.2))


@with_thread_clocks
def test_workers_beyond_the_count_sleep_through_jobs_until_it_grows_again():
    def jobs():
        time.sleep(0.02)
        assert max(thread_pool.concurrent_threads() for _ in range(10)) == 2

    thread_pool.use(5)
    ids = thread_pool.worker_ids()
    assert any(thread_pool.concurrent_threads() == 5 for _ in range(10))
    thread_pool.use(2)
    assert stand_still(ids[1:], jobs)
    thread_pool.use(5)
    assert thread_pool.worker_ids() == ids and any(thread_pool.concurrent_threads() == 5 for _ in range(10))


def test_sixteen_threads_on_two_cores_neither_hang_nor_keep_the_process_from_ending():
    """At its end, some workers spin and the others sleep. A forked child ends without any."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", CROWDED]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")


def test_workers_that_are_slow_to_wake_do_not_keep_waking_each_other():
    """On a busy machine, one may get its core only after those that woke it have fallen asleep again."""
    result = subprocess.run([sys.executable, "-c", SLOW_TO_WAKE], capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")
