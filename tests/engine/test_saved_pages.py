"""The KV cache on disk, with pages that spell out the tokens that they were computed from."""

import errno
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from killing import leftovers
from support import Notices, copy, edit_json, random_tokens, same_bits

from coli.checkpoint.container.container import read_manifest
from coli.engine.loader.opening import open_model
from coli.engine.prefix_cache import index as saved_index
from coli.engine.prefix_cache import key as saved_key
from coli.engine.prefix_cache import saved
from coli.engine.prefix_cache.saved import SavedPrefixes
from coli.utils.settings import Settings

PAGE_BYTES, COST = 64 * 8, 4096 + 1024
TOKENS = random_tokens(200)


def state(tokens):
    """Like attention's, each token's state depends on all before it."""
    values, last = np.zeros(-(-len(tokens) // 64) * 64, np.int64), 0
    for position, token in enumerate(tokens):
        values[position] = last = hash((last, token))
    return values


def recurrent_at(length):
    return np.arange(length, length + 12, dtype=np.uint8)


def as_pages(values):
    return list(values.view(np.uint8).reshape(-1, PAGE_BYTES))


def erase_others(page, positions):
    page[8 * len(positions) :] = 0


class Store(SavedPrefixes):
    def __init__(self, home, key="key", cap=None):
        self.folder, self.notices = home / "state-v2", Notices()
        super().__init__(home, key, "tiny", PAGE_BYTES, erase_others, cap, self.notices)

    def put(self, tokens, prompt_end=0, recurrent=None):
        self.save(tokens, as_pages(state(tokens)), recurrent, prompt_end)

    def get(self, tokens, have=0):
        """How many tokens are restored, which must be the right ones."""
        right = state(tokens)
        values = right.copy()
        values[have:] = -1
        pages = as_pages(values)
        for shared in pages[: have // 64]:
            shared.flags.writeable = False
        has_more = self.has_more(tokens, have)
        length, self.recurrent = self.restore(tokens, pages, have)
        assert has_more or length == have
        assert have <= length <= len(tokens) and (values[:length] == right[:length]).all()
        return length

    def files(self):
        return sorted(self.folder.glob("pages/*/*"))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


def shared(a, b):
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


runs = st.lists(st.tuples(st.sampled_from([1, 256, 257]), st.sampled_from([1, 31, 63, 64])), max_size=5)
sequences = runs.map(lambda parts: [token for token, count in parts for _ in range(count)])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(sequences, st.integers(0, 200)), max_size=6),
    st.lists(st.tuples(sequences, st.integers(0, 130)), max_size=6),
)
def test_whole_pages_and_the_ends_of_a_prompt_and_its_answer_are_restored(tmp_path_factory, saves, asks):
    store = Store(tmp_path_factory.mktemp("home"))
    for tokens, prompt_end in saves:
        store.put(tokens, prompt_end)
        for beginning in (tokens, tokens[:prompt_end]):
            assert store.get(beginning) == store.get([*beginning, 7, 8]) == len(beginning)
    for tokens, have in [*asks, *((tokens, 0) for tokens, _ in saves)]:
        have, common = min(have, len(tokens)), max([0, *(shared(tokens, other) for other, _ in saves)])
        assert max(have, common - common % 64) <= store.get(tokens, have) <= max(have, common)
    assert not store.notices.said


def test_tokens_cannot_be_guessed_one_at_a_time(store):
    """Not even from a prompt that was sent again with each token that it grew by."""
    for length in range(60, 141):
        store.put(TOKENS[:length], prompt_end=length - 1)
    ends = [length for length in range(1, 141) if store.has_more(TOKENS[:length], length - 1)]
    assert ends == [63, 64, 127, 128, 139, 140]


def test_no_file_holds_tokens_or_state_in_the_clear(store):
    store.put(TOKENS, prompt_end=150)
    store.put(TOKENS[:100], recurrent=state(TOKENS)[:100].view(np.uint8))
    content = b"".join(path.read_bytes() for path in store.folder.rglob("*") if path.is_file())
    assert not any(value.tobytes() in content for value in state(TOKENS)[:200])
    for link in saved.chain_of(store._root, TOKENS):
        assert link.tokens[:12] not in content and link.digest not in content


def test_a_partial_page_is_saved_without_the_rows_that_follow(store):
    store.save(TOKENS[:70], as_pages(state(TOKENS)), prompt_end=66)
    for length in (66, 70):
        values = np.full(128, -1)
        assert store.restore(TOKENS[:length], as_pages(values), 0)[0] == length
        assert (values == state(TOKENS[:length])).all()


def test_equal_pages_after_other_text_or_of_another_model_are_not_used(store, tmp_path):
    store.put(TOKENS)
    assert store.get([TOKENS[0] + 1, *TOKENS[1:]], have=64) == 64
    assert store.get(TOKENS[64:]) == Store(tmp_path, "other").get(TOKENS) == 0


def test_only_new_pages_are_written_privately_and_a_superseded_one_goes(store):
    store.put(TOKENS[:140])
    before = {path: path.stat().st_ino for path in store.files()}
    store.put(TOKENS[:128])
    assert {path: path.stat().st_ino for path in store.files()} == before
    store.put(TOKENS[:150])
    assert len(store.files()) == 3
    assert sum(before.get(path) == path.stat().st_ino for path in store.files()) == 2
    assert not any(path.stat().st_mode & 0o77 for path in [store.folder, *store.folder.rglob("*")])


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1 << offset % 8
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        *(lambda path, _, offset=offset: flip(path, offset) for offset in (0, 20, 60, 400, -1)),
        *(lambda path, _, size=size: os.truncate(path, size) for size in (0, 10, 500, 9000)),
        lambda path, other: shutil.copy(other, path),
    ],
)
def test_a_damaged_page_is_dropped_and_spoils_nothing(store, damage):
    store.put(TOKENS[:64])
    (first,) = store.files()
    store.put(TOKENS[:128])
    (second,) = set(store.files()) - {first}
    store.put(TOKENS)
    damage(second, first)
    assert store.get(TOKENS, have=70) == 70 and not second.exists() and store.get(TOKENS) == 64
    store.put(TOKENS)
    assert store.get(TOKENS) == 200 and len(store.notices.said) == 1 and "damaged" in store.notices


