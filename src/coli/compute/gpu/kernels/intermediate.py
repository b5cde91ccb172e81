"""An expert's intermediate: the activation, and then the CPU's `quantize_activations`, step for step.

A job is a row. The arguments are the offsets of the first row's outputs of gate and of up, the distance to
the next row's, their length, and the offset and length of the first row's result.
"""

from dataclasses import dataclass

from coli.compute.cpu.activations import Activation, formula
from coli.compute.cpu.vector import nearest
from coli.compute.encodings import Encoding
from coli.compute.gpu.kernels.formulas import on_gpu
from coli.compute.gpu.kernels.program import Kind, Program, Value, absolute, maximum, minimum, where

_INFINITY, _NAN = 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class Intermediate:
    activation: Activation
    encoding: Encoding  # of the matrix that takes it

    @property
    def threads(self) -> int:
        """A block has a group."""
        return self.encoding.group

    def write(self, p: Program) -> None:
        gates, ups, stride, width, results, length = p.arguments(6)
        column = p.column * p.threads + p.thread
        source = p.job * stride + minimum(column, width - 1)
        gate, up = p.work[gates + source].as_float, p.work[ups + source].as_float
        value = on_gpu(formula)(self.activation, gate, up)
        # A driver needn't carry a NaN through a comparison.
        word = where(maximum(absolute(gate).bits, absolute(up).bits) < _INFINITY + 1, value.bits, _NAN)
        word = where(column < width, word, 0)
        target = results + p.job * length + p.column * (self.encoding.input_bytes // 4)
        if self.encoding.integer_inputs:
            _round_to_bytes(p, word, target)
        else:
            p.work[target + p.thread] = word


def _round_to_bytes(p: Program, word: Value, target: Value) -> None:
    values, top = p.shared(p.threads), p.variable(0)
    values[p.thread] = word
    p.barrier()
    with p.when(p.thread < p.threads // 4):  # each makes a quad
        with p.loop(p.threads) as n:
            top.set(maximum(top, values[n] & 0x7FFFFFFF))  # as words, sizes keep their order
        finite = top < _INFINITY
        factor = where(top.as_float < 1e-30, 0, 127 / top.as_float)
        quad, first = p.value(0, Kind.WORD), p.thread // 2 * 8 + p.thread % 2
        for byte in range(4):
            code = on_gpu(nearest)(values[first + 2 * byte].as_float * factor)
            quad |= (where(finite, code, 0).converted() & 255) << 8 * byte
        p.work[target + p.thread] = quad
        with p.when(p.thread.equals(0)):
            p.work[target + p.threads // 4] = where(finite, (top.as_float / 127).bits, _NAN)
