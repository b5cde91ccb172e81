"""Granite MoE (IBM): a pre-norm decoder with four fixed multipliers, and experts stacked in two tensors."""

from dataclasses import dataclass
from typing import Any, ClassVar

from coli.checkpoint.weight_spec import Expert, LayerSpec, Role, TensorSpec, WeightSpec
from coli.compute.graph.builder import Graph, Tensor
from coli.models.config import GroupedQueryConfig
from coli.models.grouped_query import GroupedQueryModel
from coli.models.tensors import Scope, attention_tensors, decoder_spec
from coli.models.weights import Layer


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(GroupedQueryConfig):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}

    @classmethod
    def normalise(cls, content: dict[str, Any]) -> dict[str, Any]:
        # Its softmax is over the top k alone. transformers has no such key for it, and ignores one.
        return super().normalise(content) | {"norm_topk_prob": True}


class Granite(GroupedQueryModel[GraniteConfig]):
    config_class = GraniteConfig

    @staticmethod
    def tensors(config: GraniteConfig) -> WeightSpec:
        count, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size

        def expert(moe: str, index: int) -> Expert:
            def rows(name: str, shape: tuple[int, ...], first: int, length: int) -> TensorSpec:
                start = index * shape[1] + first
                return TensorSpec(f"{moe}.{name}.weight", shape, Role.EXPERT, range(start, start + length))

            return Expert(
                gate=rows("input_linear", (count, 2 * width, hidden), 0, width),
                up=rows("input_linear", (count, 2 * width, hidden), width, width),
                down=rows("output_linear", (count, hidden, width), 0, hidden),
            )

        def layer(prefix: str) -> LayerSpec:
            moe = f"{prefix}.block_sparse_moe"
            router = TensorSpec(f"{moe}.router.layer.weight", (count, hidden), Role.ROUTER)
            dense = {**attention_tensors(config, Scope(prefix)), "router": router}
            return LayerSpec(dense, [expert(moe, index) for index in range(count)])

        return decoder_spec(config, [layer(f"model.layers.{n}") for n in range(config.num_hidden_layers)])

    def embed(self, graph: Graph) -> Tensor:
        return self.embedded(graph) * self.config.embedding_multiplier

    def layer(self, w: Layer, x: Tensor) -> Tensor:  # x: [hidden]
        config, h = self.config, self.norm(x, w.input_norm)
        x = x + self.attention(w, h, config.attention_multiplier) * config.residual_multiplier
        return x + self.moe(w, x) * config.residual_multiplier

    def head(self, w: Layer, hidden: Tensor) -> Tensor:
        return super().head(w, hidden) / self.config.logits_scaling
