"""Small reads that are under way together, against the file's bytes."""

import multiprocessing
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coli.memory import aio
from coli.memory.arena import allocate
from coli.memory.direct import UncachedFile

PAGE, PAGES = 4096, 40
CONTENT = np.random.default_rng(0).integers(256, size=PAGES * PAGE + 100, dtype=np.uint8)
only_linux = pytest.mark.skipif(not aio._CALLS, reason="other systems read one at a time")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    CONTENT.tofile(path := tmp_path_factory.mktemp("aio") / "file")
    return path


def together(file, count):
    buffers, starts = allocate(count * PAGE).reshape(count, PAGE), np.arange(count) % PAGES * PAGE
    done = aio.read_together(file, buffers, starts, np.full(count, PAGE))
    assert np.array_equal(buffers[:done], CONTENT[: PAGES * PAGE].reshape(-1, PAGE)[starts[:done] // PAGE])
    return done


@given(
    st.booleans(), st.integers(1, 2 * aio.DEPTH), st.sampled_from([PAGES - 1, PAGES + 2]), st.integers(0, 99)
)
def test_reads_count_up_to_the_first_that_is_short(path, direct, count, pages, seed):
    random, file = np.random.default_rng(seed), UncachedFile(path, direct)
    starts, sizes = PAGE * np.sort(random.integers(pages, size=count)), PAGE * random.integers(1, 3, count)
    done = file.read_each(buffers := allocate(count * 2 * PAGE).reshape(count, -1), starts, sizes)
    file.close()
    assert done == [*(starts + sizes <= len(CONTENT)), False].index(False)
    for buffer, start, size in zip(buffers[:done], starts, sizes, strict=False):
        assert np.array_equal(buffer[:size], CONTENT[start : start + size])


@only_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_queue_is_deep_also_after_a_refusal_and_a_fork(path):
    with path.open("rb") as file, path.open("ab") as unreadable:
        assert together(unreadable.fileno(), 3) == 0 and together(file.fileno(), 200) == aio.DEPTH
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(together(file.fileno(), 9) != 9), daemon=True
        )
        child.start()
        child.join(60)
    assert child.exitcode == 0


@only_linux
def test_a_batch_that_cannot_be_awaited_leaves_nothing_for_the_next(path, monkeypatch):
    with path.open("rb") as file:
        with monkeypatch.context() as patch:
            patch.setattr(aio, "_CALLS", aio._CALLS._replace(io_getevents=-1))
            assert together(file.fileno(), 50) == 0
        assert together(file.fileno(), 3) == 3
