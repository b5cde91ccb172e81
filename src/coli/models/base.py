"""What a family provides, and the one forward pass that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from functools import partial
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from coli.checkpoint.table import LayerTable, Table
from coli.experts import Experts
from coli.kernels import selfcheck
from coli.kernels.activations import swiglu
from coli.kernels.jit import IntRows, Ints, Rows
from coli.memory.weights import Weights
from coli.models.batch import Batch
from coli.models.config import Config

C = TypeVar("C", bound=Config)
Residual = Any  # what passes from layer to layer is the family's own affair


class Routed(NamedTuple):
    h: Rows  # what the experts take: [rows, hidden]
    chosen: IntRows  # [rows, k], the likeliest first
    gates: Rows


class Model(ABC, Generic[C]):
    """A family knows no file, cache or bit width. `state_bytes` is the size of a value of its state."""

    config_class: type[C]
    activation = staticmethod(swiglu)
    dense_rows = 0  # if not 0, the most rows that go through a layer's dense weights together
    drafts = False  # whether the draft layer is loaded
    weights: Weights
    experts: Experts

    def __init__(self, config: C, state_bytes: int) -> None:
        self.config, self.state_bytes = config, state_bytes

    def kernel_checks(self) -> list[selfcheck.Check]:
        """Those of the kernels that the family uses, besides the matrices."""
        attention = partial(selfcheck.check_attention, self.state_bytes)
        return [selfcheck.check_rowwise, selfcheck.check_mixture, attention]

    def attach(self, weights: Weights, experts: Experts) -> None:
        """Until now the model could only be sized."""
        self.weights, self.experts = weights, experts

    def forward(self, batch: Batch) -> Generator[None, None, Rows]:
        """Run a batch, pausing after each layer. Returns the rows that `logits` takes."""
        x = self.embed(batch)
        for index in range(self.config.num_hidden_layers):
            x = self.layer(index, x, batch)
            yield
        hidden = self.finish(x)
        batch.commit()
        return hidden

    def look_ahead(self, index: int, x: Residual) -> None:
        """Guess the next layer's experts from the residual as it is now. A guess only starts reads."""
        if index + 1 >= self.config.num_hidden_layers:  # the draft layer has other inputs, if it runs at all
            return
        if self.experts.wants_guess(index + 1) and (w := self.weights.at_hand(index + 1)):
            self.experts.expect(index + 1, self.route(w, x).chosen)

    # A family whose table has a draft layer provides the next three.

    def with_draft_layer(self, table: LayerTable) -> Self:
        """A model like this one, not attached yet, whose pages have room for the draft layer's state."""
        raise NotImplementedError

    def note_for_drafts(self, batch: Batch, hidden: Rows, following: Ints) -> None:
        """Only write the draft layer's state, as `draft` would. It takes no attention and no experts."""
        raise NotImplementedError

    def draft(self, batch: Batch, hidden: Rows, following: Ints) -> Rows:
        """Rows whose `logits` guess the token after `following`. The batch gives only their places.

        For position t, `hidden` is what `forward` returned there, or `draft` at t - 1, and `following` is
        the token at t + 1. Neither the sequences nor the other layers' state change.
        """
        raise NotImplementedError

    @staticmethod
    @abstractmethod
    def tensors(config: C) -> Table: ...

    @property
    @abstractmethod
    def page_bytes(self) -> int:
        """The size of a page of attention state, for all layers."""

    @property
    def extra_row_bytes(self) -> int:
        """What a row keeps between layers, besides the residual."""
        return 0

    @abstractmethod
    def attention_products(self, keys: NDArray[np.float64]) -> NDArray[np.float64]:
        """For a forecast: the multiplications, in all layers, of queries that have so many keys each."""

    @abstractmethod
    def embed(self, batch: Batch) -> Residual: ...

    @abstractmethod
    def layer(self, index: int, x: Residual, batch: Batch) -> Residual: ...

    @abstractmethod
    def route(self, w: SimpleNamespace, x: Residual) -> Routed:
        """With the weights of a layer that has experts."""

    @abstractmethod
    def finish(self, x: Residual) -> Rows: ...

    @abstractmethod
    def logits(self, hidden: Rows) -> Rows:
        """[rows, hidden] to [rows, vocabulary]."""
