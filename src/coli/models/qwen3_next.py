"""Qwen3-Next and Coder-Next (Alibaba): as Qwen3.5, but the delta net's projections are joined by key head."""

from dataclasses import dataclass
from typing import ClassVar

from coli.checkpoint.weight_spec import Role, TensorSpec
from coli.compute.graph.builder import Tensor
from coli.compute.graph.ops.rowwise import concat
from coli.models.qwen3_5 import Qwen35, Qwen35Config
from coli.models.tensors import Scope
from coli.models.weights import Layer


@dataclass(frozen=True, kw_only=True)
class QwenNextConfig(Qwen35Config):
    joined_qkvz: bool = True  # llama.cpp's converter takes that matrix apart

    stacked_experts: ClassVar[bool] = False


class QwenNext(Qwen35[QwenNextConfig]):
    config_class = QwenNextConfig

    def project_linear(self, w: Layer, h: Tensor) -> list[Tensor]:
        heads, dim = self.config.linear_num_key_heads, self.config.linear_key_head_dim
        if self.config.joined_qkvz:
            joined, gates = w.qkvz(h).reshape(heads, -1), w.rate_and_decay(h)
            end = 2 * dim + self.config.linear_widths[1] // heads
            qkv = concat(
                *(
                    part.reshape(-1)
                    for part in (joined[:, :dim], joined[:, dim : 2 * dim], joined[:, 2 * dim : end])
                )
            )
            gate = joined[:, end:].reshape(-1)
        else:
            qkv, gate, gates = w.qkv(h), w.output_gate(h), w.rate_and_decay(h)
        return [qkv, gate, *(gates.reshape(heads, 2, -1)[:, half].reshape(-1) for half in range(2))]

    @classmethod
    def linear_tensors(cls, config: QwenNextConfig, scope: Scope) -> dict[str, TensorSpec]:
        tensors, hidden = super().linear_tensors(config, scope), config.hidden_size
        rows = len(tensors.pop("rate").rows) + len(tensors.pop("decay").rows)
        tensors["rate_and_decay"] = Scope(scope.prefix, Role.FRAGILE).matrix("in_proj_ba", rows, hidden)
        if config.joined_qkvz:
            rows = len(tensors.pop("qkv").rows) + len(tensors.pop("output_gate").rows)
            tensors["qkvz"] = scope.matrix("in_proj_qkvz", rows, hidden)
        return tensors