def test_a_damaged_index_gives_no_wrong_state_and_heals(tmp_path):
    Store(tmp_path / "whole").put(TOKENS)
    content = (tmp_path / "whole/state-v2/index.sqlite").read_bytes()
    offsets = [16, 18, 19, 63, *np.random.default_rng(0).choice(np.flatnonzero(list(content)), 40)]
    for n, offset in enumerate([*offsets, 0, -50, -5000]):
        store = Store(Path(shutil.copytree(tmp_path / "whole", tmp_path / str(n))))
        index = store.folder / "index.sqlite"
        flip(index, offset) if offset > 0 else os.truncate(index, -offset)
        for _ in range(2):
            store.get(TOKENS)
            store.put(TOKENS)
        assert store.get(TOKENS) == 200, offset


def test_the_least_recently_used_go_first_and_tails_before_their_prefixes(tmp_path):
    store, (a, b, c) = Store(tmp_path, cap=7 * COST), (random_tokens(192, seed=n) for n in (1, 2, 3))
    store.put(a)
    Store(tmp_path, "another model").put(b)
    store.get(a)
    store.put(c)
    assert (Store(tmp_path, "another model").get(b), store.get(a), store.get(c)) == (64, 192, 192)
    store.put(long := random_tokens(1000))
    assert store.get(long) == 7 * 64 and len(store.files()) == 7


def test_the_end_of_the_disk_stays_free(store, monkeypatch):
    usage = shutil.disk_usage("/")._replace(total=10**12, free=saved.RESERVE + 2 * COST)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    store.put(TOKENS)
    assert store.get(TOKENS) == 128 and "nearly full" in store.notices


