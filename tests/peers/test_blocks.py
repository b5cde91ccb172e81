"""GGUF's blocks, against llama.cpp's own library."""

import ctypes

import numpy as np
import pytest

from coli.checkpoint.gguf.files import Gguf
from coli.compute.quant.ggml import I32, TYPES, dequantize

CONVERTED = [kind for kind in TYPES.values() if kind.name not in (I32.name, "F32")]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales overflow, or are no numbers


class Traits(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("block_columns", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    ]


@pytest.fixture(scope="module")
def traits_of(llama):
    library = ctypes.CDLL(str(next(llama.program("llama-quantize").parent.glob("libggml-base.*"))))
    library.ggml_get_type_traits.restype = ctypes.POINTER(Traits)
    return lambda kind: library.ggml_get_type_traits(kind.id).contents


def assert_same_values(rows, kind, columns, traits):
    expected = np.empty((len(rows), columns), np.float32)
    traits.to_float(rows.ctypes.data, expected.ctypes.data, expected.size)
    assert np.array_equal(dequantize(rows, kind, columns), expected, equal_nan=True)


@pytest.mark.parametrize("kind", CONVERTED, ids=lambda kind: kind.name)
def test_any_bytes_mean_what_they_mean_to_llama_cpp(traits_of, kind):
    traits = traits_of(kind)
    assert traits.name.decode().upper() == kind.name
    assert (traits.block_columns, traits.block_bytes) == (kind.block_columns, kind.block_bytes)
    rows = np.random.default_rng(kind.id).integers(256, size=(1000, kind.row_bytes(2048)), dtype=np.uint8)
    assert_same_values(rows, kind, 2048, traits)


@pytest.mark.parametrize("quantization", ["Q4_K_M", "Q8_0", "IQ4_XS", "Q2_K", "IQ2_XXS"])
def test_the_rows_of_a_real_model_have_llama_cpps_values(llama, traits_of, quantization):
    matrices = [t for t in Gguf.open(llama.granite(quantization)).tensors.values() if t.type in CONVERTED]
    assert len(matrices) > 100
    for tensor in matrices:
        stored = np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.size).reshape(
            -1, tensor.row_bytes
        )
        assert_same_values(np.array(stored[::29]), tensor.type, tensor.shape[-1], traits_of(tensor.type))
