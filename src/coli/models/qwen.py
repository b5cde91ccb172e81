"""Qwen3, with experts or without (Alibaba): a pre-norm decoder with a norm on each head's query and key."""

from dataclasses import dataclass
from functools import cached_property

from coli.checkpoint.weight_spec import FP8, LayerSpec, Role, WeightSpec
from coli.compute.graph.builder import Tensor
from coli.models.config import absent
from coli.models.grouped_query import GroupedQueryModel
from coli.models.layers import Rope
from coli.models.qwen_config import QwenConfig
from coli.models.tensors import Scope, attention_tensors, decoder_spec
from coli.models.weights import Layer


class Qwen(GroupedQueryModel[QwenConfig]):
    config_class = QwenConfig

    @cached_property
    def rope(self) -> Rope:
        return self.config.rope()

    @staticmethod
    def tensors(config: QwenConfig) -> WeightSpec:
        count, hidden, width = config.num_experts, config.hidden_size, config.moe_intermediate_size

        def layer(prefix: str) -> LayerSpec:
            scope, routed = Scope(prefix, Role.DENSE, FP8), Scope(prefix, Role.EXPERT, FP8)
            dense = attention_tensors(config, scope) | {
                "q_norm": scope.vector("self_attn.q_norm.weight", config.head_dim),
                "k_norm": scope.vector("self_attn.k_norm.weight", config.head_dim),
            }
            if not count:
                return LayerSpec(dense | scope.mlp("mlp", hidden, config.intermediate_size).tensors, [])
            dense["router"] = scope.router("mlp.gate", count, hidden)
            return LayerSpec(dense, [routed.mlp(f"mlp.experts.{n}", hidden, width) for n in range(count)])

        return decoder_spec(config, [layer(f"model.layers.{n}") for n in range(config.num_hidden_layers)])

    def project_qkv(self, w: Layer, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().project_qkv(w, h)
        return self.norm(q, w.q_norm), self.norm(k, w.k_norm), v  # each head by itself


@dataclass(frozen=True, kw_only=True)
class DenseQwenConfig(QwenConfig):
    num_experts: int = absent()
    num_experts_per_tok: int = absent()
    moe_intermediate_size: int = absent()


class DenseQwen(Qwen):
    config_class = DenseQwenConfig
