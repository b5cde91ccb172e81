"""Parts that several families share."""

import numpy as np

from coli.checkpoint.table import LayerTable, Role, Table, Tensor
from coli.kernels.attention import Attention
from coli.kernels.jit import IntRows, Rows
from coli.kernels.rowwise import rope_turns, rotate, softmax, top_k
from coli.models.batch import Batch
from coli.models.config import GroupedQueryConfig


class RotaryAttention:
    """Causal grouped-query attention, with rope on the two halves of each head."""

    def __init__(self, config: GroupedQueryConfig, scale: float, state_bytes: int) -> None:
        dim = config.head_dim
        self._attend = Attention(
            config.num_attention_heads, config.num_key_value_heads, dim, scale, state_bytes
        )
        powers = np.float64(config.rope_theta) ** (np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim))
        self._frequencies = np.reciprocal(powers.astype(np.float32))
        self.page_bytes = config.num_hidden_layers * self._attend.layer_bytes

    def __call__(self, layer: int, q: Rows, k: Rows, v: Rows, batch: Batch) -> Rows:
        if self not in batch.shared:
            batch.shared[self] = rope_turns(batch.positions, self._frequencies)
        rotate(q, batch.shared[self])
        rotate(k, batch.shared[self])
        return self._attend(q, k, v, batch.pages, layer * self._attend.layer_bytes)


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


def decoder_table(config: GroupedQueryConfig, layers: list[LayerTable]) -> Table:
    """The layers between an embedding and a final norm and head, under their usual names."""
    shape = config.vocab_size, config.hidden_size
    embedding = Tensor("model.embed_tokens.weight", shape, Role.VOCABULARY)
    outer = {
        "norm": Tensor("model.norm.weight", (config.hidden_size,), Role.VECTOR),
        "head": embedding if config.tie_word_embeddings else Tensor("lm_head.weight", shape, Role.VOCABULARY),
    }
    return Table(embedding, outer, layers)
