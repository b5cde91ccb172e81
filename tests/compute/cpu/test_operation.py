"""Operations as Python calls them."""

import weakref

import numpy as np
import pytest

from coli.compute.cpu import rowwise


def test_an_operand_keeps_its_memory_after_the_call_is_gone():
    x, out = np.arange(8, dtype=np.float32).reshape(2, 4), np.empty((2, 4), np.float32)
    call, alive = rowwise.centre.bind(x, out), weakref.ref(out)
    call.run()
    result = call["out"]
    del call, x, out
    assert alive() is not None
    assert result.tolist() == [[-1.5, -0.5, 0.5, 1.5]] * 2
    del result
    assert alive() is None


@pytest.mark.parametrize("x", [np.ones((2, 4)), np.ones(8, np.float32), np.ones((2, 8), np.float32)[:, ::2]])
def test_an_array_of_another_kind_is_refused(x):
    with pytest.raises(ValueError, match="contiguous float32 with 2 axes"):
        rowwise.centre.bind(x, np.empty((2, 4), np.float32))
