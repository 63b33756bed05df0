"""In which precision, and where, the backbone's weights live, and how many tokens fit beside them."""

import torch

from ..messages import warn
from .layers import Backbone, Embedding, Linear
from .loading import ModelFiles

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_TOKEN_BUDGET = 1024  # fits the cache
KEPT_PER_OUTPUT = (
    2  # numbers kept for backward per output of a linear layer; measured: LLaMA 1.8, T5 0.7
)


def choose_precision(asked: str, device: torch.device, files: ModelFiles) -> str:
    if device.type == "cpu":
        return "fp32" if asked == "auto" else asked  # most CPUs emulate bf16, several times slower
    if asked not in ("auto", "bf16"):
        return asked
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    # A model that was trained in bf16 may hold activations beyond fp16's range.
    fits_fp16 = not files.is_encoder_decoder and "float16" in (
        files.config.get("dtype"),
        files.config.get("torch_dtype"),
    )
    safe = "fp16" if fits_fp16 else "fp32"
    warn(f"This GPU has no bf16. Using {safe}, which is safe for this model.")
    return safe


def default_token_budget(backbone: Backbone, device: torch.device, weight_copies: float) -> int:
    """On a GPU, activations get half of what the weights leave: launching kernels costs the same for few tokens."""
    if device.type == "cpu":
        # A decoder gets only the answers' tokens, and needs enough of them to pay for reading its weights.
        return CPU_TOKEN_BUDGET * 3 // 2 if backbone.is_encoder_decoder else CPU_TOKEN_BUDGET
    weights = sum(weight.numel() * weight.element_size() for weight in backbone.parameters())
    room = torch.cuda.get_device_properties(device).total_memory - weight_copies * weights
    numbers = KEPT_PER_OUTPUT * sum(
        layer.out_features for layer in backbone.modules() if isinstance(layer, Linear)
    )
    return max(512, int(room / 2 / (numbers * backbone.embedding.compute_dtype.itemsize)))


def shard(backbone: Backbone, device: torch.device, processes: int) -> None:
    """Spreads the blocks over the processes with FSDP2. Tables stay whole, since they are read outside the blocks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(device.type, (processes,))
    tables = {module.weight for module in backbone.modules() if isinstance(module, Embedding)}
    for block in backbone.blocks():
        fully_shard(
            block,
            mesh=mesh,
            reshard_after_forward=True,
            ignored_params=tables & set(block.parameters()),
        )
        if hasattr(block, "remember"):
            register_fsdp_forward_method(block, "remember")
    # The root holds no weights. It lets one block's gathering overlap the computing of the block before.
    whole = {weight for weight in backbone.parameters() if type(weight) is torch.nn.Parameter}
    fully_shard(backbone, mesh=mesh, ignored_params=whole)
    for method in ("tree_states", "prefill", "step"):
        register_fsdp_forward_method(backbone, method)
    for weight in backbone.parameters():
        if weight.device != device:
            weight.data = weight.data.to(device)
