from itertools import accumulate

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import same_bits

from coli.compute.cpu.activations import reglu, swiglu
from coli.compute.cpu.fused_moe import ExpertLayout, FusedMoe, Projection
from coli.compute.cpu.matmul import Matrix
from coli.compute.cpu.thread_pool import thread_pool
from coli.compute.encodings import F32, Q4, Q8
from coli.compute.quant.quantize import quantize

EXPERTS, CHOSEN = 5, 3


class Layer:
    def __init__(self, encoding, hidden, width, rows, biased=(False,) * 3, gated=True):
        random, shapes = np.random.default_rng(rows), [(width, hidden), (width, hidden), (hidden, width)]
        weights = [random.standard_normal(shape, np.float32) / shape[1] ** 0.5 for shape in shapes * EXPERTS]
        self.matrices = [Matrix(quantize(w, encoding), encoding, *w.shape) for w in weights]
        self.biases = [
            random.standard_normal(len(w), np.float32) * has
            for w, has in zip(weights, biased * EXPERTS, strict=True)
        ]
        parts = [
            [each.tiles.ravel() for each in self.matrices],
            [each.view(np.uint8) for each in self.biases],
        ]
        records = [[*parts[0][n : n + 3], *parts[1][n : n + 3]] for n in range(0, 3 * EXPERTS, 3)]
        self.memory, self.gated = np.concatenate([np.concatenate(record) for record in records]), gated
        starts = [0, *accumulate(map(len, records[0]))]
        gate, up, down = (Projection(encoding, starts[n], starts[3 + n] * biased[n]) for n in range(3))
        form, activation = (gate if gated else up, up, down), swiglu() if gated else reglu()
        self.layout = ExpertLayout([form] * EXPERTS, hidden, width, activation)
        self.x = random.standard_normal((rows, hidden), np.float32)
        self.topk_ids = random.random((rows, EXPERTS)).argsort()[:, :CHOSEN].copy()
        self.topk_weights = random.random((rows, CHOSEN), np.float32)

    def run(self, waves=None, rows=slice(None)):
        moe = FusedMoe.of(self.layout, self.x[rows], self.topk_ids[rows], self.topk_weights[rows])
        for wave in waves or [moe.experts]:
            moe.add(self.memory, wave, [expert * len(self.memory) // EXPERTS for expert in wave])
        return moe.result()

    def reference(self):
        total = np.zeros(self.x.shape)
        for expert in range(EXPERTS):
            gate, up = (self.project(3 * expert + n, self.x) for n in range(2))
            silu = torch.nn.functional.silu(torch.tensor(gate)).numpy()
            outputs = self.project(3 * expert + 2, silu * up if self.gated else up.clip(0) ** 2)
            total += outputs * (self.topk_weights * (self.topk_ids == expert)).sum(1, keepdims=True)
        return total

    def project(self, n, x):
        return self.matrices[n](x) + self.biases[n]


@pytest.mark.parametrize("encoding", [Q4, Q8, F32], ids=lambda e: e.name)
@settings(max_examples=25)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 150), st.permutations(range(EXPERTS)))
def test_the_sum_is_right_and_has_the_same_bits_in_any_order(encoding, hidden, width, rows, order):
    layer = Layer(encoding, hidden, width, rows)
    thread_pool.use(1)
    together, expected = layer.run(), layer.reference()
    error = abs(together - expected).max(1) / (abs(expected).max() + 1e-3)
    # A last bit of the activation can tip the rounding of one int8 input, in a rare row.
    assert np.median(error) < 1e-5 and error.max() < (1e-2 if encoding.quantized else 1e-5)
    thread_pool.use(2)
    assert same_bits(layer.run([order[:1], order[1:3], order[3:]]), together)
    assert same_bits(layer.run(rows=slice(-1, None)), together[-1:])


@settings(max_examples=20)
@given(*[st.integers(1, 600)] * 2, st.integers(1, 80), st.tuples(*[st.booleans()] * 3), st.booleans())
def test_any_matrix_may_have_a_bias_and_the_gate_may_be_missing(hidden, width, rows, biased, gated):
    layer = Layer(F32, hidden, width, rows, biased, gated)
    thread_pool.use(1)
    together, expected = layer.run(), layer.reference()
    assert abs(together - expected).max() < 1e-5 * (abs(expected).max() + 1e-3)
    thread_pool.use(2)
    assert same_bits(layer.run([[4], [1, 3, 0, 2]]), together)


def test_experts_are_listed_once_with_the_most_chosen_first():
    layer = Layer(F32, 4, 4, 3)
    topk_ids = np.array([[4, 1, 0], [1, 4, 3], [3, 1, 4]])
    assert FusedMoe.of(layer.layout, layer.x, topk_ids, layer.topk_weights).experts == [1, 4, 3, 0]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9])
def test_what_fixed_point_cannot_hold_becomes_nan(value):
    layer = Layer(Q4, 40, 40, 3)
    layer.x[1] *= value
    assert np.isnan(layer.run()).tolist() == [[False] * 40, [True] * 40, [False] * 40]


def test_ids_and_offsets_are_checked():
    layer = Layer(Q4, 40, 40, 3)
    with pytest.raises(ValueError, match="outside 0 to 4"):
        FusedMoe.of(layer.layout, layer.x, layer.topk_ids + EXPERTS, layer.topk_weights)
    moe = FusedMoe.of(layer.layout, layer.x, layer.topk_ids, layer.topk_weights)
    with pytest.raises(ValueError, match="don't lie in"):
        moe.add(layer.memory, [0], [len(layer.memory) - 1])
