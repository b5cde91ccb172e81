"""Inkling (Thinking Machines): local and global attention with learnt logits for each distance, and no rope.

Short convolutions follow keys, values and both sublayers. Shared experts are weighted like the routed ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from coli.checkpoint.weight_spec import Expert, Heads, LayerSpec, Role, TensorSpec, Vendor, WeightSpec
from coli.compute.cpu.jit import Rows
from coli.compute.cpu.kv_cache import MAX_HEAD_DIM
from coli.compute.graph.builder import Graph, Tensor
from coli.compute.graph.ops.attention import Relative, attention
from coli.compute.graph.ops.experts import gather, normalize, top_k
from coli.compute.graph.ops.recurrent import convolve, previous
from coli.compute.graph.ops.rowwise import concat, log_length, sigmoid, zero_before
from coli.compute.graph.ops.streams import blend
from coli.models.base import DraftRequest, Model, Routing, Traced, by_depth
from coli.models.config import Config, MayBeZero, bad_config, nested, some_keys
from coli.models.layers import mlp
from coli.models.tensors import Scope
from coli.models.weights import Layer

DEFAULT_DEPTH = 3  # every forward pass runs each MTP layer that is in use, to keep its state
MOST_DEPTHS = 64
_OF_MTP = "num_nextn_predict_layers", "chain_hidden_post_norm", "mtp_hidden_states_first"


@dataclass(frozen=True, kw_only=True)
class InklingConfig(Config):
    padded_vocab_size: int
    logits_mup_width_multiplier: float
    sconv_kernel_size: int
    local_layer_ids: list[int]
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rel_extent: int
    log_scaling_n_floor: int | None = None
    log_scaling_alpha: float = 0.1
    swa_num_attention_heads: int
    swa_num_key_value_heads: int
    swa_head_dim: int
    sliding_window_size: int
    d_rel: int
    dense_mlp_idx: MayBeZero = 0
    dense_intermediate_size: int
    intermediate_size: int  # an expert's
    n_routed_experts: int
    n_shared_experts: int
    route_scale: float
    num_nextn_predict_layers: MayBeZero = 0
    mtp_local_layer_ids: list[int] = field(default_factory=list)

    aliases: ClassVar[dict[str, str]] = {"max_position_embeddings": "model_max_length"}
    implemented: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("use_embed_norm", "use_sconv", "shared_expert_sink", "use_gate_bias"), (True,)),
        **dict.fromkeys(("norm_after_topk", "use_global_scale", "mtp_hidden_states_first"), (True,)),
        **dict.fromkeys(("q_bias", "o_bias", "chain_hidden_post_norm", "tie_word_embeddings"), (False,)),
        "inference_moe_w13_interleaved": (True,),
        "layer_types": ("hybrid", "hybrid_sliding"),
        "mlp_layer_types": ("sparse", "dense"),
        "shared_experts_size": (1,),
        "gate_activation": ("sigmoid",),
        "hidden_act": ("silu",),
        "final_logit_softcapping": (None,),
    }
    inert: ClassVar[tuple[str, ...]] = ("conv_kernel_size", "number_of_conv_states", "rms_norm_eps_moe_gate")

    @classmethod
    def normalise(cls, content: dict[str, Any]) -> dict[str, Any]:
        text, mtp = content | nested(content, "text_config"), dict(nested(content, "mtp_config"))
        local = mtp.pop("local_layer_ids", text.get("mtp_local_layer_ids"))
        of_mtp = some_keys(mtp, "mtp_config", *_OF_MTP) | {"mtp_local_layer_ids": local}
        if "dense_intermediate_size" not in text and "moe_intermediate_size" in text:  # saved by transformers
            layers, mlps = (
                text[key] if type(text.get(key)) is list else list[str]()
                for key in ("layer_types", "mlp_layer_types")
            )
            text |= {
                "dense_intermediate_size": text.get("intermediate_size"),
                "intermediate_size": text["moe_intermediate_size"],
                "sconv_kernel_size": text.get("conv_kernel_size"),
                "local_layer_ids": [n for n, kind in enumerate(layers) if kind == "hybrid_sliding"],
                "dense_mlp_idx": mlps.count("dense"),
            }
        padded = text.get("vocab_size")
        return (
            text
            | of_mtp
            | {"padded_vocab_size": padded, "vocab_size": text.get("unpadded_vocab_size") or padded}
        )

    @classmethod
    def cut(cls, content: dict[str, Any], layers: int) -> dict[str, Any]:
        text = super().cut(content["text_config"], layers)
        local = [n for n in cls.normalise(content)["local_layer_ids"] if n < layers]
        return content | {"text_config": text | {"local_layer_ids": local}}

    @classmethod
    def without_mtp_head(cls, content: dict[str, Any]) -> dict[str, Any]:
        return content | {"mtp_config": super().without_mtp_head(nested(content, "mtp_config"))}

    def heads(self, local: bool) -> tuple[int, int, int]:
        """How many there are for queries and for keys, and their size."""
        if local:
            return self.swa_num_attention_heads, self.swa_num_key_value_heads, self.swa_head_dim
        return self.num_attention_heads, self.num_key_value_heads, self.head_dim

    def check(self) -> None:
        super().check()
        self.check_routing(self.n_routed_experts)
        if self.dense_mlp_idx >= self.num_hidden_layers:
            raise bad_config("has no layer with experts")
        if self.vocab_size > self.padded_vocab_size:
            raise bad_config("has an unpadded_vocab_size above its vocab_size")
        if self.num_nextn_predict_layers > MOST_DEPTHS:
            raise bad_config(f"has more than {MOST_DEPTHS} MTP layers, which is the limit")
        if any(queries % keys or dim > MAX_HEAD_DIM for queries, keys, dim in map(self.heads, (True, False))):
            raise bad_config(
                f"has query heads that key heads can't share evenly, or of over {MAX_HEAD_DIM} values"
            )


class Inkling(Model[InklingConfig]):
    config_class = InklingConfig
    centred = (
        Model.centred | {f"{name}_taps": 0.1 for name in ("k", "v", "attention", "mlp")} | {"profiles": 0.2}
    )

    @staticmethod
    def tensors(config: InklingConfig) -> WeightSpec:
        shape = config.padded_vocab_size, config.hidden_size
        outer = {
            "head": TensorSpec("model.llm.unembed.weight", shape, Role.FRAGILE, range(config.vocab_size)),
            "norm": TensorSpec("model.llm.norm.weight", shape[1:], Role.VECTOR),
            "embedding_norm": TensorSpec("model.llm.embed_norm.weight", shape[1:], Role.VECTOR),
        }
        layers = [
            _layer_spec(
                config, f"model.llm.layers.{n}", n in config.local_layer_ids, n >= config.dense_mlp_idx
            )
            for n in range(config.num_hidden_layers)
        ]
        embedding = TensorSpec("model.llm.embed.weight", shape, Role.FRAGILE)
        mtp, unused = _mtp_spec(config), ("model.audio", "model.vis")
        return WeightSpec(embedding, outer, layers, mtp, unused=unused, vendor=Vendor.THINKING_MACHINES)

    def embed(self, graph: Graph) -> Tensor:
        return self.norm(self.embedded(graph), self.outer(graph).embedding_norm)

    def layer(self, w: Layer, x: Tensor) -> Tensor:  # x: [hidden]
        config, k = self.config, self.config.num_experts_per_tok
        x = x + self.attention(w, x, w.number in config.local_layer_ids)
        if "router" not in w:
            x = x + self.dense_mlp(w, x)
            self.prefetch(w, x)
            return x
        h, topk_ids, weights = self.route(w, x)
        routed = self.experts(w, h, topk_ids, weights[:k])
        shared = blend(mlp(w, h, self.activation()).reshape(config.n_shared_experts, -1), weights[k:])
        self.prefetch(w, x + shared)
        return x + _smoothed(w, "mlp", shared + routed.result())

    def dense_mlp(self, w: Layer, x: Tensor) -> Tensor:
        return _smoothed(w, "mlp", mlp(w, self.norm(x, w.post_attention_norm), self.activation()) * w.scale)

    def attention(self, w: Layer, x: Tensor, local: bool, earliest: int = 0) -> Tensor:
        """`earliest` is the first position that it has an input for."""
        config, dim, h = self.config, self.config.heads(local)[2], self.norm(x, w.input_norm)
        q, k, v, features = w.q(h), w.k(h), w.v(h), w.features(h)
        q, k, v = self.norm(q, w.q_norm), self.norm(_smoothed(w, "k", k), w.k_norm), _smoothed(w, "v", v)
        if not local and (floor := config.log_scaling_n_floor):  # sharper in a long context
            sharpness = log_length(w.graph, floor, config.log_scaling_alpha, earliest)
            q, features = q * sharpness, features * sharpness
        q, k, v = (each.reshape(-1, dim) for each in (q, k, v))
        window, relative = config.sliding_window_size if local else None, Relative(features, w.profiles)
        heads = attention(w.name, q, k, v, 1 / dim, window=window, relative=relative, earliest=earliest)
        return _smoothed(w, "attention", w.o(heads))

    def route(self, w: Layer, x: Tensor) -> Routing:
        """The shared experts' weights follow the top-k weights."""
        config, count, h = self.config, self.config.n_routed_experts, self.norm(x, w.post_attention_norm)
        scores = sigmoid(w.router(h))
        topk_ids, _ = top_k(scores[:count] + w.router_bias, config.num_experts_per_tok)
        weights = concat(gather(scores, topk_ids), scores[count:])
        return Routing(h, topk_ids, normalize(weights, config.route_scale, w.scale))

    def head(self, w: Layer, hidden: Tensor) -> Tensor:
        return super().head(w, hidden / self.config.logits_mup_width_multiplier)

    # MTP layer n joins a token with what layer n - 1 made of the token before, so all go in step with the
    # model itself. Its first n + 1 positions have no such input, and stay zeros.

    @property
    def mtp_depth(self) -> int:
        return min(self.draft_depth or DEFAULT_DEPTH, self.config.num_nextn_predict_layers)

    def mtp_layer(self, w: Layer, stage: int, below: Tensor, embedded: Tensor) -> Tensor:
        w = w.stage(stage)
        before = previous(f"{w.name} input", below)
        x = w.join(concat(self.norm(before, w.hidden_norm), self.norm(embedded, w.embedding_norm)))
        x = zero_before(x, stage + 1)
        x = x + self.attention(w, x, stage in self.config.mtp_local_layer_ids, earliest=stage + 1)
        return x + self.dense_mlp(w, x)

    def update_mtp_state(self, w: Layer, x: Tensor, hidden: Tensor) -> None:
        embedded = self.embed(w.graph)
        for stage in range(self.mtp_depth):
            hidden = self.mtp_layer(w, stage, hidden, embedded)

    def mtp_graphs(self) -> dict[str, Traced]:
        def draft(stage: int, graph: Graph) -> Tensor:
            below = graph.input(self.config.hidden_size)
            return self.mtp_layer(self.mtp_weights(graph), stage, below, self.embed(graph))

        return {f"draft {stage}": partial(draft, stage) for stage in range(self.mtp_depth)}

    def propose(self, drafts: list[DraftRequest]) -> Iterator[Rows]:
        below = np.empty((len(drafts), 0, self.config.hidden_size), np.float32)
        for stage, going in by_depth(drafts):
            below = np.pad(below[: len(going)], [(0, 0), (0, 1), (0, 0)])  # the last row is nobody's input
            spans = [(each.sequence, len(each.sequence.tokens), each.tokens[: stage + 1]) for each in going]
            below = self.run(f"draft {stage}", spans, below.reshape(-1, below.shape[2])).reshape(below.shape)
            yield self.logits(below[:, -1])


