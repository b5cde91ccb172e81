"""A program for NUMBA_ENABLE_CUDASIM=1, which must be set before Numba is imported. It prints what passed."""

import os
import sys
import warnings

import gpus
import simulated_ptx
from stand_in_driver import Driver
from support import Notices, same_bits

import coli
from coli.compute.cpu.activations import reglu, swiglu
from coli.compute.encodings import ENCODINGS, Q4
from coli.compute.gpu import cubins, cuda, discovery, selection
from coli.compute.gpu.kernels import matmul
from coli.compute.selfcheck import ACTIVATIONS
from coli.engine.loader import planner

sys.setswitchinterval(1e-3)  # each of a kernel's threads is one of Python's, and a loop polls them
warnings.simplefilter("ignore", RuntimeWarning)  # words wrap around on purpose
sys.modules["coli.compute.gpu.kernels.ptx"] = simulated_ptx
cubins.cubin = lambda kernel, *_: cubins.source_of(kernel).encode() + b"\0"
cuda.driver = driver = Driver([500_029_000, 500_012_000])  # of which 500 MB are left to the desktop
cuda._PIECE, discovery.has_sign_of, selection.measure = 500, lambda _kind: True, lambda *_: None

card = gpus.device("cuda")
gpus.check_matrix(card, Q4, 20, 17 * Q4.group, (1, 5))
matmul._SLICES = 2  # from here on, since the simulator's time goes with the square of a block's threads
card._kernels.clear()
for name, encoding in ENCODINGS.items():
    gpus.check_matrix(card, encoding, 20, 70, (1, 5))
    gpus.check_experts(card, encoding, swiglu(), 16, 16, 1)
    print(name)
for activation in ACTIVATIONS[1:]:
    gpus.check_experts(card, Q4, activation, 16, 16, 1, biased=True, gated=activation != reglu())
print("activations")
assert not (driver.memory[0] or driver.pinned or driver.contexts) and card.allocate(1 << 30) is None
print("memory")

planner.check_device = lambda *_: None  # as the lines above have
tokens, notices = [3, 1, 4], Notices()
with coli.load(sys.argv[1]) as engine:
    expected = engine.logits(tokens)
os.environ |= {"COLI_DEVICE": "", "COLI_CUDA": "1"}  # colibri's name for --device cuda
with coli.load(sys.argv[1], history="off", progress=notices) as engine:
    assert [share.quotas for share in engine.vram.gpus] == [[4], [2]], engine.summary
    assert same_bits(engine.logits(tokens), expected) and notices.said == [
        "Taking colibri's COLI_CUDA=1 as COLI_DEVICE=cuda."
    ]
    assert engine.runner.cache.traffic.by_tier["cuda"] > 4
    print("cards")
    driver.lost.add(0)
    assert same_bits(engine.logits(tokens), expected)
    assert "Simulator #0 (cuda) failed: CUDA_ERROR_LAUNCH_TIMEOUT" in notices
    print("loss")
