"""The header parser against the format's own library."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from coli import ColiError
from coli.checkpoint.safetensors import read_header

tensors = st.dictionaries(
    st.text(max_size=6),
    arrays(st.sampled_from(["f4", "f2", "u1", "i8"]), array_shapes(min_dims=0, min_side=0, max_side=3)),
    max_size=4,
)
SAMPLE = safetensors.numpy.save({"a": np.ones((2, 3), "f4"), "b": np.ones(5, "f2")}, {"format": "pt"})
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 40) | st.floats() | st.sampled_from(["F32", "U8"]), st.lists
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("headers") / "model.safetensors"


def accepted_by_coli(path, content):
    path.write_bytes(content)
    try:
        return read_header(path, "Remedy.") is not None
    except ColiError as error:
        assert str(path) in str(error) and str(error).endswith("Remedy.")
        return False


def accepted_by_the_library(content):
    try:
        return safetensors.deserialize(content) is not None
    except safetensors.SafetensorError:
        return False


@given(tensors)
def test_offsets_lead_to_the_data(path, saved):
    path.write_bytes(content := safetensors.numpy.save(saved))
    size, entries = read_header(path, "")
    found = {name: (e.shape, content[size + e.start : size + e.stop]) for name, e in entries.items()}
    assert found == {name: (array.shape, array.tobytes()) for name, array in saved.items()}


def test_every_cut_is_noticed(path):
    assert [n for n in range(len(SAMPLE) + 2) if accepted_by_coli(path, (SAMPLE + b"x")[:n])] == [len(SAMPLE)]


@settings(max_examples=300)
@given(st.sampled_from("ab"), st.sampled_from(["dtype", "shape", "data_offsets"]), json_values)
def test_a_changed_field_is_judged_as_the_library_judges_it(path, name, key, value):
    length = int.from_bytes(SAMPLE[:8], "little")
    header = json.loads(SAMPLE[8 : 8 + length])
    header[name][key] = value
    text = json.dumps(header).encode()
    content = len(text).to_bytes(8, "little") + text + SAMPLE[8 + length :]
    assert accepted_by_coli(path, content) == accepted_by_the_library(content)


@settings(max_examples=300)
@given(st.integers(0, len(SAMPLE) - 1), st.integers(0, 255))
def test_a_changed_byte_never_crashes_or_refuses_a_sound_file(path, place, byte):
    content = SAMPLE[:place] + bytes([byte]) + SAMPLE[place + 1 :]
    assert accepted_by_coli(path, content) >= accepted_by_the_library(content)
