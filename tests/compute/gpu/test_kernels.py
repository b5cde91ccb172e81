"""A device's kernels give the CPU's bits."""

from dataclasses import dataclass

import gpus
import numpy as np
import pytest

from coli.compute.cpu.activations import reglu, swiglu
from coli.compute.encodings import ENCODINGS, NVFP4, Q4, Q8
from coli.compute.gpu import Launch
from coli.compute.gpu.allocator import DeviceAllocator
from coli.compute.selfcheck import ACTIVATIONS

pytestmark = pytest.mark.gpu


@pytest.fixture
def device(kind):
    return gpus.device(kind)


@pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)
def test_every_encoding_in_any_shape(device, encoding):
    random = np.random.default_rng(0)
    for rows, columns in [(1, 1), (16, 64), (300, 1100), *random.integers(1, 400, (3, 2)).tolist()]:
        gpus.check_matrix(device, encoding, rows, columns, (1, 3, 4, 17))
    for rows in (1, 2, 30):
        gpus.check_experts(device, encoding, swiglu(), *random.integers(20, 200, 2).tolist(), rows)


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_the_other_activations(device, activation):
    gpus.check_experts(device, Q4, activation, 72, 150, 40)


@pytest.mark.parametrize("rows", [1, 40])
def test_biases_and_experts_without_a_gate(device, rows):
    gpus.check_experts(device, Q4, swiglu(), 72, 300, rows, biased=True)
    gpus.check_experts(device, Q4, reglu(), 300, 72, rows, biased=True, gated=False)


def test_heads(device):
    gpus.check_matrix(device, Q8, 20, 36, (1, 9), heads=6)


@pytest.mark.parametrize("encoding", [Q4, NVFP4], ids=lambda encoding: encoding.name)
def test_more_than_fits_a_binding_a_submission_or_a_queue(device, encoding, monkeypatch):
    monkeypatch.setattr(device, "largest_buffer_bytes", 3000)
    gpus.check_matrix(device, encoding, 700, 200, (1, 20), work=50_000)
    monkeypatch.setattr(device, "largest_buffer_bytes", 30_000)
    gpus.check_experts(device, encoding, swiglu(), 70, 90, 50, work=20_000)


@dataclass(frozen=True)
class Arithmetic:
    threads: int = 64

    def write(self, p):
        count, results = p.arguments(2)
        n = p.column * self.threads + p.thread
        a, b, c = (p.work[n + count * part].as_float for part in range(3))
        for part, value in enumerate([a / b, a * b + c, a + b - a, a / 3]):
            p.work[results + n + count * part] = value.bits


def test_each_float_step_is_rounded_by_itself(device):
    count, random = 64 * 500, np.random.default_rng(0)
    a, b, c = given = (random.standard_normal((3, count)) * 2.0 ** random.integers(-9, 9, (3, count))).astype(
        "f4"
    )
    a[:3], b[:3] = (0, 1, 3e30), (2, 1, 1e-3)
    with DeviceAllocator(device) as allocator:
        queue, unused = allocator.queue(28 * count), allocator.reserve(4)
        allocator.allocate()
        launch = Launch(Arithmetic(), unused.base.buffer, count // 64, 1, (count, 3 * count))
        queue.start([given.ravel().view(np.uint32)], [launch], 4 * count)
        found = queue.finish().view(np.float32).reshape(4, count)
        assert np.array_equal(found, [a / b, a * b + c, a + b - a, a / 3])
