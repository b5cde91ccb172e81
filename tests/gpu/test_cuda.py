"""CUDA without a card: the compiler, and Numba's simulator."""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution

import pytest
import tiny
from support import ROOT

import coli
from coli.kernels.activations import clamped_swiglu, situ, swiglu
from coli.kernels.encodings import ENCODINGS, F32, MXFP4, NVFP4, Q4
from coli.kernels.gpu.middles import Middle
from coli.kernels.gpu.products import MANY_ROWS, Product

if not os.environ.get("CI"):
    pytest.importorskip("numba_cuda")

CAPABILITIES = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0)]
PRODUCTS = [Product(encoding, rows) for encoding in ENCODINGS.values() for rows in (1, MANY_ROWS)]
MIDDLES = [Middle(swiglu(), F32), Middle(swiglu(), Q4), Middle(swiglu(), NVFP4)]
MIDDLES += [Middle(clamped_swiglu(10.0), MXFP4), Middle(situ(4.0, 25.0), MXFP4)]


@pytest.mark.parametrize(
    "kernel", PRODUCTS + MIDDLES, ids=lambda each: f"{type(each).__name__}-{each.encoding.name}"
)
def test_kernels_compile_to_ptx_with_exact_arithmetic(kernel, tmp_path):
    from numba.cuda import compiler

    from coli.devices.cuda import SIGNATURE, function_of

    # As `compile_ptx` does, but with one run of Numba's own slow part for all capabilities.
    function, least = function_of(kernel, tmp_path)[0], CAPABILITIES[0]
    library, _ = compiler._compile_pyfunc_with_fixup(function, SIGNATURE, device=False, cc=least, abi="numba")
    for capability in CAPABILITIES:
        (ptx,) = library.get_asm_strs(cc=capability)
        assert ".target sm_{}{}".format(*capability) in ptx and ".entry" in ptx
        assert ("dp4a.s32.s32" in ptx) == (kernel in PRODUCTS and kernel.encoding.integer_inputs)
        floats = set(re.findall(r"\b(?:add|sub|mul|div|fma|mad|rcp)\S*\.f(?:32|64)", ptx))
        assert floats and floats <= {f"{name}.rn.f32" for name in ("add", "sub", "mul", "div")}
    (tmp_path / "kernel.ptx").write_text(ptx)
    ptxas = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    command = ptxas, "--verbose", "-arch=sm_90", "kernel.ptx"
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes stack frame, 0 bytes spill stores" in report


def test_in_the_simulator(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    tiny.model("granite", vocab_size=16, **sizes).save_pretrained(tmp_path / "source")
    model = coli.convert(tmp_path / "source", tmp_path / "model").folder
    result = subprocess.run(
        [sys.executable, ROOT / "tests" / "simulated_cuda.py", model],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == [*ENCODINGS, "activations", "cards"]
