"""DeepSeek V4 Flash: four residual streams, and attention over a short window and a compressed past.

One vector a token is key and value for all heads. The first layers choose their experts by the token alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from coli.checkpoint.weight_spec import FP8, MXFP4, Heads, LayerSpec, Role, TensorSpec, Vendor, WeightSpec
from coli.compute.cpu.activations import Activation, clamped_swiglu
from coli.compute.cpu.hyper_connections import MAX_STREAMS
from coli.compute.cpu.jit import Rows
from coli.compute.cpu.latent_attention import MAX_WIDTH, Entries
from coli.compute.cpu.rowwise import NEIGHBOURS
from coli.compute.graph.builder import Graph, Tensor
from coli.compute.graph.ops.attention import Window, cached, latent_attention, select
from coli.compute.graph.ops.experts import expect, gather, look_up_ids, normalize, shift_ids, top_k
from coli.compute.graph.ops.recurrent import keep, previous, recall, softmax_pool
from coli.compute.graph.ops.rowwise import concat, softplus, sqrt, zero_before
from coli.compute.graph.ops.streams import blend, read_streams, write_streams
from coli.models.base import DraftRequest, Model, Routing, Traced, by_depth
from coli.models.config import (
    AtLeastOne,
    Config,
    MayBeZero,
    bad_config,
    nested,
    rope_keys,
    rope_object,
    some_keys,
)
from coli.models.layers import Rope, Yarn, mlp
from coli.models.tensors import NUMBERED, Scope
from coli.models.weights import Layer

FINE, COARSE = 4, 128  # tokens to an entry. Fine entries overlap, and an indexer chooses among them.
DSPARK_STAGES = 3  # whatever the config says
_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": FINE,
    "heavily_compressed_attention": COARSE,
}


@dataclass(frozen=True, kw_only=True)
class DeepSeekConfig(Config):
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float
    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    sliding_window: int
    compress_ratios: list[int]
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    rope_theta: AtLeastOne
    compress_rope_theta: float
    factor: AtLeastOne  # this and the next three are YaRN's, in layers that compress
    original_max_position_embeddings: int
    beta_fast: float = 32
    beta_slow: float = 1
    n_routed_experts: int
    moe_intermediate_size: int
    num_hash_layers: MayBeZero
    routed_scaling_factor: float
    swiglu_limit: float
    expert_dtype: str = "fp8"
    num_nextn_predict_layers: MayBeZero = 0
    dspark_block_size: MayBeZero = 0
    dspark_noise_token_id: MayBeZero = 128799
    dspark_target_layer_ids: list[int] | None = None
    dspark_markov_rank: int = 256

    tokens_per_key: ClassVar[int] = FINE
    implemented: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu",),
        "attention_bias": (False,),
        "num_key_value_heads": (1,),
        "rope_type": ("yarn", "default"),
        "rope.main.rope_type": ("default",),
        "rope.attention_factor": (1.0,),
        "rope.truncate": (True,),
        "layer_types": tuple(_RATIOS),
        "mlp_layer_types": ("moe", "hash_moe"),
        "compress_rates": ({kind: ratio for kind, ratio in _RATIOS.items() if ratio},),
        "n_group": (1,),
        "topk_group": (1,),
        "scoring_func": ("sqrtsoftplus",),
        "topk_method": ("noaux_tc",),
        "norm_topk_prob": (True,),
        "n_shared_experts": (1,),
        "tie_word_embeddings": (False,),
        "expert_dtype": ("fp4", "fp8"),
        "num_nextn_predict_layers": (1, 0, DSPARK_STAGES),
        "vision_n_layers": (0,),
    }
    inert: ClassVar[tuple[str, ...]] = ("rope_parameters", "rope_scaling", "partial_rotary_factor")

    @classmethod
    def normalise(cls, content: dict[str, Any]) -> dict[str, Any]:
        quantization = nested(content, "quantization_config")
        content = content | _ropes(content)
        content |= {key: value for key, value in quantization.items() if key == "expert_dtype"}
        # transformers saves these three in other words.
        if isinstance(kinds := content.get("layer_types"), list):
            content["compress_ratios"] = [_RATIOS.get(str(kind)) for kind in kinds]
        if isinstance(kinds := content.get("mlp_layer_types"), list):
            content["num_hash_layers"] = kinds.count("hash_moe")
        share, dim = content.get("partial_rotary_factor"), content.get("head_dim")
        if isinstance(share, int | float) and 0 < share <= 1 and isinstance(dim, int) and dim <= MAX_WIDTH:
            content["qk_rope_head_dim"] = round(share * dim)
        return content

    @classmethod
    def cut(cls, content: dict[str, Any], layers: int) -> dict[str, Any]:
        ratios = cls.normalise(content)["compress_ratios"]
        cut = super().cut(content, layers) | {"compress_ratios": [*ratios[:layers], 0]}
        if tapped := content.get("dspark_target_layer_ids"):
            cut["dspark_target_layer_ids"] = list(range(layers))[-len(tapped) :]
        return cut

    @property
    def tapped(self) -> list[int]:
        """The layers whose streams DSpark reads."""
        return self.dspark_target_layer_ids or list(range(self.num_hidden_layers))[-DSPARK_STAGES:]

    def check(self) -> None:
        super().check()
        self.check_routing(self.n_routed_experts)
        ratios = self.compress_ratios[: self.num_hidden_layers]
        if len(ratios) < self.num_hidden_layers or not set(ratios) <= {0, FINE, COARSE}:
            raise bad_config(f"needs 0, {FINE} or {COARSE} in compress_ratios for each layer")
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim > min(self.head_dim, self.index_head_dim):
            raise bad_config("has a qk_rope_head_dim that is odd, or larger than a head")
        if max(self.head_dim, self.index_head_dim) > MAX_WIDTH or self.compress_rope_theta <= 1:
            raise bad_config(
                f"has keys of more than {MAX_WIDTH} values, or a compress_rope_theta of 1 or less"
            )
        if self.hc_mult > MAX_STREAMS:
            raise bad_config(f"has {self.hc_mult} streams, and the limit is {MAX_STREAMS}")
        if self.num_attention_heads % self.o_groups:
            raise bad_config("has a num_attention_heads that is no multiple of o_groups")
        noise = self.dspark_noise_token_id if self.dspark_block_size else 0
        if max(self.tapped) >= self.num_hidden_layers or noise >= self.vocab_size:
            raise bad_config("has DSpark read a layer or a token that the model lacks")


def _ropes(content: dict[str, Any]) -> dict[str, Any]:
    """One object describes the layers that compress. transformers saves another for the rest beside it."""
    rope = rope_object(content)
    far = rope_keys(nested(rope, "compress") or rope)
    if "compress" in rope:
        near = some_keys(rope_keys(nested(rope, "main")), "rope.main", "rope_theta", "partial_rotary_factor")
        far["compress_rope_theta"] = far.pop("rope_theta", content.get("compress_rope_theta"))
    else:
        near = {"rope_theta": content.get("rope_theta") or far.get("rope_theta")}
    unscaled = {} if far["rope_type"] == "yarn" else {"factor": 1.0}
    length = content.get("original_max_position_embeddings") or content.get("max_position_embeddings")
    return {"original_max_position_embeddings": length} | far | near | unscaled


class Residual(NamedTuple):
    streams: Tensor  # [streams, hidden]
    tapped: tuple[tuple[int, Tensor], ...] = ()  # for DSpark, some layers' numbers and their streams' means


class Stage(NamedTuple):
    """What tells one layer from another, besides its weights."""

    ratio: int = 0  # tokens to an entry, if it compresses
    first_expert: int = 0  # DSpark's stages are one layer to the experts
    earliest: int = 0  # the first position that it has an input for
    block: bool = False  # whether its rows see each other


class DeepSeek(Model[DeepSeekConfig]):
    config_class = DeepSeekConfig
    centred = (
        Model.centred
        | dict.fromkeys(("input_mix", "post_attention_mix", "mix"), 0.002)
        | dict.fromkeys(("input_biases", "post_attention_biases", "biases"), 0.5)
        | dict.fromkeys(("sinks", "pool_biases", "index_biases"), 0.5)
    )

    @cached_property
    def near_rope(self) -> Rope:
        return Rope(self.config.qk_rope_head_dim, self.config.rope_theta, pairing=NEIGHBOURS)

    @cached_property
    def far_rope(self) -> Rope:
        """Of the layers that compress."""
        config = self.config
        yarn = Yarn(
            config.factor, config.original_max_position_embeddings, config.beta_fast, config.beta_slow
        )
        return Rope(config.qk_rope_head_dim, config.compress_rope_theta, yarn, NEIGHBOURS)

    def activation(self) -> Activation:
        return clamped_swiglu(self.config.swiglu_limit)

    @staticmethod
    def tensors(config: DeepSeekConfig) -> WeightSpec:
        shape, layers = (config.vocab_size, config.hidden_size), range(config.num_hidden_layers)
        outer = _reading(config, "", "hc_head", "norm") | {
            "head": TensorSpec("head.weight", shape, Role.FRAGILE)
        }
        for n in layers[: config.num_hash_layers]:  # outside their layers, so that they are always at hand
            choices = config.vocab_size, config.num_experts_per_tok
            outer[f"hash_{n}"] = TensorSpec(
                f"layers.{n}.ffn.gate.tid2eid", choices, Role.VECTOR, published="I64"
            )
        specs = [
            _layer_spec(config, f"layers.{n}", config.compress_ratios[n], n < config.num_hash_layers)
            for n in layers
        ]
        drafters = [_mtp_spec(config), _dspark_spec(config)] if config.num_nextn_predict_layers else []
        likely, other, *_ = *drafters[bool(config.dspark_block_size) :], None, None
        unused = (f"mtp.{DSPARK_STAGES - 1}.confidence_head.",)
        embedding = TensorSpec("embed.weight", shape, Role.FRAGILE)
        return WeightSpec(
            embedding, outer, specs, likely, other_draft=other, unused=unused, vendor=Vendor.DEEPSEEK
        )

    def embed(self, graph: Graph) -> Residual:
        self.expect_hashed(graph, 0)
        return Residual(self.streams(self.embedded(graph)))

    def streams(self, x: Tensor) -> Tensor:
        return x.broadcast_to(self.config.hc_mult, x.size).contiguous()

    def layer(self, w: Layer, residual: Residual) -> Residual:
        x, tapped = residual
        x = self.stage(w, x, Stage(self.config.compress_ratios[w.number]))
        if self.dspark and w.number in self.config.tapped:
            tapped += ((w.number, blend(x, w.graph.constant([1 / x.shape[0]] * x.shape[0]))),)
        return Residual(x, tapped)

    def stage(self, w: Layer, x: Tensor, stage: Stage) -> Tensor:  # x: [streams, hidden]
        h, writing = self.read(w, x, "input")
        x = self.write(x, self.attention(w, h, stage), writing)

        h, writing = self.read(w, x, "post_attention")
        topk_ids, topk_weights = self.choose(w, h)
        routed = self.experts(w, h, shift_ids(topk_ids, stage.first_expert), topk_weights)
        if not self.expect_hashed(w.graph, w.number + 1):
            self.prefetch(w, Residual(x))
        return self.write(x, mlp(w, h, self.activation()) + routed.result(), writing)

    def read(self, w: Layer, x: Tensor, point: str) -> tuple[Tensor, Tensor]:
        """A sublayer's input, a blend of the streams, and the logits that say how to write its output."""
        mix, scales, bias, norm = _named(w, point, "mix", "scales", "biases", "norm")
        raw, n = mix(self.norm(x, x.size)), x.shape[0]
        kinds = raw[:n], raw[n : 2 * n], raw[2 * n :]  # to read, to write and to mix
        logits = concat(*(kind * scale for kind, scale in zip(kinds, scales, strict=False))) + bias
        return self.norm(read_streams(x, logits, self.config.hc_eps), norm), logits

    def write(self, x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
        return write_streams(x, y, logits, self.config.hc_sinkhorn_iters, self.config.hc_eps)

    def hashed(self, graph: Graph, layer: int) -> Tensor | None:
        if f"hash_{layer}" not in (outer := self.outer(graph)):
            return None
        error = f"Layer {layer}'s tid2eid names an expert that isn't there. Download the model again."
        return look_up_ids(getattr(outer, f"hash_{layer}"), self.config.n_routed_experts, error)

    def expect_hashed(self, graph: Graph, layer: int) -> bool:
        """These are certain, so they are always worth prefetching."""
        if topk_ids := self.hashed(graph, layer):
            expect(self.expert_layer(layer), topk_ids, certain=True)
        return topk_ids is not None

    def choose(self, w: Layer, h: Tensor) -> tuple[Tensor, Tensor]:
        config, scores = self.config, sqrt(softplus(w.router(h)))
        topk_ids = (
            self.hashed(w.graph, w.number) or top_k(scores + w.router_bias, config.num_experts_per_tok)[0]
        )
        return topk_ids, normalize(gather(scores, topk_ids), config.routed_scaling_factor)

    def route(self, w: Layer, residual: Residual) -> Routing:
        h, _ = self.read(w, residual.streams, "post_attention")
        return Routing(h, *self.choose(w, h))

    def attention(self, w: Layer, h: Tensor, stage: Stage) -> Tensor:
        config, rope = self.config, self.far_rope if stage.ratio else self.near_rope
        dim, ends = config.head_dim, -config.qk_rope_head_dim
        q_latent, window = self.norm(w.q_a(h), w.q_norm), self.window(w, h, stage)
        entries = self.compress(w, h, "pool", dim) if stage.ratio else None

        def index_queries() -> tuple[Tensor, Tensor]:
            return rope(w.index_q(q_latent).reshape(config.index_n_heads, -1), ends), w.index_weights(h)

        selection = None
        if stage.ratio == FINE:
            selection = select(
                self.compress(w, h, "index", config.index_head_dim), config.index_topk, index_queries
            )
        q = rope(self.norm(w.q_b(q_latent), dim).reshape(-1, dim), ends)
        out = latent_attention(q, dim**-0.5, entries, selection, window=window, sinks=w.sinks)
        out = rope.undo(out, ends)  # the values were keys, and turned with them
        projected: Tensor = w.o(w.o_groups(out))
        return projected

    def window(self, w: Layer, h: Tensor, stage: Stage) -> Window:
        config, rope = self.config, self.far_rope if stage.ratio else self.near_rope
        keys = rope(self.norm(w.kv(h), w.kv_norm), -config.qk_rope_head_dim)
        return Window(f"{w.name} window", keys, config.sliding_window, stage.earliest, stage.block)

    def compress(self, w: Layer, h: Tensor, key: str, width: int) -> Entries:
        """An entry has its first token's position. A fine one also pools the tokens of the one before."""
        values, gates, biases, norm = _named(w, key, "values", "gates", "biases", "norm")
        name, ratio = f"{w.name} {key}", biases.shape[0]
        entry = self.norm(softmax_pool(name, concat(values(h), gates(h)), biases, width), norm)
        return cached(name, self.far_rope(entry, -self.config.qk_rope_head_dim, shift=1 - ratio), ratio)

    def finish(self, w: Layer, residual: Residual) -> Tensor:
        return self.read(w, residual.streams, "")[0]

    # The first release drafts with one more layer, which takes a token and the streams before it. DSpark's
    # three layers turn a token and noise into a block, and a chain ties each draft token to the last.

    @property
    def dspark(self) -> bool:
        return bool(self.drafts and (spec := self.layout.spec.draft) and "context" in spec.dense)

    @property
    def mtp_depth(self) -> int:
        return (self.config.dspark_block_size or 5) if self.dspark else super().mtp_depth

    @property
    def mtp_stages(self) -> list[Stage]:
        experts = self.config.n_routed_experts
        return (
            [Stage(0, n * experts, block=True) for n in range(DSPARK_STAGES)]
            if self.dspark
            else [Stage(earliest=1)]
        )

    def update_mtp_state(self, w: Layer, residual: Residual, hidden: Tensor) -> None:
        """The drafter's windows need only its keys, and so neither its attention nor its experts."""
        if self.dspark:
            means = dict(residual.tapped)
            h = self.norm(
                w.context(concat(*(means[number] for number in self.config.tapped))), w.context_norm
            )
        else:
            h, _ = self.read(w.stage(0), self.join(w, previous("streams", residual.streams)), "input")
        for n, stage in enumerate(self.mtp_stages):
            self.window(w.stage(n), h, stage).write()

    def join(self, w: Layer, x: Tensor) -> Tensor:
        embedded = zero_before(self.embedded(w.graph), 2)  # as in vLLM
        embedded = w.join_embedding(self.norm(embedded, w.embedding_norm))
        streams = [w.join_hidden(stream) + embedded for stream in self.norm(x, w.hidden_norm)]
        return concat(*streams).reshape(*x.shape)

    def mtp_graphs(self) -> dict[str, Traced]:
        config = self.config

        def draft(graph: Graph) -> Tensor:
            w = self.mtp_weights(graph)
            x = self.join(w, recall("streams", graph, config.hc_mult, config.hidden_size))
            keep("streams", x := self.stage(w.stage(0), x, *self.mtp_stages))
            return self.finish(w, Residual(x))

        def block(graph: Graph) -> Tensor:
            w, x, graph.together = self.mtp_weights(graph), self.streams(self.embedded(graph)), self.mtp_depth
            for n, stage in enumerate(self.mtp_stages):
                x = self.stage(w.stage(n), x, stage)
            return self.finish(w, Residual(x))

        def chain(graph: Graph) -> Tensor:
            w, logits = self.mtp_weights(graph), self.head(self.outer(graph), graph.input(config.hidden_size))
            biases: Tensor = w.chain_out(w.chain_in.embed())
            return logits + biases

        return {"block": block, "chain": chain} if self.dspark else {"draft": draft}

    def propose(self, drafts: list[DraftRequest]) -> Iterator[Rows]:
        config, hidden = self.config, np.empty((0, 0, 0), np.float32)
        if self.dspark:
            noise = [min(config.dspark_noise_token_id, config.vocab_size - 1)] * (self.mtp_depth - 1)
            blocks = [(each.sequence, len(each.sequence.tokens), [each.tokens[0], *noise]) for each in drafts]
            hidden = self.run("block", blocks).reshape(len(drafts), self.mtp_depth, -1)
        for depth, going in by_depth(drafts):
            spans = [
                (each.sequence, len(each.sequence.tokens) + depth, [each.tokens[depth]]) for each in going
            ]
            if self.dspark:
                yield self.run("chain", spans, hidden[: len(going), depth])
            else:
                yield self.logits(self.run("draft", spans))


def _named(w: Layer, prefix: str, *keys: str) -> list[Any]:
    return [getattr(w, f"{prefix}_{key}" if prefix else key) for key in keys]


def _reading(config: DeepSeekConfig, point: str, name: str, norm: str) -> dict[str, TensorSpec]:
    """What `read` takes at a point. The nameless one, before the head, writes nothing back."""
    streams, hidden = config.hc_mult, config.hidden_size
    outputs, scales = (streams * (2 + streams), 3) if point else (streams, 1)
    tensors = {
        "mix": TensorSpec(f"{name}_fn", (outputs, streams * hidden), Role.ROUTER, published="F32"),
        "biases": TensorSpec(f"{name}_base", (outputs,), Role.VECTOR, published="F32"),
        "scales": TensorSpec(f"{name}_scale", (scales,), Role.VECTOR, published="F32"),
        "norm": TensorSpec(f"{norm}.weight", (hidden,), Role.VECTOR),
    }
    return {f"{point}_{key}" if point else key: tensor for key, tensor in tensors.items()}


def _layer_spec(
    config: DeepSeekConfig, prefix: str, ratio: int = 0, hashed: bool = False, role: Role = Role.DENSE
) -> LayerSpec:
    hidden, width, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    heads, dim, rank = config.num_attention_heads, config.head_dim, config.q_lora_rank
    layer = Scope(prefix, role, FP8)
    matrix, vector = layer.matrix, layer.vector

    def compressor(key: str, name: str, dim: int, role: Role) -> dict[str, TensorSpec]:
        channels, own = dim * (2 if ratio == FINE else 1), Scope(f"{prefix}.{name}", role)
        return {
            f"{key}_values": own.matrix("wkv", channels, hidden),
            f"{key}_gates": own.matrix("wgate", channels, hidden),
            f"{key}_biases": own.vector("ape", ratio, channels, published="F32"),
            f"{key}_norm": own.vector("norm.weight", dim),
        }

    groups, narrow = config.o_groups, config.o_lora_rank
    dense = {
        **_reading(config, "input", f"{prefix}.hc_attn", f"{prefix}.attn_norm"),
        **_reading(config, "post_attention", f"{prefix}.hc_ffn", f"{prefix}.ffn_norm"),
        "q_a": matrix("attn.wq_a", rank, hidden),
        "q_norm": vector("attn.q_norm.weight", rank),
        "q_b": matrix("attn.wq_b", heads * dim, rank),
        "kv": matrix("attn.wkv", dim, hidden),
        "kv_norm": vector("attn.kv_norm.weight", dim),
        "sinks": vector("attn.attn_sink", heads, published="F32"),
        "o_groups": matrix(
            "attn.wo_a", groups * narrow, heads * dim // groups, heads=Heads(groups, range(narrow))
        ),
        "o": matrix("attn.wo_b", hidden, groups * narrow),
        "router": layer.router("ffn.gate", count, hidden),
        **layer.mlp("ffn.shared_experts", hidden, width, NUMBERED).tensors,
    }
    if not hashed:
        dense["router_bias"] = vector("ffn.gate.bias", count, published="F32")
    if ratio:
        dense |= compressor("pool", "attn.compressor", dim, role)
    if ratio == FINE:
        heads, dim = config.index_n_heads, config.index_head_dim
        dense |= compressor("index", "attn.indexer.compressor", dim, Role.FRAGILE)
        indexer = Scope(f"{prefix}.attn.indexer", Role.FRAGILE)
        dense["index_q"] = indexer._replace(published=FP8).matrix("wq_b", heads * dim, rank)
        dense["index_weights"] = indexer.matrix("weights_proj", heads, hidden)
    routed = Scope(f"{prefix}.ffn.experts", Role.EXPERT, MXFP4 if config.expert_dtype == "fp4" else FP8)
    return LayerSpec(dense, [routed.mlp(str(n), hidden, width, NUMBERED) for n in range(count)])


def _drafter_spec(config: DeepSeekConfig, stages: int, own: dict[str, TensorSpec]) -> LayerSpec:
    layers = [_layer_spec(config, f"mtp.{n}", role=Role.FRAGILE) for n in range(stages)]
    dense = {f"{n}.{key}": tensor for n, layer in enumerate(layers) for key, tensor in layer.dense.items()}
    experts = [expert for layer in layers for expert in layer.experts]
    last = f"mtp.{stages - 1}"
    return LayerSpec(dense | own | _reading(config, "", f"{last}.hc_head", f"{last}.norm"), experts)


def _mtp_spec(config: DeepSeekConfig) -> LayerSpec:
    hidden = config.hidden_size
    own = {
        "join_embedding": TensorSpec("mtp.0.e_proj.weight", (hidden, hidden), Role.FRAGILE, published=FP8),
        "join_hidden": TensorSpec("mtp.0.h_proj.weight", (hidden, hidden), Role.FRAGILE, published=FP8),
        "embedding_norm": TensorSpec("mtp.0.enorm.weight", (hidden,), Role.VECTOR),
        "hidden_norm": TensorSpec("mtp.0.hnorm.weight", (hidden,), Role.VECTOR),
    }
    return _drafter_spec(config, 1, own)


def _dspark_spec(config: DeepSeekConfig) -> LayerSpec:
    hidden, chain = config.hidden_size, (config.vocab_size, config.dspark_markov_rank)
    context, last = (hidden, len(config.tapped) * hidden), f"mtp.{DSPARK_STAGES - 1}"
    own = {
        "context": TensorSpec("mtp.0.main_proj.weight", context, Role.FRAGILE, published=FP8),
        "context_norm": TensorSpec("mtp.0.main_norm.weight", (hidden,), Role.VECTOR),
        "chain_in": TensorSpec(f"{last}.markov_head.markov_w1.weight", chain, Role.FRAGILE),
        "chain_out": TensorSpec(f"{last}.markov_head.markov_w2.weight", chain, Role.FRAGILE),
    }
    return _drafter_spec(config, DSPARK_STAGES, own)
