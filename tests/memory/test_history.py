import errno
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, Notices

from coli import ColiError
from coli.memory.learning import history as module
from coli.memory.learning import usage_file
from coli.memory.learning.history import FORMAT_VERSION, HALF_LIFE, History

EXPERTS = [0, 3, 2]
USED, NOTHING = [[], [4, 0, 2], [0, 6]], [[], [0, 0, 0], [0, 0]]
LINES = "-1 3 3\n-2 1 77\n1 0 4\n1 2 2\n2 1 6\n3 200 9\n"


@pytest.fixture
def notices():
    return Notices()


@pytest.fixture
def start(tmp_path, notices):
    (tmp_path / "model").mkdir()

    def open_history(mode="learn", pin=None, revision="org/model@1"):
        return History.open(tmp_path / "home", revision, EXPERTS, mode, pin, tmp_path / "model", notices)

    return open_history


def rounded(history):
    return [[round(count) for count in layer] for layer in history.usage]


def test_use_is_kept_privately_and_for_its_model_alone(start, notices):
    (history := start()).save(USED)
    history.save(USED)
    assert rounded(start()) == [[], [8, 0, 4], [0, 12]]
    assert rounded(start(revision="../other\udc80")) == NOTHING
    assert history.path.stat().st_mode & 0o777 == 0o600 and not notices.said


@pytest.mark.parametrize(("mode", "seen"), [("frozen", USED), ("off", NOTHING)])
def test_other_modes_change_nothing(start, mode, seen):
    start().save(USED)
    (history := start(mode)).save(USED)
    assert rounded(history) == seen and rounded(start()) == USED


def test_old_use_fades_however_much_there_was(start):
    start().save([[], [1e12, 0, 0], [0, 0]])
    before = start().usage[1][0]
    start().save([[], [0, 2 * 3 * HALF_LIFE, 0], [0, 0]])
    old, new, _ = start().usage[1]
    assert old == pytest.approx(before / 4) and new > old


def test_two_processes_lose_none_of_each_others_counts(start, tmp_path):
    script = f"""
import sys
from pathlib import Path
from coli.memory.learning import history
history.HALF_LIFE, history.LOCK_SECONDS = 1e9, 60
home = Path(sys.argv[1])
one = history.History.open(home, "org/model@1", {EXPERTS}, "learn", None, home, None)
print(flush=True)
input()
for _ in range(20):
    one.save({USED})
"""
    command, pipe = [sys.executable, "-c", script, tmp_path / "home"], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as first,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as second,
    ):
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            process.stdin.write(b"\n")
    assert rounded(start()) == [[], [160, 0, 80], [0, 240]]


def test_a_held_lock_only_postpones_saving(start, notices, monkeypatch):
    monkeypatch.setattr(module, "LOCK_SECONDS", 0)
    (history := start()).path.parent.mkdir(parents=True)
    with FileLock(history.path.with_suffix(".lock")):
        history.save(USED)
    assert rounded(start()) == NOTHING
    history.save(NOTHING)
    assert rounded(start()) == USED and not notices.said


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00",
        b"[]",
        b'{"format": 1, "imported": [], "usage": [[], [1, 2',
        b'{"format": 1, "imported": [], "usage": [[1], [1, 2, 3]]}',
        b'{"format": 1, "imported": [], "usage": [[], [1, NaN, 3], [1, 2]]}',
        b'{"format": 1, "imported": [], "usage": [[], [1, -2, 3], [1, "2"]]}',
        b'{"format": 1, "imported": [[]], "usage": [[], [1, 2, 3], [1, 2]]}',
    ],
)
def test_a_damaged_file_is_replaced_after_one_notice(start, notices, content):
    (history := start()).save(USED)
    history.path.write_bytes(content)
    history = start()
    assert rounded(history) == NOTHING
    history.save(USED)
    assert rounded(start()) == USED and len(notices.said) == 1 and "starts anew" in notices


def test_a_newer_format_is_never_overwritten(start, notices):
    (early := start()).save(USED)
    early.path.write_text(newer := json.dumps({"format": FORMAT_VERSION + 1}))
    for history in (early, start()):
        history.save(USED)
    assert early.path.read_text() == newer and "newer coli" in notices