def test_a_disk_that_refuses_costs_one_notice(store, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store.put(TOKENS[:64])
    monkeypatch.setattr(Path, "replace", full)
    (tmp_path / "file").touch()
    for refusing, kept in ((store, 64), (Store(tmp_path / "file"), 0)):
        refusing.put(TOKENS)
        refusing.put(TOKENS)
        assert refusing.get(TOKENS) == kept
        assert len(refusing.notices.said) == 1 and "--no-save-state" in refusing.notices


def test_recurrent_state_is_restored_only_where_it_was_saved(store):
    for length in (10, 70, 128, 150):
        store.put(TOKENS[:length], recurrent=recurrent_at(length))
    for asked, have, expected in ((9, 0, 0), (69, 3, 10), (127, 10, 70), (149, 70, 128), (200, 0, 150)):
        assert store.get(TOKENS[:asked], have) == expected
        if expected:
            assert store.recurrent.flags.writeable and same_bits(store.recurrent, recurrent_at(expected))
        else:
            assert store.recurrent is None
    assert store.get([*TOKENS[:140], 999, *TOKENS[141:]]) == 128


def test_a_damaged_page_or_snapshot_leaves_the_last_snapshot_before_it(tmp_path):
    whole, restored = Store(tmp_path / "whole"), []
    for length in (10, 70, 128, 150):
        whole.put(TOKENS[:length], recurrent=recurrent_at(length))
    for n in range(len(whole.files())):
        store = Store(Path(shutil.copytree(tmp_path / "whole", tmp_path / str(n))))
        flip(store.files()[n], -20)
        restored.append(store.get(TOKENS))
        assert same_bits(store.recurrent, recurrent_at(restored[-1]))
    # The first page; the second or the last snapshot; any earlier snapshot.
    assert sorted(restored) == [10, 128, 128, 150, 150, 150]


def test_writers_and_readers_share_a_small_store(tmp_path):
    start = threading.Barrier(3)

    def work(seed):
        store = Store(tmp_path, cap=6 * COST)
        start.wait()
        for turn in range(15):
            tokens = TOKENS[: 20 * turn] + random_tokens(70, seed=seed)
            store.put(tokens)
            store.get(tokens)
        return store.notices.said

    with ThreadPoolExecutor(3) as pool:
        assert not any(pool.map(work, range(3)))
    assert len(Store(tmp_path).files()) <= 6


def test_the_work_of_a_call_does_not_grow_with_the_store(tmp_path, monkeypatch):
    def steps(home, pages):
        store, counted = Store(home, cap=(pages + 2) * COST), []
        store.put([1])
        with saved_index.open_index(store.folder) as index:
            for n in range(pages):
                index.add(n.to_bytes(20, "big"), store._root, "tiny", 0, COST)

        def counting(*arguments, **options):
            db = connect(*arguments, **options)
            db.set_progress_handler(lambda: counted.append(1), 1)
            return db

        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            store.put(TOKENS)
            assert store.get(TOKENS) == 200
        return len(counted)

    connect = sqlite3.connect
    assert steps(tmp_path / "large", 5000) < 1.1 * steps(tmp_path / "small", 50)


def test_a_kill_at_any_write_leaves_a_store_that_works_and_counts_its_files(tmp_path):
    def work():
        store.put(TOKENS[:70])
        store.put(TOKENS[:150])
        store.put(other)

    store, other = Store(tmp_path / "home", cap=4 * COST), random_tokens(128, seed=1)
    homes, restored = leftovers(tmp_path / "home", work, tmp_path), set()
    for home in homes:
        survivor = Store(home, cap=4 * COST)
        restored.add((survivor.get(TOKENS), survivor.get(other)))
        survivor.put(last := random_tokens(256, seed=2))
        assert survivor.get(last) == 256 and len(survivor.files()) == 4 and not survivor.notices.said
    assert {(0, 0), (64, 0), (70, 0), (150, 0), (128, 64), (128, 128)} <= restored


def test_the_key_follows_all_that_changes_the_arithmetic(container, glm_container, tmp_path, monkeypatch):
    def key(folder, **settings):
        opened = open_model(Settings(model=str(folder), **settings), Notices())
        return saved_key.kv_key(opened.store, opened.model)

    moved = copy(container, tmp_path)
    assert key(moved, threads=1) == key(container)
    keys = [key(container), key(container, float_inputs=True), key(glm_container)]
    keys.append(key(glm_container, dsa_topk=3))
    edit_json(moved / "config.json", rms_norm_eps=0.001)
    keys.append(key(moved))
    manifest = read_manifest(moved)
    manifest.checksums["outer.safetensors"] = ["0" * 16]
    (moved / "coli.json").write_bytes(manifest.encode())
    keys.append(key(moved))
    monkeypatch.setattr(saved_key, "REVISION", "other kernels")
    keys.append(key(moved))
    assert len(set(keys)) == len(keys)
