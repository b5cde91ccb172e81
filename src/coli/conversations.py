"""Conversations on disk. They are the user's data, so each is kept twice, with a checksum for every turn.

A file is JSON Lines: a head, then a line for each turn. The spare has the same lines backwards, so that
cutting both files, or damaging both at one offset, seldom hits the same line.
"""

import json
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import xxhash

from coli.checkpoint.files import scratch_name, sync_folder, write_atomically
from coli.errors import ColiError
from coli.progress import Progress

FORMAT_VERSION = 1
FOLDER = "conversations"
TYPED_LINES = "chat-history-v1"  # the line editor's own file
LOCK_SECONDS = 30.0
_ID = r"\d{8}-[0-9a-f]{8}"
_SUFFIXES = (".jsonl", ".spare.jsonl")
_SEE_THE_LIST = "`coli cache` lists the saved conversations."


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    reasoning: str = ""
    # Of a last answer that was cut off. Its text could tokenise differently, and end in half a character.
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


def _new_id() -> str:
    return f"{datetime.now():%Y%m%d}-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class Transcript:
    model: str
    revision: str  # of the weights: their tokenizer is the one that a cut-off answer's tokens are for
    system: str | None = None
    thinking: bool | None = None
    effort: str | None = None
    started: str = field(default_factory=lambda: datetime.now().isoformat())  # the template's date, for good
    saved: float = 0.0  # seconds since the epoch; grows with every save
    turns: tuple[Turn, ...] = ()
    id: str = field(default_factory=_new_id)

    def then(self, turn: Turn, replacing_last: bool = False) -> "Transcript":
        earlier = self.turns[:-1] if replacing_last else self.turns
        return replace(self, turns=(*(replace(old, prompt=[], tokens=[]) for old in earlier), turn))

    def anew(self) -> "Transcript":
        return Transcript(self.model, self.revision, self.system, self.thinking, self.effort)

    def forked(self) -> "Transcript":
        return replace(self, id=_new_id())

    @property
    def messages(self) -> list[dict[str, str]]:
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        for turn in self.turns:
            reasoning = {"reasoning_content": turn.reasoning} if turn.reasoning else {}
            messages.append({"role": "user", "content": turn.question})
            messages.append({"role": "assistant", "content": turn.answer, **reasoning})
        return messages


class Conversations:
    def __init__(self, home: Path, progress: Progress, writable: bool = True) -> None:
        self.folder, self._progress, self._writable = home / FOLDER, progress, writable
        self._own: set[tuple[str, float]] = set()  # the versions that this chat has read or written

    def files(self) -> dict[str, list[Path]]:
        """By id, with what a kill has left half written."""
        found: dict[str, list[Path]] = {}
        for path in sorted(self.folder.iterdir()) if self.folder.is_dir() else []:
            if match := re.fullmatch(rf"\.?({_ID})(\.spare)?\.jsonl(\.writing)?", path.name):
                found.setdefault(match[1], []).append(path)
        return found

    def latest(self, model: str, revision: str) -> Transcript | None:
        """Refuses if a later one can't be read, since that may be the one that is meant."""
        dates = {}
        for name in self.files():
            if copies := [path for path in self._paths(name) if path.exists()]:
                head = _first_head(copies[0]) or _head(_lines(self._contents(name))[0])
                if not head:
                    dates[name] = max(path.stat().st_mtime for path in copies)
                elif model == head["model"] or revision == head["revision"]:
                    dates[name] = head["saved"]
        return self.open(max(dates, key=dates.__getitem__)) if dates else None

    def open(self, name: str) -> Transcript:
        """Mends a copy from the other. If turns are lost from both, the files stay as they are."""
        if not re.fullmatch(_ID, name) or not any(path.exists() for path in self._paths(name)):
            raise ColiError(f"There is no conversation {name[:100]!r} in {self.folder}. {_SEE_THE_LIST}")
        transcript, lost, damaged = self.read(name)
        if lost:
            transcript = transcript.forked()
            self._progress.notice(
                f"Both copies of conversation {name} are damaged, and are left as they are. The "
                f"{len(transcript.turns)} turns before the damage go on as {transcript.id}."
            )
        elif self._writable and self._contents(name) != _encode(transcript):
            with suppress(OSError, NotImplementedError), self.locked():  # the next turn's save tries again
                transcript, lost, damaged = self.read(name)  # another chat may have been saving
                if not lost:
                    self._write(transcript)
                    if damaged:
                        self._progress.notice(
                            f"Conversation {name} was damaged, and is mended from its copy."
                        )
        self._own.add((transcript.id, transcript.saved))
        return transcript

    def read(self, name: str) -> tuple[Transcript, int, bool]:
        """What is whole, how many turns are lost after that, and whether any line was damaged."""
        whole, broken = _lines(self._contents(name))
        head, path = _head(whole), self._paths(name)[0]
        # A flipped bit can make a version too, so a broken line counts only when there is no other.
        if any(_is_newer(line) for line in (whole if head else [*whole, *broken])):
            raise ColiError(
                f"{path} is from a newer coli, so it is neither used nor changed. "
                "Upgrade coli, or choose another with --conversation."
            )
        if not head:
            raise ColiError(
                f"{path} and its spare are both damaged. They are text, so an editor shows what is left. "
                f"Choose another with --conversation: {_SEE_THE_LIST}"
            )
        # A kill between the two files leaves one a save behind, and `:more` may have changed a turn since.
        by_number = {
            line["turn"]: Turn(**{part.name: line[part.name] for part in fields(Turn)})
            for line in sorted(filter(_is_turn, whole), key=lambda line: line["saved"])
        }
        count = next(n for n in range(len(by_number) + 1) if n not in by_number)
        about = {key: head[key] for key in _HEAD}
        transcript = Transcript(**about, turns=tuple(by_number[n] for n in range(count)), id=name)
        return transcript, max(0, head["turns"] - count), bool(broken)

    def save(self, transcript: Transcript) -> Transcript:
        """Durably, or with a notice. If another chat has added to it, it goes on under a new id."""
        if not self._writable:
            return transcript
        transcript = replace(transcript, saved=max(time.time(), transcript.saved + 0.001))
        try:
            with self.locked():
                if self._changed_elsewhere(old := transcript.id):
                    transcript = transcript.forked()
                    self._progress.notice(
                        f"Conversation {old} has changed on disk, so this one goes on as {transcript.id}."
                    )
                self._own.add((transcript.id, transcript.saved))
                self._write(transcript)
        except (OSError, NotImplementedError) as error:  # the latter: a file system without locks
            self._progress.notice(
                f"This turn is not saved: can't write to {self.folder} "
                f"({getattr(error, 'strerror', None) or error}). The next turn tries again. "
                "COLI_HOME moves the folder, and --no-save ends this notice."
            )
        return transcript

    @contextmanager
    def locked(self) -> Iterator[None]:
        from filelock import FileLock

        if not self.folder.is_dir():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            sync_folder(self.folder.parent)
        with FileLock(self.folder / "lock", LOCK_SECONDS, mode=0o600):
            yield

    def _changed_elsewhere(self, name: str) -> bool:
        try:
            return any(self._contents(name)) and (name, self.read(name)[0].saved) not in self._own
        except ColiError:
            return True

    def _write(self, transcript: Transcript) -> None:
        for path, content in zip(self._paths(transcript.id), _encode(transcript), strict=True):
            scratch = path.with_name(scratch_name(path.name))
            try:
                scratch.touch(0o600)
                write_atomically(path, content)
            finally:
                scratch.unlink(missing_ok=True)
        sync_folder(self.folder)

    def _paths(self, name: str) -> list[Path]:
        return [self.folder / (name + suffix) for suffix in _SUFFIXES]

    def _contents(self, name: str) -> list[bytes]:
        contents = [b"", b""]
        for copy, path in enumerate(self._paths(name)):
            with suppress(OSError):  # the other copy may do
                contents[copy] = path.read_bytes()
        return contents


