"""GGUF's blocks, against the `gguf` package. `tests/peers` has them against llama.cpp's own library."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coli.compute.cpu.matmul import Matrix
from coli.compute.quant.ggml import BY_NAME, I32, TYPES, dequantize, repack, type_name
from coli.compute.quant.ggml_random import random_blocks

WEIGHTS = [kind for kind in TYPES.values() if kind != I32]
every_type = pytest.mark.parametrize("kind", WEIGHTS, ids=lambda kind: kind.name)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales overflow, or are no numbers


def expected_values(rows, kind):
    if kind.name != "Q2_0":  # which the package lacks
        return gguf.quants.dequantize(rows, gguf.GGMLQuantizationType(kind.id))
    blocks = rows.reshape(-1, 18)
    levels = (blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(-1, 64) - 1
    return (np.float32(levels) * blocks[:, :2].view(np.float16)).reshape(len(rows), -1)


def assert_same_bits(values, expected):
    numbers = ~np.isnan(expected)
    assert values.dtype == np.float32
    assert np.array_equal(np.isnan(values), ~numbers)
    assert np.array_equal(values[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@every_type
def test_any_bytes_mean_what_they_mean_to_the_gguf_package(kind):
    random, columns = np.random.default_rng(kind.id), 1024
    shape = 256, kind.row_bytes(columns)  # enough to name every entry of the largest grid
    extremes = np.uint8([0x00, 0x01, 0x7B, 0x7C, 0x7F, 0x80, 0xFB, 0xFC, 0xFF])
    for rows in random.integers(256, size=shape, dtype=np.uint8), random.choice(extremes, shape):
        assert_same_bits(dequantize(rows, kind, columns), expected_values(rows, kind))


@every_type
@settings(max_examples=8)
@given(
    count=st.integers(1, 50),
    blocks=st.integers(1, 9),
    gap=st.integers(0, 5),
    step=st.sampled_from([1, 2, -1]),
)
def test_rows_of_any_shape_and_stride_fill_their_tiles_and_nothing_else(kind, count, blocks, gap, step):
    random, columns = np.random.default_rng(count), blocks * max(kind.block_columns, 29)
    room = random.integers(256, size=(count * abs(step), gap + kind.row_bytes(columns)), dtype=np.uint8)
    room.flags.writeable = False
    rows, size = room[::step, gap:], kind.encoding.size(count, columns)
    buffers = [np.full(size + 128, filler, np.uint8) for filler in (0x55, 0xAA)]
    tiles, again = (repack(rows, kind, columns, buffer[64:]) for buffer in buffers)
    assert np.array_equal(tiles, again)
    assert np.array_equal(buffers[0], np.pad(tiles, 64, constant_values=0x55))
    shape = kind.encoding.tiled_shape(count, columns)
    values = kind.encoding.decode_rows(tiles[: np.prod(shape)].reshape(shape), np.arange(count))
    assert_same_bits(values[:, :columns], expected_values(rows.copy(), kind))


def test_nvfp4_ends_in_the_factor_of_its_tensor():
    kind = BY_NAME["NVFP4"]
    rows = random_blocks(kind, 20, 128, 1.0, np.random.default_rng(0))
    matrix = Matrix(repack(rows, kind, 128, factor=0.375), kind.encoding, 20, 128)
    assert np.array_equal(matrix.take(np.arange(20)), 0.375 * expected_values(rows, kind))


def test_whole_numbers_become_floats():
    ids = np.arange(-3, 125, dtype=np.int32).reshape(2, 64)
    assert np.array_equal(dequantize(ids.view(np.uint8), I32, 64), ids)
    assert np.array_equal(
        repack(ids.view(np.uint8), I32, 64), repack(np.float32(ids).view(np.uint8), TYPES[0], 64)
    )


@pytest.mark.parametrize(
    ("row_bytes", "columns", "out"),
    [
        (143, 256, None),
        (144, 300, None),
        (144, 256, np.empty(16 * 144 - 1, np.uint8)),
        (144, 256, np.empty(2 * 16 * 144, np.uint8)[::2]),
        (144, 256, np.frombuffer(bytes(16 * 144), np.uint8)),
    ],
    ids=["short rows", "part of a block", "small buffer", "scattered buffer", "read-only buffer"],
)
def test_what_would_touch_other_memory_is_refused(row_bytes, columns, out):
    with pytest.raises(ValueError, match="rows"):
        repack(np.zeros((16, row_bytes), np.uint8), BY_NAME["Q4_K"], columns, out)


@every_type
@pytest.mark.parametrize("deviation", [0.014, 1.0])
def test_random_blocks_have_the_deviation_asked_for(kind, deviation):
    rows = random_blocks(kind, 128, 2048, deviation, np.random.default_rng(1))
    values = expected_values(rows, kind)
    assert values.shape == (128, 2048)
    assert values.std() == pytest.approx(deviation, rel=0.05)
    assert abs(values.mean()) < 0.03 * deviation


def test_every_id_has_the_name_and_size_that_llama_cpp_gives_it():
    for known in gguf.GGMLQuantizationType:
        assert type_name(known.value) == known.name
        if kind := TYPES.get(known.value):
            assert (kind.block_columns, kind.block_bytes) == gguf.GGML_QUANT_SIZES[known]
    assert type_name(144) == "IQ4_KS (which only ik_llama.cpp reads)"
    assert type_name(31) == "Q4_0_4_4 (which llama.cpp has dropped)"
    assert type_name(65) == "65 (which is none of llama.cpp's)"
