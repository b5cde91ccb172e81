"""The usual decoder: pre-norm layers of grouped-query attention with rope, and experts or an MLP."""

from functools import cached_property
from typing import TypeVar

from coli.compute.graph.builder import Tensor
from coli.compute.graph.ops.attention import attention
from coli.models.base import Model, Routing
from coli.models.config import GroupedQueryConfig
from coli.models.layers import Rope, mlp, softmax_router
from coli.models.weights import Layer

C = TypeVar("C", bound=GroupedQueryConfig)


class GroupedQueryModel(Model[C]):
    @cached_property
    def rope(self) -> Rope:
        return Rope(self.config.head_dim, self.config.rope_theta)

    def layer(self, w: Layer, x: Tensor) -> Tensor:  # x: [hidden]
        x = x + self.attention(w, self.norm(x, w.input_norm))
        if "router" not in w:
            return x + mlp(w, self.norm(x, w.post_attention_norm), self.activation())
        return x + self.moe(w, x)

    def attention(self, w: Layer, h: Tensor, scale: float | None = None) -> Tensor:
        q, k, v = (each.reshape(-1, self.config.head_dim) for each in self.project_qkv(w, h))
        out: Tensor = w.o(attention(w.name, self.rope(q), self.rope(k), v, scale))
        return out

    def project_qkv(self, w: Layer, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return w.q(h), w.k(h), w.v(h)

    def route(self, w: Layer, x: Tensor) -> Routing:
        config, h = self.config, self.norm(x, w.post_attention_norm)
        return Routing(h, *softmax_router(w.router(h), config.num_experts_per_tok, config.norm_topk_prob))
