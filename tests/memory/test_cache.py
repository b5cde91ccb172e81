import errno
import os
from functools import lru_cache

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from coli import ColiError
from coli.checkpoint.store import Extent
from coli.memory.arena import allocate
from coli.memory.cache import ExpertCache
from coli.memory.policy import LayerPolicy
from coli.memory.reader import Reader
from coli.memory.reads import ReadQueue

EXPERTS, PAGE = 8, 4096
SIZES = [PAGE, 2 * PAGE, 0]  # the last layer is dense
passes = st.lists(st.integers(0, EXPERTS - 1), min_size=1, unique=True)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Each byte of a record says whose it is."""
    path, layers = tmp_path_factory.mktemp("records") / "file", [[] for _ in SIZES]
    with path.open("wb") as file:
        for layer, size in enumerate(SIZES):
            for expert in range(EXPERTS if size else 0):
                content = bytes([layer * EXPERTS + expert]) * size
                layers[layer].append(Extent(path, file.tell(), size, xxhash.xxh3_64_hexdigest(content)))
                file.write(content)
    return layers


@given(st.integers(0, EXPERTS), st.lists(st.integers(0, EXPERTS - 1)))
def test_single_requests_behave_as_the_standard_lru(quota, trace):
    policy, reference = LayerPolicy(quota), lru_cache(quota)(lambda expert: None)
    hits = sum(len(policy.request([expert])[0]) for expert in trace)
    for expert in trace:
        reference(expert)
    assert hits == reference.cache_info().hits


@given(st.integers(0, EXPERTS), st.lists(passes))
def test_a_slot_has_one_owner_and_a_hit_is_really_there(quota, trace):
    policy, owners = LayerPolicy(quota), {}
    for experts in trace:
        hits, misses = policy.request(experts)
        assert sorted([*hits, *misses]) == sorted(experts)
        assert hits == {expert: slot for slot, expert in owners.items() if expert in experts}
        owners |= {slot: expert for expert, slot in misses.items() if slot is not None}
        assert len(set(owners.values()) & set(experts)) == min(quota, len(experts))
        assert set(owners) <= set(range(quota))


def test_a_pass_that_needs_every_expert_flushes_nothing():
    policy = LayerPolicy(2)
    policy.request([5, 6])
    policy.request(list(range(EXPERTS)))
    assert policy.request([5, 6])[1] == {}


@given(
    st.tuples(st.integers(0, EXPERTS), st.integers(0, EXPERTS), st.just(0)),
    st.integers(1, 4),
    st.lists(st.tuples(st.integers(0, 1), passes, st.booleans()), max_size=20),
)
def test_each_expert_arrives_once_and_whole(records, quotas, staging, trace):
    cache = ExpertCache(records, quotas, staging, reads := ReadQueue(reader := Reader("")))
    for layer, experts, abandoned in trace:
        if abandoned:
            next(cache.fetch(1 - layer, experts))
        arrived = []
        for wave, offsets in cache.fetch(layer, experts):
            for expert, offset in zip(wave, offsets, strict=True):
                assert (cache.memory[offset : offset + SIZES[layer]] == layer * EXPERTS + expert).all()
            arrived += wave
        assert sorted(arrived) == sorted(experts)
    reads.close()
    if not any(abandoned for *_, abandoned in trace):
        assert reader.bytes_read == cache.traffic.missed_bytes
        assert cache.traffic.hits + cache.traffic.misses == sum(len(experts) for _, experts, _ in trace)


def test_a_file_system_without_direct_reads(records, monkeypatch):
    def refusing_open(path, flags, real=os.open):
        if flags != os.O_RDONLY:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags)

    monkeypatch.setattr(os, "open", refusing_open)
    Reader("").read(records[0][3], buffer := allocate(PAGE))
    assert np.unique(buffer).tolist() == [3]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"checksum": "0" * 16}, "fails its checksum"), ({"start": 1000 * PAGE}, "cut off")],
)
def test_a_damaged_record_is_refused_every_time(records, change, complaint):
    reader = Reader("Mend it.")
    for _ in range(2):
        with pytest.raises(ColiError, match=f"{complaint}.*Mend it"):
            reader.read(records[0][0]._replace(**change), allocate(PAGE))
