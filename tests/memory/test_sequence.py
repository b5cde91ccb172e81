import numpy as np
import pytest

from coli import ColiError
from coli.memory.pages import PagePool
from coli.models.batch import Batch, Sequence


def filled(pool, count):
    sequence = Sequence(pool)
    Batch([(sequence, list(range(count)))]).commit()
    return sequence


def test_carried_state_comes_back_with_a_snapshot_any_number_of_times():
    sequence = filled(PagePool(256, 8), 10)
    sequence.carried["ring"] = np.zeros(3)
    snapshot = sequence.snapshot()
    for _ in range(2):
        Batch([(sequence, [7] * 100)]).commit()
        sequence.carried["ring"] = sequence.carried["ring"] + 1
        sequence.restore(snapshot)
        assert (len(sequence.tokens), len(sequence.pages), sequence.carried["ring"].sum()) == (10, 1, 0)


@pytest.mark.parametrize(("carried", "kept"), [({}, [0, 1]), ({"ring": np.ones(1)}, [])])
def test_only_paged_state_can_be_truncated(carried, kept):
    sequence = filled(PagePool(64, 8), 10)
    sequence.carried = carried
    sequence.truncate(2)
    assert sequence.tokens == kept


def test_sequences_share_the_pool():
    pool = PagePool(192, 8)
    first, second = filled(pool, 65), filled(pool, 64)
    assert sorted(first.pages + second.pages) == [0, 1, 2]
    with pytest.raises(ColiError, match="raise --ctx"):
        filled(pool, 1)
    first.release()
    assert filled(pool, 128).pages == [0, 1]
