"""How hard a loaded model's routing is on the cache and on guessing ahead."""

from dataclasses import dataclass

import numpy as np
from support import watching_experts

from coli.compute.cpu.fused_moe import FusedMoe
from coli.compute.cpu.jit import IntRows
from coli.engine.api import Engine
from coli.memory.learning.replay import lru_hits
from coli.memory.learning.traces import LayerRequest


@dataclass
class Routing:
    """By layer, each token's experts [tokens, k], and the guess at them from the layer before.

    A guess takes that layer's input to its experts. So there is none where each layer mixes its own input.
    """

    chosen: dict[int, IntRows]
    guessed: dict[int, IntRows]

    @classmethod
    def observe(cls, engine: Engine, tokens: list[int]) -> "Routing":
        """One pass over the tokens, which routes them exactly as decoding them in turn would."""
        runner, config = engine.runner, engine.runner.model.config
        weights = runner.memory.weights
        seen: tuple[dict[int, list[IntRows]], ...] = {}, {}
        offset = "post_attention_norm" in runner.model.offset_norms

        def watch(layer: int, moe: FusedMoe) -> None:
            seen[0].setdefault(layer, []).append(moe.topk_ids.copy())
            if layer + 1 == config.num_hidden_layers:
                return
            own_norm, after = weights.layer(layer).post_attention_norm + offset, weights.layer(layer + 1)
            if hasattr(after, "router") and not hasattr(after, "post_attention_mix_up"):
                scores = after.router(moe.x * ((after.post_attention_norm + offset) / own_norm))
                if hasattr(after, "router_bias"):
                    scores = 1 / (1 + np.exp(-scores)) + after.router_bias
                guess = np.argsort(-scores, kind="stable")[:, : config.num_experts_per_tok]
                seen[1].setdefault(layer + 1, []).append(guess.copy())

        with (
            watching_experts(engine, watch),
            runner.sequence() as sequence,
            runner.progress.task("Routing", len(tokens)) as advance,
        ):
            for start in range(0, len(tokens), rows := runner.plan.chunk_rows):
                # With every row's output, or else the last layer's experts would see just one.
                runner.forward([(sequence, tokens[start : start + rows])], advance)
        return cls(*({layer: np.concatenate(blocks) for layer, blocks in by.items()} for by in seen))

    def last(self, tokens: int) -> "Routing":
        return Routing(*({n: rows[-tokens:] for n, rows in by.items()} for by in (self.chosen, self.guessed)))

    def hit_rates(self, slots: int) -> list[float]:
        """Of each layer under LRU, from cold: a measure of the routing that no change of policy moves."""
        return [
            sum(lru_hits([LayerRequest(row) for row in chosen.tolist()], slots)) / chosen.size
            for chosen in self.chosen.values()
        ]

    def recalls(self) -> list[float]:
        return [
            float((self.chosen[layer][:, :, None] == guessed[:, None]).any(axis=2).mean())
            for layer, guessed in self.guessed.items()
        ]

    def touched(self) -> list[int]:
        return [len(np.unique(chosen)) for chosen in self.chosen.values()]
