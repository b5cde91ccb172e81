import threading
from types import SimpleNamespace

import pytest

from coli.memory.reader import Reader
from coli.memory.reads import Priority, ReadQueue


@pytest.fixture
def reads():
    yield (queue := ReadQueue(Reader(""), threads=3))
    queue.close()


def block(reads, count):
    """So many needed reads are under way, each until its event is set."""
    begun, gates = threading.Semaphore(0), [threading.Event() for _ in range(count)]
    for gate in gates:
        reads.run(lambda gate=gate: (begun.release(), gate.wait(30)))
        begun.acquire()
    return gates


def test_the_most_urgent_read_goes_first(reads):
    reads.threads, order = 1, []
    (gate,) = block(reads, 1)
    queued = [reads.run(lambda u=priority: order.append(u), priority) for priority in reversed(Priority)]
    reads.hasten(reads.run(lambda: order.append("hastened"), Priority.WARMING))
    assert reads.cancel(dropped := reads.run(lambda: order.append("cancelled")))
    gate.set()
    reads.wait(queued[:1])
    assert order == [Priority.NEEDED, "hastened", Priority.SOON, Priority.PREFETCH, Priority.WARMING]
    assert dropped.done and not dropped.arrived


def test_a_prefetch_waits_for_an_idle_disk_though_a_thread_is_free(reads):
    gates = block(reads, 2)
    prefetch = reads.run(int, Priority.PREFETCH)
    for _ in range(20):
        reads.finish(reads.run(int))
    assert not prefetch.begun
    gates[0].set()
    assert reads.wait([prefetch]) == [prefetch]
    gates[1].set()


def test_an_error_belongs_to_its_read_alone(reads):
    with pytest.raises(ZeroDivisionError):
        reads.finish(reads.run(lambda: 1 / 0))
    reads.finish(reads.run(int))


def in_pieces(*fills):
    return SimpleNamespace(pieces=[SimpleNamespace(fill=lambda *_, fill=fill: fill()) for fill in fills])


def test_the_pieces_of_a_prefetch_run_side_by_side(reads):
    together = threading.Barrier(3, timeout=30)
    reads.finish(reads.submit(in_pieces(*[together.wait] * 3), None, Priority.PREFETCH))


def test_a_read_fails_only_once_no_piece_can_write_to_its_buffer(reads):
    reads.threads, begun, gate, late = 2, threading.Event(), threading.Event(), []
    pieces = lambda: (begun.set(), gate.wait(30)), lambda: begun.wait(30) / 0, lambda: late.append(1)
    read = reads.submit(in_pieces(*pieces), None)
    reads.finish(reads.run(int))
    assert read.failure and not (read.done or read.error or reads.cancel(read))
    gate.set()
    with pytest.raises(ZeroDivisionError):
        reads.finish(read)
    assert not late