def test_a_full_disk_costs_one_notice_and_keeps_the_old_file(start, notices, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (history := start()).save(USED)
    monkeypatch.setattr(os, "fsync", full)
    history.save(USED)
    history.save(USED)
    assert len(notices.said) == 1 and "No space left" in notices and rounded(start()) == USED
    assert not list(history.path.parent.glob(".*"))


def test_a_home_that_cannot_be_made(start, notices, tmp_path):
    (tmp_path / "home").touch()
    start().save(USED)
    assert len(notices.said) == 1 and "COLI_HOME" in notices


def test_colibris_usage_is_imported_once_for_each_content(start, tmp_path):
    (path := tmp_path / "model" / ".coli_usage").write_text(LINES)
    assert rounded(start("frozen")) == USED and rounded(start("off")) == NOTHING
    for history in [start(), start()]:
        history.save([[], [0, 1, 0], [0, 0]])
    assert rounded(start()) == [[], [4, 2, 2], [0, 6]]
    path.write_text("2 0 5")
    assert rounded(start()) == [[], [4, 2, 2], [5, 6]]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", " \n\n"])
def test_usage_files_however_they_were_saved(start, tmp_path, encoding, newline):
    (pin := tmp_path / "pin").write_bytes(
        LINES.replace("\n", newline).replace("1 0", "1\t0").encode(encoding)
    )
    assert start("off", pin).usage == USED


def test_pinned_experts_come_before_learned_ones(start, tmp_path):
    start().save([[], [900, 300, 0], [0, 6]])
    (pin := tmp_path / "pin").write_text("1 2 1")
    (history := start(pin=pin)).save(USED)
    assert np.argsort(history.usage[1]).tolist() == [1, 0, 2] and rounded(history)[2] == [0, 6]
    assert np.argmax(start().usage[1]) == 0


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("1 0 4\n\n1 2", "Line 3 .* not `layer expert count`"),
        ("1 0 -4", "Line 1 .* not `layer expert count`"),
        ("1 3 4", "Line 1 .* expert 3 of layer 1"),
        ("0 0 4", "expert 0 of layer 0"),
        ("4 0 4", "expert 0 of layer 4"),
        ("1 0 4\n" * 20, "over the limit of 100 B"),
    ],
)
def test_a_bad_usage_file_stops_only_a_user_who_named_it(
    start, notices, tmp_path, monkeypatch, text, complaint
):
    monkeypatch.setattr(usage_file, "MAX_USAGE_BYTES", 100)
    (path := tmp_path / "model" / ".coli_usage").write_text(text)
    assert rounded(start()) == NOTHING and "is ignored" in notices
    with pytest.raises(ColiError, match=f"{complaint}.*--pin"):
        start("off", path)


def test_a_missing_or_empty_pin_file(start, tmp_path):
    with pytest.raises(ColiError, match=r"is missing.*--pin"):
        start(pin=(pin := tmp_path / "pin"))
    pin.write_text("-1 3 3\n")
    with pytest.raises(ColiError, match="counts no use"):
        start(pin=pin)


@given(
    st.integers(0, len(LINES)), st.binary(max_size=6) | st.text("0123 -\n.e²٣", max_size=6).map(str.encode)
)
def test_any_usage_file_is_read_or_refused(home, place, inserted):
    (path := home / "fuzzed").write_bytes(LINES.encode()[:place] + inserted + LINES.encode()[place:])
    try:
        usage = usage_file.read_usage(path, EXPERTS, "Mend it.")
    except ColiError as error:
        assert "Line " in str(error)
    else:
        assert list(map(len, usage)) == EXPERTS and min(usage[1] + usage[2]) >= 0


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_history_opens(start, tmp_path, notices, version):
    shutil.copytree(ROOT / "tests" / "released" / f"history-{version}", tmp_path / "home")
    (tmp_path / "model" / ".coli_usage").write_text(LINES)  # which it has counted already
    assert rounded(start()) == [[], [4, 7, 2], [1, 6]] and not notices.said
