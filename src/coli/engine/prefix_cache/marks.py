"""Where a request leaves snapshots of its recurrent state, and which of them are evicted last."""

from enum import IntEnum
from typing import NamedTuple

from coli.text.turns import Turns

WORTH_A_SNAPSHOT = 32  # tokens that it spares each later request
_LEAST_GAP, _PARTS = 256, 4  # of a long history, which gets snapshots between its parts


class Priority(IntEnum):
    SPARE = 0  # only an edit or a retry would start there
    NEW = 1  # nobody has come back for it yet, and after a side request nobody does
    CURRENT = 2  # a conversation that has gone on needs it for its next turn


Marks = dict[int, Priority]  # by length


class Interest(NamedTuple):
    """What a request has to say of the snapshots along its prompt, whether they exist or not."""

    needed: Marks
    welcome: Marks  # where there is room, the best first
    superseded: set[int]


def interest_in(turns: Turns | None, prompt_end: int, have: int, fork: int) -> Interest:
    """It starts with `have` tokens, and leaves the tokens of earlier requests after `fork`.

    A prompt without turns needs a snapshot at `prompt_end`, unless that is 0.
    """
    needed = _needed(turns) if turns else {prompt_end: Priority.NEW}
    in_tool_loop, last_turn = (turns.in_tool_loop, turns.earlier[-1:]) if turns else (False, [])
    likely = [fork, *last_turn]
    if in_tool_loop:  # a fork in its last answer won't recur, but one where old results are cleared will
        likely = [fork for turn in last_turn if fork < turn]
    welcome = Marks()
    for length in likely:
        if length >= have + WORTH_A_SNAPSHOT and not any(
            0 <= length - other < WORTH_A_SNAPSHOT for other in (*needed, *welcome)
        ):
            welcome[length] = Priority.NEW
    if not (turns and turns.earlier):
        return Interest(needed, welcome, set())
    for length in _spread(turns.earlier, max(have, turns.system), turns.earlier[-1]):
        welcome.setdefault(length, Priority.SPARE)
    # A user's message supersedes nothing: it may be a side request's, and the tool loop may go on after it.
    passed = {n for n in (have, turns.earlier[-1]) if in_tool_loop and 0 < turns.earlier[0] <= n <= have}
    return Interest(needed, welcome, passed - needed.keys())


def priority_of_end(turns: Turns | None, length: int, cut_off: bool) -> Priority:
    """Of the snapshot after so many tokens, where a request has ended. One that was cut off may go on."""
    if not turns or length < turns.latest:
        return Priority.NEW
    is_useful = (cut_off or turns.answer_returns) and length >= turns.latest + WORTH_A_SNAPSHOT
    return Priority.NEW if is_useful else Priority.SPARE


def _needed(turns: Turns) -> Marks:
    lengths = [turns.system] * (turns.system >= WORTH_A_SNAPSHOT) + [turns.lasting, turns.latest]
    return dict.fromkeys(
        sorted(n for n in lengths if n > 0), Priority.CURRENT if turns.earlier else Priority.NEW
    )


def _spread(turns: list[int], start: int, stop: int) -> list[int]:
    """A few, at about even distances between the two."""
    gap, chosen = max(_LEAST_GAP, (stop - start) // _PARTS), [start]
    for turn in turns:
        if chosen[-1] + gap <= turn <= stop - gap // 2:
            chosen.append(turn)
    return chosen[1:]
