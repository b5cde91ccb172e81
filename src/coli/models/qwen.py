"""Qwen3, with experts or without (Alibaba): a pre-norm decoder with a norm on each head's query and key."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from coli.checkpoint.weight_spec import FP8, LayerSpec, Role, WeightSpec
from coli.compute.graph.builder import Tensor
from coli.models.config import MAX_SIZE, AtLeastOne, GroupedQueryConfig, absent, bad_config
from coli.models.grouped_query import GroupedQueryModel
from coli.models.layers import Rope, Yarn
from coli.models.tensors import Scope, attention_tensors, decoder_spec
from coli.models.weights import Layer

_TRAINED_TOKENS = {40_960: 32_768}  # the first Qwen3's configs add room for a prompt


@dataclass(frozen=True, kw_only=True)
class QwenConfig(GroupedQueryConfig):
    moe_intermediate_size: int
    partial_rotary_factor: float = 1.0
    rope_type: str = "default"
    factor: AtLeastOne = 1.0  # this and the rest are YaRN's
    original_max_position_embeddings: int | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None

    implemented: ClassVar[dict[str, tuple[Any, ...]]] = GroupedQueryConfig.implemented | {
        "rope_type": ("default", "yarn"),
        "rope.truncate": (True,),
        "use_sliding_window": (False,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }
    inert: ClassVar[tuple[str, ...]] = (*GroupedQueryConfig.inert, "max_window_layers")
    aliases: ClassVar[dict[str, str]] = {"attention_factor": "rope.attention_factor"}

    @classmethod
    def normalise(cls, content: dict[str, Any]) -> dict[str, Any]:
        experts = content.get("num_experts", content.get("num_local_experts"))
        # A window's size means nothing without use_sliding_window.
        return super().normalise(content) | {"num_experts": experts, "sliding_window": None}

    @classmethod
    def parse(cls, content: dict[str, Any]) -> Self:
        config = super().parse(content)
        if config.rope_type != "yarn":
            return config
        return config._stretched(config.original_max_position_embeddings or config.max_position_embeddings)

    def with_yarn(self, factor: float) -> Self:
        longest, stretched = self.max_position_embeddings, self.rope_type == "yarn"
        if factor == (self.factor if stretched else 1):
            return self
        trained = self.original_max_position_embeddings or _TRAINED_TOKENS.get(longest, longest)
        config = replace(self, rope_type="yarn", factor=factor, attention_factor=None)
        config.check()
        return replace(config, max_position_embeddings=trained if stretched else longest)._stretched(trained)

    def _stretched(self, trained: int) -> Self:
        """Qwen's instructions for YaRN leave max_position_embeddings as it was."""
        longest = max(self.max_position_embeddings, int(min(trained * self.factor, MAX_SIZE - 1)))
        return replace(self, original_max_position_embeddings=trained, max_position_embeddings=longest)

    def check(self) -> None:
        super().check()
        if self.rope_type == "yarn" and self.rope_theta == 1:
            raise bad_config("has a rope_theta of 1, which YaRN can't scale")

    @property
    def rotated(self) -> int:
        """How many of a head's values."""
        return int(self.head_dim * self.partial_rotary_factor)

    def rope(self) -> Rope:
        if self.rope_type != "yarn" or not (trained := self.original_max_position_embeddings):
            return Rope(self.rotated, self.rope_theta)
        scale = self.attention_factor or 1 + 0.1 * math.log(self.factor)
        yarn = Yarn(self.factor, trained, self.beta_fast, self.beta_slow, scale)
        return Rope(self.rotated, self.rope_theta, yarn)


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
