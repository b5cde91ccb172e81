"""Many answers for one reader, who wants only how each ends."""

from collections.abc import Generator, Iterator
from typing import TypeVar

from coli.chat.answer import Answer
from coli.decoding.batcher import Batcher, PassFailed
from coli.decoding.events import Done
from coli.errors import ColiError

Key = TypeVar("Key")


def outcomes(
    batcher: Batcher, answers: Iterator[tuple[Key, Answer | ColiError]]
) -> Generator[tuple[Key, Done | ColiError], None, None]:
    """In the order in which they end. It takes an answer only when there is a slot for it."""
    running: dict[Answer, Key] = {}
    try:
        while True:
            while len(running) < batcher.slots and (entry := next(answers, None)):
                key, answer = entry
                if isinstance(answer, ColiError):
                    yield key, answer
                else:
                    running[answer] = key
                    answer.begin()
            if not running:
                return
            batcher.wait(lambda: any(answer.has_news() for answer in running))
            for answer in list(running):
                if outcome := outcome_of(answer):
                    yield running.pop(answer), outcome
    finally:
        for answer in running:
            answer.close()


def outcome_of(answer: Answer) -> Done | ColiError | None:
    try:
        return next((event for event in answer.news() if isinstance(event, Done)), None)
    except PassFailed:
        raise
    except ColiError as error:
        return error
