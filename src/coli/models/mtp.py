"""The usual MTP head: one more layer with KV pages of its own, which runs again for each draft token.

For position t, it takes the token at t + 1, and what the model gave at t or itself at t - 1.
"""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from coli.compute.cpu.jit import Bytes, Rows
from coli.compute.graph.builder import Graph, Tensor
from coli.compute.graph.ops.rowwise import concat
from coli.models.base import C, DraftRequest, Model, Rowspan, Traced, by_depth
from coli.models.weights import Layer


class MtpModel(Model[C]):
    _head_offset: int | None = None  # of the head's KV, which ends a page

    @abstractmethod
    def mtp_kv(self, w: Layer, x: Tensor) -> None:
        """No more of the head's layer than writes its KV."""

    def mtp_layer(self, w: Layer, x: Tensor) -> Tensor:
        out: Tensor = self.layer(w, x)
        return out

    def mtp_embedded(self, graph: Graph) -> Tensor:
        return self.embedded(graph)

    def join(self, w: Layer) -> Tensor:
        hidden, embedded = w.graph.input(self.config.hidden_size), self.mtp_embedded(w.graph)
        halves = self.norm(embedded, w.embedding_norm), self.norm(hidden, w.hidden_norm)
        joined: Tensor = w.join(concat(*halves))
        return joined

    def mtp_graphs(self) -> dict[str, Traced]:
        def write_kv(graph: Graph) -> None:
            self._head_offset = graph.state.page_bytes
            self.mtp_kv(w := self.mtp_weights(graph), self.join(w))

        def draft(graph: Graph) -> Tensor:
            return self.norm(self.mtp_layer(w := self.mtp_weights(graph), self.join(w)), w.final_norm)

        return {"write KV": write_kv, "draft": draft}

    def erase_others(self, page: Bytes, positions: range) -> None:
        """The head's last row would give away the next token: after a system message, the user's first."""
        super().erase_others(page, positions)
        if self._head_offset is not None:
            super().erase_others(shorter := page.copy(), positions[:-1])
            page[self._head_offset :] = shorter[self._head_offset :]

    def write_mtp_kv(self, following: list[Rowspan], hidden: Rows) -> None:
        self.run("write KV", following, hidden)

    def propose(self, drafts: list[DraftRequest]) -> Iterator[Rows]:
        hidden = np.stack([draft.hidden for draft in drafts])
        for depth, going in by_depth(drafts):
            spans = [
                (each.sequence, len(each.sequence.tokens) - 1 + depth, [each.tokens[depth]]) for each in going
            ]
            hidden = self.run("draft", spans, hidden[: len(going)])
            yield self.logits(hidden)
