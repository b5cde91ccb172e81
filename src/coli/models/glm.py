"""GLM-5.2 and 5.3 (Z.ai): latent attention over the keys that an indexer picks, and a shared expert."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

from coli.checkpoint.weight_spec import FP8, LayerSpec, Role, WeightSpec
from coli.compute.cpu.latent_attention import MAX_WIDTH, Entries
from coli.compute.cpu.rowwise import NEIGHBOURS
from coli.compute.graph.builder import Graph, Tensor
from coli.compute.graph.ops.attention import cached, select
from coli.compute.graph.ops.rowwise import concat, layer_norm, zero_before
from coli.models.base import Model, Routing
from coli.models.config import DecoderConfig, LatentConfig, MayBeZero, bad_config
from coli.models.layers import Rope, absorbed_attention, mlp, sigmoid_router
from coli.models.mtp import MtpModel
from coli.models.tensors import Scope, decoder_spec, latent_attention_tensors
from coli.models.weights import Layer

INDEX_EPS = 1e-6  # of the indexer's norm, whatever the config says


@dataclass(frozen=True, kw_only=True)
class GlmConfig(DecoderConfig, LatentConfig):
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    index_topk_freq: int = 1
    index_skip_topk_offset: MayBeZero = 2
    indexer_types: list[Literal["full", "shared"]] | None = None
    first_k_dense_replace: MayBeZero = 3
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5
    num_nextn_predict_layers: MayBeZero = 0
    rms_norm_eps: float = 1e-5

    implemented: ClassVar[dict[str, tuple[Any, ...]]] = DecoderConfig.implemented | {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "n_group": (1,),
        "topk_group": (1,),
        "moe_layer_freq": (1,),
        "mlp_bias": (False,),
        "rope_interleave": (True,),
        "indexer_rope_interleave": (True,),
        "num_nextn_predict_layers": (1, 0),
        "layer_types": ("indexed_attention", "deepseek_sparse_attention", "full_attention"),
    }
    inert: ClassVar[tuple[str, ...]] = (
        *DecoderConfig.inert,
        "index_topk_pattern",
        "index_share_for_mtp_iteration",  # changes only the drafts
    )

    @classmethod
    def normalise(cls, content: dict[str, Any]) -> dict[str, Any]:
        content, pattern = super().normalise(content), content.get("index_topk_pattern")
        if isinstance(pattern, str):
            pattern = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
        return content | {"indexer_types": content.get("indexer_types") or pattern}

    @property
    def sparse(self) -> bool:
        return self.index_topk < self.max_position_embeddings

    def indexes(self, layer: int) -> bool:
        """Whether the layer selects its own keys. The others take the latest selection."""
        if self.indexer_types:
            return self.indexer_types[layer] == "full"
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def routes(self, layer: int) -> bool:
        if layer == self.num_hidden_layers:  # the MTP head
            return True
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "sparse"
        return layer >= self.first_k_dense_replace

    def check(self) -> None:
        super().check()
        self.check_routing(self.n_routed_experts)
        for key in ("indexer_types", "mlp_layer_types"):
            if (kinds := getattr(self, key)) and len(kinds) < self.num_hidden_layers:
                raise bad_config(f"has {len(kinds)} {key} for {self.num_hidden_layers} layers")
        if not self.indexes(0):
            raise bad_config("has the first layer share a selection of keys that no layer has made")
        if not any(map(self.routes, range(self.num_hidden_layers))):
            raise bad_config("has no layer with experts")
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim > self.index_head_dim:
            raise bad_config("has a qk_rope_head_dim that is odd, or larger than index_head_dim")
        if max(self.kv_lora_rank + self.qk_rope_head_dim, self.index_head_dim) > MAX_WIDTH:
            raise bad_config(f"has keys of more than {MAX_WIDTH} values, which is the limit")


class Residual(NamedTuple):
    x: Tensor  # [hidden]
    selection: Tensor | None = None  # of keys, by the latest layer that has an indexer


class Glm(MtpModel[GlmConfig]):
    config_class = GlmConfig
    centred = Model.centred | {"index_bias": 0.1}

    @cached_property
    def rope(self) -> Rope:
        return Rope(self.config.qk_rope_head_dim, self.config.rope_theta, pairing=NEIGHBOURS)

    @staticmethod
    def tensors(config: GlmConfig) -> WeightSpec:
        count = config.num_hidden_layers
        layers = [_layer_spec(config, n, config.indexes(n), config.routes(n)) for n in range(count)]
        mtp = _layer_spec(config, count, True, True) if config.num_nextn_predict_layers else None
        return decoder_spec(config, layers, mtp)

    def embed(self, graph: Graph) -> Residual:
        return Residual(self.embedded(graph))

    def layer(self, w: Layer, residual: Residual) -> Residual:
        out, selection = self.attention(w, self.norm(residual.x, w.input_norm), residual.selection)
        x = residual.x + out
        if "router" in w:
            h, topk_ids, topk_weights = self.route(w, Residual(x))
            routed = self.experts(w, h, topk_ids, topk_weights)
        else:
            h, routed = self.norm(x, w.post_attention_norm), None
        x = x + mlp(w, h, self.activation())
        self.prefetch(w, Residual(x))
        return Residual(x + routed.result() if routed else x, selection)

    def route(self, w: Layer, residual: Residual) -> Routing:
        config, h = self.config, self.norm(residual.x, w.post_attention_norm)
        k, scale = config.num_experts_per_tok, config.routed_scaling_factor
        return Routing(h, *sigmoid_router(w.router(h), w.router_bias, k, config.norm_topk_prob, scale))

    def attention(self, w: Layer, h: Tensor, selection: Tensor | None) -> tuple[Tensor, Tensor | None]:
        config, nope_dim = self.config, self.config.qk_nope_head_dim
        kv, q_latent = w.kv_a(h), self.norm(w.q_a(h), w.q_norm)
        latents, index_keys = self.write_kv(w, h, kv)

        def index_queries() -> tuple[Tensor, Tensor]:
            return self.rope(w.index_q(q_latent).reshape(config.index_n_heads, -1)), w.index_weights(h)

        if index_keys:
            selection = select(index_keys, config.index_topk, index_queries)
        q = self.rope(w.q_b(q_latent).reshape(config.num_attention_heads, -1), nope_dim)
        return w.o(absorbed_attention(w, q, nope_dim, latents, selection)), selection

    def write_kv(self, w: Layer, h: Tensor, kv: Tensor) -> tuple[Entries, Entries | None]:
        """A latent, and in some layers a key for the indexer."""
        rank = self.config.kv_lora_rank
        latents = cached(w.name, self.rope(concat(self.norm(kv[:rank], w.kv_norm), kv[rank:]), rank))
        if not (self.config.sparse and "index_k" in w):
            return latents, None
        key = layer_norm(w.index_k(h), w.index_norm, w.index_bias, INDEX_EPS)
        return latents, cached(f"{w.name} index", self.rope(key))

    def finish(self, w: Layer, residual: Residual) -> Tensor:
        return super().finish(w, residual.x)

    def mtp_embedded(self, graph: Graph) -> Tensor:
        return zero_before(self.embedded(graph), 1)  # as in vLLM

    def mtp_kv(self, w: Layer, x: Tensor) -> None:
        h = self.norm(x, w.input_norm)
        self.write_kv(w, h, w.kv_a(h))

    def mtp_layer(self, w: Layer, x: Tensor) -> Tensor:
        """Without an indexer of its own, it attends to all keys."""
        return self.layer(w, Residual(x)).x


def _layer_spec(config: GlmConfig, index: int, indexes: bool, routes: bool) -> LayerSpec:
    is_mtp = index == config.num_hidden_layers
    hidden, width = config.hidden_size, config.moe_intermediate_size
    layer = Scope(f"model.layers.{index}", Role.FRAGILE if is_mtp else Role.DENSE, FP8)
    fragile, index_dim = layer._replace(role=Role.FRAGILE), config.index_head_dim
    unquantized = fragile._replace(published="BF16")
    dense = {
        "input_norm": layer.vector("input_layernorm.weight", hidden),
        **latent_attention_tensors(config, layer),
        "o": layer.matrix("self_attn.o_proj", hidden, config.num_attention_heads * config.v_head_dim),
        "post_attention_norm": layer.vector("post_attention_layernorm.weight", hidden),
    }
    indexer = {
        "index_q": fragile.matrix(
            "self_attn.indexer.wq_b", config.index_n_heads * index_dim, config.q_lora_rank
        ),
        "index_k": fragile.matrix("self_attn.indexer.wk", index_dim, hidden),
        "index_norm": layer.vector("self_attn.indexer.k_norm.weight", index_dim),
        "index_bias": layer.vector("self_attn.indexer.k_norm.bias", index_dim),
        "index_weights": unquantized.matrix("self_attn.indexer.weights_proj", config.index_n_heads, hidden),
    }
    experts = []
    if routes:
        count, routed = config.n_routed_experts, layer if is_mtp else layer._replace(role=Role.EXPERT)
        dense["router"] = layer.router("mlp.gate", count, hidden)
        dense["router_bias"] = layer.vector("mlp.gate.e_score_correction_bias", count, published="F32")
        dense |= layer.mlp("mlp.shared_experts", hidden, width * config.n_shared_experts).tensors
        experts = [routed.mlp(f"mlp.experts.{n}", hidden, width) for n in range(count)]
    else:
        dense |= layer.mlp("mlp", hidden, config.intermediate_size).tensors
    if is_mtp:
        dense["join"] = unquantized.matrix("eh_proj", hidden, 2 * hidden)
        dense["embedding_norm"] = layer.vector("enorm.weight", hidden)
        dense["hidden_norm"] = layer.vector("hnorm.weight", hidden)
        dense["final_norm"] = layer.vector("shared_head.norm.weight", hidden)
    return LayerSpec(dense, experts, indexer if indexes else {})
