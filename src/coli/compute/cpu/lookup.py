"""Looking rows up in a table on disk: the tokens that choose them, and the exits."""

import numpy as np

from coli.compute.cpu.history import History, earlier
from coli.compute.cpu.intrinsics import view
from coli.compute.cpu.jit import IntRows, Rows
from coli.compute.cpu.operation import EXIT, operation
from coli.compute.cpu.paging import POSITION, TOKEN

NO_TOKEN = -1  # before a sequence's start


@operation()
def own_token(slots: IntRows, out: IntRows) -> None:
    for row in range(len(out)):
        out[row, 0] = slots[row, TOKEN]


@operation()
def recent_tokens(history: History, out: IntRows) -> None:
    """Each row's token, and then ever earlier ones."""
    for row in range(len(out)):
        for age in range(out.shape[1]):
            begun = age <= history.slots[row, POSITION]
            out[row, age] = view(earlier(history, row, age), 1, np.int64)[0] if begun else NO_TOKEN


@operation()
def request_rows(tokens: IntRows, places: IntRows) -> int:
    """Whoever runs the tape starts the reads, and notes where it will have each row."""
    return EXIT


@operation()
def take_rows(places: IntRows, out: Rows) -> int:
    return EXIT
