"""What the server and its engine say to each other: pickles, each after its length, on a private pipe."""

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coli.decoding.events import Event
from coli.dialects.ask import ApiError, Ask, Fields
from coli.dialects.reply import Accepted, PromptProgress
from coli.settings import Settings

LENGTH_BYTES = 8
SERVER_BYTES = 80_000_000  # of --ram go to the process that speaks HTTP


@dataclass(frozen=True)
class Start:
    settings: Settings
    defaults: Fields = field(default_factory=dict)  # for what a request leaves open
    switches: Fields = field(default_factory=dict)  # the same, of the chat template
    ram: int | None = None  # as the user gave it, for both processes


class Submit(NamedTuple):
    id: int
    ask: Ask


class Cancel(NamedTuple):
    id: int


class Watch(NamedTuple):
    """Whether anybody looks at the map."""

    wanted: bool


class Ready(NamedTuple):
    slots: int
    about: Fields


class LoadFailed(NamedTuple):
    message: str


class Figures(NamedTuple):
    values: Fields


class Started:
    """The request has left the queue."""


class Said(NamedTuple):
    choice: int
    event: Event
    spellings: dict[int, bytes]


Update = Accepted | Started | PromptProgress | Said | ApiError
Updates = list[tuple[int, Update]]  # each with its request's id


def packed(message: object) -> bytes:
    content = pickle.dumps(message)
    return len(content).to_bytes(LENGTH_BYTES) + content


def unpacked(content: bytes) -> Any:
    return pickle.loads(content)