Line = dict[str, Any]
_HEAD: dict[str, Any] = {
    **{"model": str, "revision": str, "system": str | None, "thinking": bool | None, "effort": str | None},
    **{"started": str, "saved": float},
}
_TURN = {"turn": int, "saved": float, "question": str, "answer": str, "reasoning": str}


def _encode(transcript: Transcript) -> list[bytes]:
    about = {key: getattr(transcript, key) for key in _HEAD}
    lines = [{"format": FORMAT_VERSION, **about, "turns": len(transcript.turns)}]
    lines += [
        {"turn": n, **asdict(turn), "saved": transcript.saved} for n, turn in enumerate(transcript.turns)
    ]
    texts = [json.dumps({**line, "checksum": _checksum(line)}, ensure_ascii=False) + "\n" for line in lines]
    return ["".join(order).encode(errors="surrogatepass") for order in (texts, reversed(texts))]


def _checksum(line: Line) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(line, sort_keys=True).encode())


def _lines(contents: list[bytes]) -> tuple[list[Line], list[Line]]:
    """Those whose checksum is right, and what can be parsed of the others."""
    whole, broken = list[Line](), list[Line]()
    for text in dict.fromkeys(text for content in contents for text in content.split(b"\n") if text.strip()):
        line: Line = {}
        with suppress(ValueError, RecursionError):
            line = parsed if isinstance(parsed := json.loads(text), dict) else {}
        (whole if line.pop("checksum", None) == _checksum(line) else broken).append(line)
    return whole, broken


def _has(line: Line, kinds: dict[str, Any]) -> bool:
    return all(key in line and isinstance(line[key], kind) for key, kind in kinds.items())


def _is_turn(line: Line) -> bool:
    return _has(line, _TURN | {"prompt": list, "tokens": list})


def _is_newer(line: Line) -> bool:
    return _has(line, {"format": int}) and line["format"] > FORMAT_VERSION


def _head(lines: list[Line]) -> Line | None:
    heads = (line for line in lines if line.get("format") == 1 and _has(line, _HEAD | {"turns": int}))
    return max(heads, key=lambda line: line["saved"], default=None)


def _first_head(path: Path) -> Line | None:
    """Spares reading every conversation whole."""
    with suppress(OSError), path.open("rb") as file:
        return _head(_lines([file.readline()])[0])
    return None
