"""Qwen3-MoE (Alibaba): a pre-norm decoder with a norm on each head's query and key."""

from dataclasses import dataclass
from typing import Any, ClassVar

from coli.checkpoint.weight_spec import FP8, LayerSpec, Role, WeightSpec
from coli.compute.graph.builder import Tensor
from coli.models.config import GroupedQueryConfig
from coli.models.grouped_query import GroupedQueryModel
from coli.models.tensors import Scope, attention_tensors, decoder_spec
from coli.models.weights import Layer


@dataclass(frozen=True, kw_only=True)
class QwenConfig(GroupedQueryConfig):
    moe_intermediate_size: int

    implemented: ClassVar[dict[str, tuple[Any, ...]]] = GroupedQueryConfig.implemented | {
        "use_sliding_window": (False,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }
    inert: ClassVar[tuple[str, ...]] = (*GroupedQueryConfig.inert, "max_window_layers")

    @classmethod
    def normalise(cls, content: dict[str, Any]) -> dict[str, Any]:
        experts = content.get("num_experts", content.get("num_local_experts"))
        # A window's size means nothing without use_sliding_window.
        return super().normalise(content) | {"num_experts": experts, "sliding_window": None}


class Qwen(GroupedQueryModel[QwenConfig]):
    config_class = QwenConfig

    @staticmethod
    def tensors(config: QwenConfig) -> WeightSpec:
        count, hidden, width = config.num_experts, config.hidden_size, config.moe_intermediate_size

        def layer(prefix: str) -> LayerSpec:
            scope, routed = Scope(prefix, Role.DENSE, FP8), Scope(prefix, Role.EXPERT, FP8)
            dense = attention_tensors(config, scope) | {
                "q_norm": scope.vector("self_attn.q_norm.weight", config.head_dim),
                "k_norm": scope.vector("self_attn.k_norm.weight", config.head_dim),
                "router": scope.router("mlp.gate", count, hidden),
            }
            return LayerSpec(dense, [routed.mlp(f"mlp.experts.{n}", hidden, width) for n in range(count)])

        return decoder_spec(config, [layer(f"model.layers.{n}") for n in range(config.num_hidden_layers)])

    def project_qkv(self, w: Layer, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().project_qkv(w, h)
        return self.norm(q, w.q_norm), self.norm(k, w.k_norm), v  # each head by itself