def _smoothed(w: Layer, what: str, x: Tensor) -> Tensor:
    return x + convolve(f"{w.name} {what}", x, getattr(w, f"{what}_taps"))


def _layer_spec(
    config: InklingConfig, prefix: str, local: bool, routes: bool, role: Role = Role.DENSE
) -> LayerSpec:
    hidden, width, taps = config.hidden_size, config.intermediate_size, config.sconv_kernel_size
    heads, kv_heads, dim = config.heads(local)
    reach = config.sliding_window_size if local else config.rel_extent
    layer = Scope(prefix, role)
    matrix, vector = layer.matrix, layer.vector

    def interleaved(
        name: str, shape: tuple[int, ...], rows: range, role: Role = role
    ) -> dict[str, TensorSpec]:
        """Gate and up take turns, row by row."""
        return {
            key: TensorSpec(f"{prefix}.{name}", shape, role, rows[n::2])
            for n, key in enumerate(("gate", "up"))
        }

    dense = {
        "input_norm": vector("attn_norm.weight", hidden),
        "q": matrix("attn.wq_du", heads * dim, hidden),
        "k": matrix("attn.wk_dv", kv_heads * dim, hidden),
        "v": replace(matrix("attn.wv_dv", kv_heads * dim, hidden), sensitive=kv_heads < heads),
        "q_norm": vector("attn.q_norm.weight", dim),
        "k_norm": vector("attn.k_norm.weight", dim),
        "features": matrix("attn.wr_du", heads * config.d_rel, hidden),
        "profiles": vector("attn.rel_logits_proj.proj", config.d_rel, reach),
        "o": matrix("attn.wo_ud", hidden, heads * dim),
        "k_taps": vector("attn.k_sconv.weight", kv_heads * dim, 1, taps),
        "v_taps": vector("attn.v_sconv.weight", kv_heads * dim, 1, taps),
        "attention_taps": vector("attn_sconv.weight", hidden, 1, taps),
        "mlp_taps": vector("mlp_sconv.weight", hidden, 1, taps),
        "post_attention_norm": vector("mlp_norm.weight", hidden),
    }
    if not routes:
        width = config.dense_intermediate_size
        dense |= interleaved("mlp.w13_dn.weight", (2 * width, hidden), range(2 * width))
        dense |= {"down": matrix("mlp.w2_md", hidden, width), "scale": vector("mlp.global_scale", 1)}
        return LayerSpec(dense, [])

    count, shared = config.n_routed_experts, config.n_shared_experts
    dense |= interleaved(
        "mlp.shared_experts.shared_w13_weight", (shared, 2 * width, hidden), range(shared * 2 * width)
    )
    shared_down = f"{prefix}.mlp.shared_experts.shared_w2_weight"
    dense |= {
        "down": TensorSpec(shared_down, (shared, hidden, width), role, heads=Heads(shared, range(hidden))),
        "router": layer.router("mlp.gate", count + shared, hidden),
        "router_bias": vector("mlp.gate.bias", count, published="F32"),
        "scale": vector("mlp.gate.global_scale", 1, published="F32"),
    }

    def expert(n: int) -> Expert:
        rows, down_rows = range(n * 2 * width, (n + 1) * 2 * width), range(n * hidden, (n + 1) * hidden)
        gate_up = interleaved("mlp.experts.w13_weight", (count, 2 * width, hidden), rows, Role.EXPERT)
        down = TensorSpec(f"{prefix}.mlp.experts.w2_weight", (count, hidden, width), Role.EXPERT, down_rows)
        return Expert(**gate_up, down=down)

    return LayerSpec(dense, [expert(n) for n in range(count)])


def _mtp_spec(config: InklingConfig) -> LayerSpec | None:
    hidden, dense = config.hidden_size, dict[str, TensorSpec]()
    for stage in range(config.num_nextn_predict_layers):
        prefix, local = f"model.mtp.layers.{stage}", stage in config.mtp_local_layer_ids
        own = _layer_spec(config, f"{prefix}.transformer_block", local, False, Role.FRAGILE).dense | {
            "hidden_norm": TensorSpec(f"{prefix}.hidden_norm.weight", (hidden,), Role.VECTOR),
            "embedding_norm": TensorSpec(f"{prefix}.embed_norm.weight", (hidden,), Role.VECTOR),
            "join": TensorSpec(f"{prefix}.input_proj.weight", (hidden, 2 * hidden), Role.FRAGILE),
        }
        dense |= {f"{stage}.{key}": tensor for key, tensor in own.items()}
    return LayerSpec(dense, []) if dense else None
