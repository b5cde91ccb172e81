"""OLMoE (Allen AI): a pre-norm decoder with norms on queries and keys, and top-k weights of any sum."""

from dataclasses import dataclass

from coli.checkpoint.weight_spec import LayerSpec, Role, WeightSpec
from coli.compute.graph.builder import Tensor
from coli.compute.graph.ops.rowwise import clip
from coli.models.config import GroupedQueryConfig
from coli.models.grouped_query import GroupedQueryModel
from coli.models.tensors import Scope, attention_tensors, decoder_spec
from coli.models.weights import Layer


@dataclass(frozen=True, kw_only=True)
class OlmoeConfig(GroupedQueryConfig):
    rms_norm_eps: float = 1e-5
    clip_qkv: float | None = None


class Olmoe(GroupedQueryModel[OlmoeConfig]):
    config_class = OlmoeConfig

    @staticmethod
    def tensors(config: OlmoeConfig) -> WeightSpec:
        hidden, width = config.hidden_size, config.intermediate_size

        def layer(prefix: str) -> LayerSpec:
            scope, routed, count = Scope(prefix), Scope(prefix, Role.EXPERT), config.num_experts
            dense = attention_tensors(config, scope)
            dense["q_norm"] = scope.vector("self_attn.q_norm.weight", dense["q"].shape[0])
            dense["k_norm"] = scope.vector("self_attn.k_norm.weight", dense["k"].shape[0])
            dense["router"] = scope.router("mlp.gate", count, hidden)
            return LayerSpec(dense, [routed.mlp(f"mlp.experts.{n}", hidden, width) for n in range(count)])

        return decoder_spec(config, [layer(f"model.layers.{n}") for n in range(config.num_hidden_layers)])

    def project_qkv(self, w: Layer, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().project_qkv(w, h)
        q, k = self.norm(q, w.q_norm), self.norm(k, w.k_norm)  # over all heads together
        if limit := self.config.clip_qkv:
            q, k, v = (clip(values, -limit, limit) for values in (q, k, v))
        return q, k, v
