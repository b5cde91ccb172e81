"""Compiling them all takes minutes."""

import pytest
from gguf_products import ALL, expect_the_products_of_the_decoded_values, named
from instruction_sets import RUNNABLE


@pytest.mark.parametrize("isa", RUNNABLE, ids=named)
@pytest.mark.parametrize("encoding", ALL, ids=named)
def test_every_encoding_on_every_instruction_set(encoding, isa):
    expect_the_products_of_the_decoded_values(encoding, isa)
