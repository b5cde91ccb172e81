import pytest
from hypothesis import given
from hypothesis import strategies as st

from coli import ColiError
from coli.settings import Settings
from coli.units import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("200MB", 2e8), (" 1.5 gb ", 1.5e9), ("2GiB", 2**31), ("4G", 4e9), ("0", 0), ("8", 8e9), ("9B", 9)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@given(st.integers(0, 10**15))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size).replace(",", "")) == pytest.approx(size, rel=0.006)


@given(st.text("0123456789.,-+eEkKMGTiBb n\u0663", max_size=8))
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        assert parse_size(text) >= 0
    except ColiError as error:
        assert "like 200MB" in str(error)


def test_an_argument_beats_a_variable_which_beats_the_default():
    environment = {"COLI_RAM": "1GB", "COLI_THREADS": "3", "COLI_CTX": ""}
    settings = Settings.resolve({"ram": "2GB", "threads": None, "expert_cache": 0}, environment)
    assert settings == Settings(ram=2 * 10**9, threads=3, expert_cache=0)


@pytest.mark.parametrize(
    ("given_", "environment", "named"),
    [
        ({"ram": "lots"}, {}, "--ram"),
        ({"expert_cache": -1}, {}, "--expert-cache"),
        ({"ram": float("nan")}, {}, "--ram"),
        ({"threads": 0}, {}, "--threads"),
        ({"threads": 10**6}, {}, "--threads"),
        ({"ctx": 1.5}, {}, "--ctx"),
        ({"model": ""}, {}, "--model"),
        ({}, {"COLI_CTX": "long"}, "COLI_CTX"),
    ],
)
def test_a_bad_value_is_refused_by_its_name(given_, environment, named):
    with pytest.raises(ColiError, match=named):
        Settings.resolve(given_, environment)


def test_a_misspelt_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="'thread'"):
        Settings.resolve({"thread": 2}, {})
