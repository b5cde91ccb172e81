"""A program for NUMBA_ENABLE_CUDASIM=1, which must be set before Numba is imported. It prints what passed."""

import sys
import warnings

import gpus
from numba import cuda
from support import same_bits

import coli
from coli.kernels.activations import clamped_swiglu, situ, swiglu
from coli.kernels.encodings import ENCODINGS, Q4

sys.setswitchinterval(1e-3)  # each of a kernel's threads is one of Python's, and a loop polls them
warnings.simplefilter("ignore", RuntimeWarning)  # words wrap around on purpose
card = gpus.device("cuda")
for name, encoding in ENCODINGS.items():
    gpus.check_matrix(card, encoding, 20, 17 * encoding.group if encoding is Q4 else 70, (1, 5))
    gpus.check_experts(card, encoding, swiglu(), 16, 16, 1)
    print(name)
for activation in (clamped_swiglu(10.0), situ(4.0, 25.0)):
    gpus.check_experts(card, Q4, activation, 16, 16, 1)
print("activations")

cuda.gpus = [*cuda.gpus] * 2
tokens = [3, 1, 4]
with coli.load(sys.argv[1]) as engine:
    expected = engine.logits(tokens)
with coli.load(sys.argv[1], device="cuda", vram="29kB,12kB", history="off") as engine:
    assert [share.quotas for share in engine.vram.shares] == [[4], [2]], engine.summary
    assert same_bits(engine.logits(tokens), expected)
    assert engine.runner.cache.traffic.by_tier["cuda"] and not engine.runner.memory.vram.failed
print("cards")
