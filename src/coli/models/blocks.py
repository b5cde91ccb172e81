"""Parts that several families share."""

import numpy as np

from coli.checkpoint.table import LayerTable, Role, Table, Tensor
from coli.kernels.attention import Attention
from coli.kernels.gates import gated, share_out, sigmoid
from coli.kernels.jit import Floats, IntRows, Rows
from coli.kernels.matmul import Matrix
from coli.kernels.rowwise import rope_turns, rotate, softmax, top_k
from coli.models.batch import Batch
from coli.models.config import DecoderConfig, GroupedQueryConfig


class Rope:
    def __init__(self, dim: int, base: float) -> None:
        powers = np.float64(base) ** (np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim))
        self._frequencies = np.reciprocal(powers.astype(np.float32))

    def turns(self, batch: Batch) -> Rows:
        if self not in batch.shared:
            batch.shared[self] = rope_turns(batch.positions, self._frequencies)
        turns: Rows = batch.shared[self]
        return turns

    def adjacent(self, x: Rows, batch: Batch, rows: slice) -> Rows:
        """Rotate neighbouring values of x [rows, ..., dim]. The pairs end up in two halves, in keys and
        queries alike, which leaves their products as they are."""
        halves = np.ascontiguousarray(np.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1))
        rotate(halves.reshape(len(x), -1), self.turns(batch)[rows])
        return halves


class RotaryAttention:
    """Causal grouped-query attention, with rope on the two halves of each head."""

    def __init__(self, config: GroupedQueryConfig, scale: float, state_bytes: int) -> None:
        heads = config.num_attention_heads, config.num_key_value_heads
        self._attend = Attention(*heads, config.head_dim, scale, state_bytes)
        self._rope = Rope(config.head_dim, config.rope_theta)
        self.page_bytes = config.num_hidden_layers * self._attend.layer_bytes
        self.products = 2 * config.num_hidden_layers * heads[0] * config.head_dim  # for a query and a key

    def __call__(self, layer: int, q: Rows, k: Rows, v: Rows, batch: Batch) -> Rows:
        turns = self._rope.turns(batch)
        rotate(q, turns)
        rotate(k, turns)
        return self._attend(q, k, v, batch.pages, layer * self._attend.layer_bytes)


def mlp(x: Rows, gate: Matrix, up: Matrix, down: Matrix) -> Rows:
    return down(gated(gate(x), up(x)))


def sigmoid_router(
    logits: Rows, bias: Floats, k: int, renormalise: bool, scale: float
) -> tuple[IntRows, Rows]:
    """k experts and their gates, [rows, k] each. The bias sways the choice, but not the gates."""
    scores = sigmoid(logits)
    chosen, _ = top_k(scores + bias, k)
    gates = np.take_along_axis(scores, chosen, axis=1)
    if not renormalise:
        return chosen, gates * np.float32(scale)
    share_out(gates, scale)
    return chosen, gates


def softmax_router(logits: Rows, k: int, renormalise: bool) -> tuple[IntRows, Rows]:
    """The k likeliest experts and their gates, [rows, k] each."""
    if not renormalise:
        return top_k(softmax(logits), k)
    chosen, best = top_k(logits, k)
    return chosen, softmax(best)


def attention_tensors(config: GroupedQueryConfig, prefix: str) -> dict[str, Tensor]:
    """A pre-norm layer's two norms and four projections, under their usual names."""
    hidden = config.hidden_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    return {
        "input_norm": Tensor(f"{prefix}.input_layernorm.weight", (hidden,), Role.VECTOR),
        "q": Tensor(f"{prefix}.self_attn.q_proj.weight", (queries, hidden), Role.DENSE),
        "k": Tensor(f"{prefix}.self_attn.k_proj.weight", (keys, hidden), Role.DENSE),
        "v": Tensor(f"{prefix}.self_attn.v_proj.weight", (keys, hidden), Role.DENSE),
        "o": Tensor(f"{prefix}.self_attn.o_proj.weight", (hidden, queries), Role.DENSE),
        "post_attention_norm": Tensor(f"{prefix}.post_attention_layernorm.weight", (hidden,), Role.VECTOR),
    }


def decoder_table(config: DecoderConfig, layers: list[LayerTable], draft: LayerTable | None = None) -> Table:
    """The layers between an embedding and a final norm and head, under their usual names."""
    shape = config.vocab_size, config.hidden_size
    embedding = Tensor("model.embed_tokens.weight", shape, Role.FRAGILE)
    outer = {
        "norm": Tensor("model.norm.weight", (config.hidden_size,), Role.VECTOR),
        "head": embedding if config.tie_word_embeddings else Tensor("lm_head.weight", shape, Role.FRAGILE),
    }
    return Table(embedding, outer, layers, draft)
