"""Which node computes which expert. It sees only integers and speeds."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from coli.devices.speeds import Rates

BYTES_OF_A_VALUE = 12  # of a row, on the network: a float there, and a sum back
GIGABIT = 125e6  # bytes a second
# A worker within this round trip counts as near as the driver: one that was asked for is used.
NEAR_SECONDS = 0.01
_CALL_SECONDS = 100e-6  # for each expert, however small
_GUESSED_PART = 0.5  # of a read, that is left once a guess has begun it
_AWAY = 1.25  # a miss goes to the cache that has room for it, unless another node is so much quicker
_LEARNING, _FORGETTING, _OUTLIER = 0.1, 0.001, 4.0


class Facts(NamedTuple):
    """What a node says of itself. The lists are by layer."""

    disk: float  # bytes a second
    rates: Rates
    room: list[int]  # for experts, in RAM and on GPUs
    lacking: list[frozenset[int]]
    cached: Sequence[Container[int]]
    most_rows: int = 0  # of one call
    budget: int = 0


class NotHeld(LookupError):
    """Its argument is an expert that no node has on its disk."""


@dataclass(eq=False)
class Station:
    """A node, as placement sees it."""

    facts: Facts
    trip_seconds: float = 0.0
    disk_pace: float = 1.0  # the time that it takes lately, over what its measured speeds say
    cpu_pace: float = 1.0
    guessed: tuple[int, Container[int]] = (-1, ())  # a layer, and what it was told to expect there
    cached: list[Container[int]] = field(init=False)
    homes: list[set[int]] = field(init=False)  # the experts that its cache is meant for

    def __post_init__(self) -> None:
        self.cached, self.homes = list(self.facts.cached), [set() for _ in self.facts.cached]

    def learn(self, load: "Load", seconds: float, arithmetic_seconds: float) -> None:
        """From how long it took over a load."""

        def step(ratio: float) -> float:
            return float(min(max(ratio, 1 / _OUTLIER), _OUTLIER) ** _LEARNING)

        self.cpu_pace *= step((arithmetic_seconds + _CALL_SECONDS * len(load.experts)) / load.cpu)
        if load.disk > load.cpu:
            self.disk_pace *= step(seconds / load.seconds)


@dataclass
class Load:
    """A node's part in one layer. Its disk and its cores work at the same time."""

    experts: list[int] = field(default_factory=list)
    disk: float = 0.0
    cpu: float = 0.0
    seconds: float = 0.0

    def plus(self, reading: float, computing: float) -> float:
        return max(self.seconds, self.cpu + computing, self.disk + reading + computing if reading else 0)


S = TypeVar("S", bound=Station)


def place(stations: Sequence[S], layer: int, size: int, rows: Mapping[int, int]) -> dict[S, Load]:
    """Give each expert to the node that would have it done first. `rows` counts who chose each."""
    loads, busiest = {station: Load() for station in stations}, 0.0
    for station in stations:  # or one that was slow once would get no work to show otherwise
        station.disk_pace **= 1 - _FORGETTING
        station.cpu_pace **= 1 - _FORGETTING
    holders = {expert: [s for s in stations if expert not in s.facts.lacking[layer]] for expert in rows}

    def freedom(expert: int) -> tuple[int, int]:
        """Those with the least choice go first, and the others fill in round them."""
        return sum(expert in s.cached[layer] for s in holders[expert]) or len(holders[expert]), -rows[expert]

    for expert in sorted(rows, key=freedom):
        offers = []
        for number, station in enumerate(holders[expert]):
            reading, computing = _costs(station, layer, expert, size, rows[expert])
            load, away = loads[station], bool(reading) and expert not in station.homes[layer]
            done = load.plus(reading, computing) + max(0, station.trip_seconds - NEAR_SECONDS)
            rank = max(busiest, done * (_AWAY if away else 1)), bool(reading), away, done
            offers.append((rank, number, reading, computing))
        if not offers:
            raise NotHeld(expert)
        (*_, done), number, reading, computing = min(offers)
        load, busiest = loads[holders[expert][number]], max(busiest, done)
        load.experts.append(expert)
        load.seconds = load.plus(reading, computing)
        load.disk, load.cpu = load.disk + reading, load.cpu + computing
    return {station: load for station, load in loads.items() if load.experts}


def _costs(station: Station, layer: int, expert: int, size: int, rows: int) -> tuple[float, float]:
    """The seconds of its disk, and of its cores."""
    facts, (guessed_layer, guessed) = station.facts, station.guessed
    computing = station.cpu_pace * (
        _CALL_SECONDS + size * max(1 / facts.rates.read, rows / facts.rates.multiply)
    )
    if expert in station.cached[layer]:
        return 0, computing
    part = _GUESSED_PART if guessed_layer == layer and expert in guessed else 1
    return part * station.disk_pace * (_CALL_SECONDS + size / facts.disk), computing


def deal_homes(stations: Sequence[Station], usage: Iterable[Sequence[float]]) -> None:
    """Give each expert one home: where it is cached, or else so that each cache gets hot ones by its size."""
    for layer, use in enumerate(usage):
        homes = {station: set[int]() for station in stations}
        roomy = [station for station in stations if station.facts.room[layer]]

        def fill(station: Station, layer: int = layer, homes: dict[Station, set[int]] = homes) -> float:
            return (len(homes[station]) + 1) / station.facts.room[layer]

        choices = []
        for expert in np.argsort(np.negative(use), kind="stable").tolist():
            if holders := [station for station in roomy if expert not in station.facts.lacking[layer]]:
                choices.append((expert, [s for s in holders if expert in s.cached[layer]], holders))
        for expert, caching, holders in sorted(choices, key=lambda choice: not choice[1]):
            homes[min(caching or holders, key=fill)].add(expert)
        for station in stations:
            station.homes[layer] = homes[station]
