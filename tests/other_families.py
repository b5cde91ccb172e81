"""Families that only tests have, for the operations that none of coli's own uses."""

from dataclasses import dataclass, replace
from typing import Literal

from coli.checkpoint.weight_spec import Expert, LayerSpec, Role, TensorSpec, WeightSpec
from coli.compute.cpu.activations import clamped_swiglu, reglu
from coli.compute.graph.ops.attention import attention
from coli.compute.graph.ops.experts import Groups
from coli.models.base import Routing
from coli.models.config import GroupedQueryConfig
from coli.models.grouped_query import GroupedQueryModel
from coli.models.layers import mlp, project, sigmoid_router, softmax_router
from coli.models.tensors import Scope, attention_tensors, decoder_spec

FAMILIES = {"gpt_oss": "other_families:GptOss", "nemotron_h": "other_families:Nemotron"}


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(GroupedQueryConfig):
    layer_types: list[Literal["sliding_attention", "full_attention"]]
    sliding_window: int
    swiglu_alpha: float
    swiglu_limit: float

    aliases = {"num_experts": "num_local_experts"}  # noqa: RUF012
    implemented = {"attention_bias": (True,), "hidden_act": ("silu",), "rope_type": ("default",)}  # noqa: RUF012


class GptOss(GroupedQueryModel):
    """Unquantised, and without YaRN. Its experts are published transposed, with gate and up taking turns."""

    config_class = GptOssConfig

    @staticmethod
    def tensors(config):
        count, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size

        def matrix(name, n, inputs, outputs, own):
            bias = TensorSpec(f"{name}_bias", (count, outputs), Role.VECTOR, range(n, n + 1), transposed=own)
            rows = range(n * inputs, (n + 1) * inputs)
            return TensorSpec(name, (count, inputs, outputs), Role.EXPERT, rows, transposed=own, bias=bias)

        def expert(name, n):
            turns = (range(first, 2 * width, 2) for first in (0, 1))
            gate, up = (matrix(f"{name}.gate_up_proj", n, hidden, 2 * width, own) for own in turns)
            return Expert(gate, up, matrix(f"{name}.down_proj", n, width, hidden, range(hidden)))

        def layer(scope):
            dense = attention_tensors(config, scope)
            dense["sinks"] = scope.vector("self_attn.sinks", config.num_attention_heads)
            dense["router"] = scope.router("mlp.router", count, hidden)
            for key in ("q", "k", "v", "o", "router"):
                name, (rows, _) = dense[key].name.replace("weight", "bias"), dense[key].shape
                dense[f"{key}_bias"] = TensorSpec(name, (rows,), Role.VECTOR)
            return LayerSpec(dense, [expert(f"{scope.prefix}.mlp.experts", n) for n in range(count)])

        layers = [layer(Scope(f"model.layers.{n}")) for n in range(config.num_hidden_layers)]
        return decoder_spec(config, layers)

    def activation(self):
        return clamped_swiglu(self.config.swiglu_limit, self.config.swiglu_alpha, shift=1.0)

    def attention(self, w, h):
        config = self.config
        q, k, v = (each.reshape(-1, config.head_dim) for each in project(w, h, "q", "k", "v"))
        window = config.sliding_window if config.layer_types[w.number] == "sliding_attention" else None
        return w.o(attention(w.name, self.rope(q), self.rope(k), v, window=window, sinks=w.sinks)) + w.o_bias

    def route(self, w, x):
        h = self.norm(x, w.post_attention_norm)
        return Routing(h, *softmax_router(w.router(h) + w.router_bias, self.config.num_experts_per_tok, True))


@dataclass(frozen=True, kw_only=True)
class NemotronConfig(GroupedQueryConfig):
    layers_block_type: list[Literal["full_attention", "moe"]]
    moe_intermediate_size: int
    moe_shared_expert_intermediate_size: int
    n_group: int
    topk_group: int
    routed_scaling_factor: float

    aliases = {"num_experts": "n_routed_experts", "rms_norm_eps": "layer_norm_epsilon"}  # noqa: RUF012

    @classmethod
    def normalise(cls, content):
        own = {
            key: content[key] for key in (*cls.__dataclass_fields__, *cls.aliases.values()) if key in content
        }
        return own | {"num_hidden_layers": len(content["layers_block_type"])}


class Nemotron(GroupedQueryModel):
    """Without Mamba. A layer is attention without rope, or ungated experts; the shared one has biases."""

    config_class = NemotronConfig

    @staticmethod
    def tensors(config):
        count, hidden = config.num_experts, config.hidden_size

        def ungated(scope, width, biased=False):
            up, down = (
                replace(
                    scope.matrix(name, *shape),
                    bias=scope.vector(f"{name}.bias", shape[0]) if biased else None,
                )
                for name, shape in (("up_proj", (width, hidden)), ("down_proj", (hidden, width)))
            )
            return Expert(up, up, down)

        def layer(prefix, kind):
            dense, mixer = {"norm": Scope(prefix).vector("norm.weight", hidden)}, Scope(f"{prefix}.mixer")
            if kind != "moe":
                usual = attention_tensors(config, mixer)
                return LayerSpec(
                    dense | {key: mixer.matrix(f"{key}_proj", *usual[key].shape) for key in "qkvo"}, []
                )
            shared = Scope(f"{mixer.prefix}.shared_experts")
            dense |= ungated(shared, config.moe_shared_expert_intermediate_size, biased=True).tensors
            dense["router"] = mixer.router("gate", count, hidden)
            dense["router_bias"] = mixer.vector("gate.e_score_correction_bias", count)
            scopes = (Scope(f"{mixer.prefix}.experts.{n}", Role.EXPERT) for n in range(count))
            return LayerSpec(dense, [ungated(scope, config.moe_intermediate_size) for scope in scopes])

        layers = [layer(f"backbone.layers.{n}", kind) for n, kind in enumerate(config.layers_block_type)]
        head = TensorSpec("lm_head.weight", (config.vocab_size, hidden), Role.FRAGILE)
        outer = {"norm": Scope("backbone").vector("norm_f.weight", hidden), "head": head}
        return WeightSpec(replace(head, name="backbone.embeddings.weight"), outer, layers)

    def activation(self):
        return reglu()

    def layer(self, w, x):
        if "router" not in w:
            qkv = project(w, self.norm(x, w.norm), "q", "k", "v")
            return x + w.o(attention(w.name, *(each.reshape(-1, self.config.head_dim) for each in qkv)))
        routed = self.experts(w, *(routing := self.route(w, x)))
        self.prefetch(w, x)
        return x + mlp(w, routing.h, self.activation()) + routed.result()

    def route(self, w, x):
        config, h = self.config, self.norm(x, w.norm)
        k, groups = config.num_experts_per_tok, Groups(config.n_group, config.topk_group, summed=2)
        scaling = config.norm_topk_prob, config.routed_scaling_factor
        return Routing(h, *sigmoid_router(w.router(h), w.router_bias, k, *scaling, groups))
