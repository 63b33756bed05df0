"""Choose the backbone's precision and token budget, and shard it across processes."""

import torch

from ..messages import log
from .layers import Backbone, Embedding, Linear
from .loading import ModelFiles

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_TOKEN_BUDGET = 1024  # the activations fit the CPU's cache
CPU_CACHE_BYTES = 1 << 30
# Elements saved for backward per output of a linear layer. LLaMA measures 1.8, and T5 0.7.
SAVED_PER_OUTPUT = 2


def choose_precision(asked: str, device: torch.device, files: ModelFiles) -> str:
    if device.type == "cpu":
        # Most CPUs emulate bf16, which is several times slower than fp32.
        return "fp32" if asked == "auto" else asked
    if asked not in ("auto", "bf16"):
        return asked
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    # A model that was trained in bf16 may hold activations beyond fp16's range.
    stored_dtypes = (files.config.get("dtype"), files.config.get("torch_dtype"))
    fits_fp16 = not files.is_encoder_decoder and "float16" in stored_dtypes
    safe = "fp16" if fits_fp16 else "fp32"
    log.info(f"This GPU has no bf16. Using {safe}, which is safe for this model.")
    return safe


def default_token_budget(backbone: Backbone, device: torch.device, weight_copies: float) -> int:
    """Returns the default number of tokens in a micro-batch.

    On a GPU, activations get half of the memory that the weights leave free. Large micro-batches
    are faster there, because launching a kernel costs the same for any number of tokens.
    """
    if device.type == "cpu":
        if backbone.is_encoder_decoder:
            # The decoder sees only answer tokens, and needs enough to amortise reading its weights.
            return CPU_TOKEN_BUDGET * 3 // 2
        return CPU_TOKEN_BUDGET
    outputs = sum(layer.out_features for layer in backbone.modules() if isinstance(layer, Linear))
    bytes_per_token = SAVED_PER_OUTPUT * outputs * backbone.embedding.compute_dtype.itemsize
    return max(512, int(spare_bytes(backbone, device, weight_copies) / 2 / bytes_per_token))


def cache_budget(backbone: Backbone, device: torch.device, weight_copies: float) -> int:
    """Returns how many tokens the key/value cache may hold."""
    cache_bytes: float = CPU_CACHE_BYTES
    if device.type != "cpu":
        cache_bytes = spare_bytes(backbone, device, weight_copies) / 3
    return max(512, int(cache_bytes / backbone.cached_bytes))


def spare_bytes(backbone: Backbone, device: torch.device, weight_copies: float) -> float:
    """Returns the GPU's memory beyond the weights.

    What is free at the moment would make the batches, and so the rounding, differ between runs.
    """
    weight_bytes = sum(weight.numel() * weight.element_size() for weight in backbone.parameters())
    return torch.cuda.get_device_properties(device).total_memory - weight_copies * weight_bytes


def shard(backbone: Backbone, device: torch.device, processes: int) -> None:
    """Shards the blocks across the processes with FSDP2.

    Embedding tables are not sharded, since they are read outside the blocks.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    for fused in backbone.fused():
        fused.is_sharded = True
    mesh = init_device_mesh(device.type, (processes,))
    tables = {module.weight for module in backbone.modules() if isinstance(module, Embedding)}
    for block in backbone.blocks():
        ignored = tables & set(block.parameters())
        fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=ignored)
        if hasattr(block, "cache_cross_attention"):
            register_fsdp_forward_method(block, "cache_cross_attention")
    # The root shards no weights. It lets a block's all-gather overlap the previous block's compute.
    unsharded = {weight for weight in backbone.parameters() if type(weight) is torch.nn.Parameter}
    fully_shard(backbone, mesh=mesh, ignored_params=unsharded)
    for method in ("tree_states", "prefill", "step"):
        register_fsdp_forward_method(backbone, method)
    for weight in backbone.parameters():
        if weight.device != device:
            weight.data = weight.data.to(device)
