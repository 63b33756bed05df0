"""The Triton kernels compile for real cards, and fit their shared memory. No GPU is needed."""

import pytest

from minicl.core.models.placement import DTYPES

triton = pytest.importorskip("triton")
# By compute capability, the KiB of shared memory that one block may have.
CARDS = {75: 64, 80: 163, 86: 99, 90: 227}
POINTERS = {"LSE": "fp32", "DELTA": "fp32", "QS": "i32", "KS": "i32", "SEED": "i64"}
POINTERS |= {"POSITIONS": "i64"}
MODELS = {
    "t5": {"D": 64, "CAUSAL": 0, "SLIDING": False, "HAS_BIAS": True, "DROP": True},
    "llama": {"D": 128, "CAUSAL": 1, "SLIDING": False, "HAS_BIAS": False, "DROP": False},
    "mistral": {"D": 128, "CAUSAL": 1, "SLIDING": True, "HAS_BIAS": False, "DROP": True},
    "gemma": {"D": 256, "CAUSAL": 1, "SLIDING": True, "HAS_BIAS": False, "DROP": False},
}
QUICK = [(75, "t5", "fp32"), (80, "mistral", "bf16"), (90, "t5", "bf16"), (90, "llama", "bf16")]
ALL = [(card, x, y) for card in CARDS for x in MODELS for y in ("fp32", "fp16", "bf16")]
# The first has no bf16, and the second needs 65 KiB, so plain attention takes over there.
ALL = [case for case in ALL if case[::2] != (75, "bf16") and case != (75, "gemma", "fp32")]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def build(kernel, card, types, constants, **options):
    from triton.backends.compiler import GPUTarget

    types = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    # As at a launch, where aligned loads are pipelined through more shared memory.
    is_aligned = [x[0] == "*" or name in ("sq", "sk", "sv", "width") for name, x in types.items()]
    hints = {(place,): [["tt.divisibility", 16]] for place, x in enumerate(is_aligned) if x}
    source = triton.compiler.ASTSource(kernel, types, constants, hints)
    built = triton.compile(source, target=GPUTarget("cuda", card, 32), options=options)
    assert f"sm_{card}" in built.asm["ptx"]
    assert built.asm["cubin"]
    assert built.metadata.shared <= 1024 * CARDS[card]
    return built


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize(
    ("card", "model", "precision"),
    [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in ALL],
)
def test_attention(card, model, precision):
    from minicl.core.models import attention_kernel as ours

    dtype = DTYPES[precision]
    kernels = ours.forward_kernel, ours.query_gradient_kernel, ours.key_gradient_kernel
    for kernel, tile in zip(kernels, ours.tiles_for(MODELS[model]["D"], dtype, 1024 * CARDS[card])):
        types = {
            x: f"*{POINTERS.get(x, precision)}" if x.isupper() else "i32" for x in kernel.arg_names
        }
        types |= {"scale": "fp32", "factor": "fp32"}
        constants = MODELS[model] | {"M": tile.M, "N": tile.N}
        built = build(
            kernel, card, types, constants, num_warps=tile.num_warps, num_stages=tile.num_stages
        )
        assert "atom." not in built.asm["ptx"]  # atomics would add in a random order


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize(("card", "precision"), [(75, "fp16"), (80, "bf16"), (90, "bf16")])
def test_nf4(card, precision):
    from minicl.core.models.nf4 import BLOCK
    from minicl.core.models.nf4_kernel import WEIGHTS_PER_PROGRAM, expand_kernel

    types = {"packed": "*u8", "absmax": "*fp32", "levels": "*fp32", "out": f"*{precision}"}
    constants = {"BLOCK": BLOCK, "SIZE": WEIGHTS_PER_PROGRAM}
    build(expand_kernel, card, types | {"count": "i32"}, constants)
