"""The Triton kernel for NF4: in Triton's interpreter, compiled for GPUs, and its check."""

import sys
from types import SimpleNamespace

import pytest
import torch
from processes import start

from minicl import MiniclWarning
from minicl.models import nf4

pytest.importorskip("triton")
INTERPRETED = """
import torch
from minicl.models import nf4

for shape in (48, 100), (3, 7):
    packed, absmax = nf4.quantize(torch.randn(shape))
    for dtype in torch.float32, torch.float16:  # the interpreter rounds bf16 differently
        assert nf4.checked_kernel(packed, absmax, shape, dtype), (shape, dtype)
"""


def test_the_interpreted_kernel_equals_the_plain_path():
    process = start("-c", INTERPRETED, TRITON_INTERPRET="1")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors


@pytest.mark.parametrize(("capability", "dtype"), [(75, "fp16"), (80, "bf16"), (90, "bf16")])
def test_the_kernel_compiles(capability, dtype, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from minicl.models.nf4_kernel import WEIGHTS_PER_PROGRAM, expand_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = ["*u8", "*fp32", "*fp32", f"*{dtype}", "i32", "constexpr", "constexpr"]
    sizes = {"BLOCK": nf4.BLOCK, "SIZE": WEIGHTS_PER_PROGRAM}
    source = triton.compiler.ASTSource(
        expand_kernel, dict(zip(expand_kernel.arg_names, types)), sizes
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert f"sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]


@pytest.mark.parametrize(
    ("expand", "cause"), [(lambda *x: torch.zeros(2, 64), "gives other values"), (None, "fails")]
)
def test_a_faulty_kernel_is_not_used(expand, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "minicl.models.nf4_kernel", SimpleNamespace(expand=expand))
    with pytest.warns(MiniclWarning, match=cause):
        assert nf4.checked_kernel(*nf4.quantize(torch.ones(2, 64)), (2, 64), torch.float32) is None
