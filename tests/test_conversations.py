"""Saved conversations outlast kills, damage, other chats and other versions."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import xxhash
from killing import leftovers
from support import ROOT, Notices, contents

from coli import ColiError, conversations
from coli.conversations import Conversations, Transcript, Turn

TURNS = Turn("为什么?\r\n\u2028", 'a\n"b"\x1b', "hm"), Turn("more", "cut", "", [1, 2], [3])


@pytest.fixture
def notices():
    return Notices()


@pytest.fixture
def store(tmp_path, notices):
    return Conversations(tmp_path / "home", notices)


@pytest.fixture
def saved(store):
    return store.save(Transcript("tiny", "r1", "Be brief.", True, "high", turns=TURNS))


def copies(store, transcript):
    return store.files()[transcript.id]


def test_the_latest_of_a_model_comes_back_as_it_was_saved(store, saved):
    later = store.save(Transcript("tiny", "r1", turns=TURNS[:1]))
    store.save(Transcript("other", "r2", turns=TURNS[:1]))
    os.utime(copies(store, later)[0], (0, 0))
    assert store.latest("moved", "r1") == store.latest("tiny", "updated") == later
    assert store.open(saved.id) == saved and store.latest("third", "r3") is None
    assert not any(path.stat().st_mode & 0o77 for path in [store.folder, *store.folder.iterdir()])


def test_no_flipped_or_cut_byte_of_a_file_loses_a_turn(store, saved):
    for path in copies(store, saved):
        whole = path.read_bytes()
        for offset in range(len(whole)):
            flipped = whole[:offset] + bytes([whole[offset] ^ 1 << offset % 8]) + whole[offset + 1 :]
            for content in (flipped, whole[:offset]) if offset % 9 == 0 else (flipped,):
                with path.open("r+b") as file:
                    file.truncate(file.write(content))
                assert store.read(saved.id)[:2] == (saved, 0)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    "damage",
    [
        lambda a, b: (a.replace(b'"format": 1', b'"format": 3'), b),
        lambda a, b: (a[:-20], b[:-20]),
        lambda a, b: (b"!" + a[1:], b"!" + b[1:]),
    ],
)
def test_opening_mends_each_copy_from_the_other(store, saved, notices, damage):
    before, paths = contents(store.folder), copies(store, saved)
    for path, content in zip(paths, damage(*(path.read_bytes() for path in paths)), strict=True):
        path.write_bytes(content)
    assert store.latest("tiny", "r1") == saved and contents(store.folder) == before and "mended" in notices


def test_a_lost_file_and_an_editors_line_ends_do_no_harm(store, saved):
    before, (main, spare) = contents(store.folder), copies(store, saved)
    spare.write_bytes(b"\xef\xbb\xbf" + spare.read_bytes().replace(b"\n", b"\r\n\r\n"))
    main.unlink()
    assert store.latest("tiny", "r1") == saved and contents(store.folder) == before


def test_what_is_beyond_mending_is_left_as_it_is(store, saved, notices):
    for path in copies(store, saved):
        path.write_bytes(path.read_bytes().replace(b"cut", b"cat"))
    before = contents(store.folder)
    rest = store.save(store.open(saved.id))
    assert rest.turns == TURNS[:1] and rest.id in notices and contents(store.folder).items() > before.items()
    for path in copies(store, rest):
        path.write_bytes(b"\xff")
    with pytest.raises(ColiError, match="both damaged"):
        store.open(rest.id)


def test_a_newer_format_is_refused_untouched(store, saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(conversations, "FORMAT_VERSION", 2)
        Conversations(store.folder.parent, Notices())._write(saved)
    before = contents(store.folder)
    with pytest.raises(ColiError, match="newer coli"):
        store.latest("tiny", "r1")
    assert contents(store.folder) == before
    assert store.save(saved.then(TURNS[0])).id != saved.id and contents(store.folder).items() > before.items()


def test_two_chats_on_one_conversation_keep_both_their_turns(store, saved, notices):
    other = Conversations(store.folder.parent, Notices())
    theirs = other.save(other.open(saved.id).then(Turn("theirs", "1")))
    ours = store.save(saved.then(Turn("ours", "2")))
    theirs = other.save(theirs.then(Turn("again", "3")))
    assert theirs.id == saved.id and ours.id in notices
    assert [turn.question for turn in store.open(theirs.id).turns[2:]] == ["theirs", "again"]
    assert [turn.question for turn in store.open(ours.id).turns[1:]] == ["more", "ours"]


def test_a_kill_at_any_write_leaves_the_last_turn_or_the_new_one(store, saved, tmp_path):
    longer = saved.then(replace(TURNS[1], answer="cut no more", prompt=[], tokens=[]), replacing_last=True)
    homes = leftovers(store.folder.parent, lambda: store.save(longer), tmp_path)
    found = [Conversations(home, Notices()).latest("tiny", "r1").turns for home in homes]
    assert len(homes) > 5 and set(map(repr, found)) == {repr(TURNS), repr(longer.turns)}


def test_a_turn_that_cannot_be_saved_is_saved_with_the_next(store, notices):
    store.folder.parent.touch()
    first = store.save(Transcript("tiny", "r1", turns=TURNS[:1]))
    store.folder.parent.unlink()
    assert "not saved" in notices and store.open(store.save(first.then(TURNS[1])).id).turns == TURNS


@pytest.mark.parametrize("name", ["", "../lock", "20260101-00000000", "x" * 10_000])
def test_an_unknown_id_is_refused(store, saved, name):
    with pytest.raises(ColiError, match=r"no conversation .*coli cache"):
        store.open(name)


def test_format_1_still_opens(tmp_path, notices):
    home = shutil.copytree(ROOT / "tests/released/conversation-1", tmp_path / "home")
    transcript = Conversations(home, notices).latest("tiny", "r1")
    assert (transcript.turns, transcript.system, transcript.effort) == (TURNS, "Be brief.", "high")
    assert transcript.started == "2026-01-02T03:04:05" and not notices.said
    assert transcript.id == "20260102-9f3c01ab" and transcript.thinking is True


def test_the_files_are_as_the_manual_describes_them(store, saved):
    main, spare = (path.read_bytes().splitlines() for path in copies(store, saved))
    head, *turns = lines = [json.loads(line) for line in main]
    assert spare == main[::-1] and (head["format"], head["model"]) == (1, "tiny")
    assert [turn["question"] for turn in turns] == [turn.question for turn in TURNS]
    for line in lines:
        assert line.pop("checksum") == xxhash.xxh3_64_hexdigest(json.dumps(line, sort_keys=True).encode())
