"""What was learned, in the formats of `peft` and `transformers`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..engine.network import Network
from ..messages import MiniclError
from ..methods.base import hook_of
from ..utils.files import PARTIAL_SUFFIX, read_json, write_json

SHARD_BYTES = 2 << 30
COMPANIONS = ("tokenizer*", "*.model", "*tokens*.json", "vocab.json", "merges.txt", "generation_config.json", "*.jinja")


@contextmanager
def exporting(network: Network, folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, which becomes `folder` once it is whole."""
    if network.adapters.method.has_gates:
        raise MiniclError(
            "A gated method cannot be merged or exported: its gates weigh the branches anew for every prompt. "
            "Use Learner.load to run it, or train with an ungated method such as olora."
        )
    if hook_of(network.adapters.method, "adapt_layer"):
        raise MiniclError("This method has modules of its own, which no adapter holds. Use Learner.load to run it.")
    if network.is_sharded or not network.adapters.lora.task_count:
        raise MiniclError("To export, the model must have learned a task, and be loaded without sharding.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MiniclError(f"{folder} exists and is not an empty folder. Choose a new one.")
    scratch = Path(f"{folder.absolute()}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for path in scratch.iterdir():  # safetensors makes its files private
            path.chmod(scratch.stat().st_mode & 0o666)
        if folder.exists():  # it may be a mount point, or the current folder
            for path in scratch.iterdir():
                shutil.move(path, folder)
        else:
            scratch.replace(folder)
    except (OSError, SafetensorError) as error:
        raise MiniclError(f"Cannot write {folder}: {error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def export_peft(network: Network, model: str, folder: Path) -> None:
    """The stacked branches are one adapter of their summed rank."""
    lora = network.adapters.lora
    with exporting(network, folder) as scratch:
        if network.adapters.method.trains_backbone or network.new_rows:
            raise MiniclError("This run changed the base model itself, so it is no adapter. Use --merge.")
        tensors = {
            f"base_model.model.{name}.lora_{part}.weight": tensor.detach().cpu()
            for name, branches in lora.items()
            for part, tensor in zip("AB", branches.stacked())
        }
        save_file(tensors, scratch / "adapter_model.safetensors", {"format": "pt"})
        config = {"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM" if network.files.is_encoder_decoder else "CAUSAL_LM"}
        sizes = {"r": lora.rank * lora.branch_count, "lora_alpha": lora.alpha * lora.branch_count}
        rest = {"base_model_name_or_path": model, "target_modules": list(lora.projections), "lora_dropout": 0.0}
        write_json(scratch / "adapter_config.json", config | sizes | rest)


def merge(network: Network, folder: Path) -> None:
    """Saved in fp32, since 16 bits would round much of a small change away."""
    source, branches_of = network.files.folder, dict(network.adapters.lora.items())
    with exporting(network, folder) as scratch:
        shards: list[list[str]] = [[]]
        weights, size = dict(network.backbone.named_parameters()), 0
        for name, weight in weights.items():
            if size and size + 4 * weight.numel() > SHARD_BYTES:
                shards, size = [*shards, []], 0
            shards[-1].append(name)
            size += 4 * weight.numel()

        def merged(name: str) -> Tensor:
            weight = weights[name].detach().float()
            if branches := branches_of.get(name.removesuffix(".weight")):
                A, B = branches.stacked()
                weight = weight.addmm(B.detach(), A.detach(), alpha=branches.scale)
            return weight.cpu()

        file_of: dict[str, str] = {}
        for number, names in enumerate(shards, 1):
            file = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            save_file({name: merged(name) for name in names}, scratch / file, {"format": "pt"})
            file_of |= dict.fromkeys(names, file)
        if len(shards) > 1:
            write_json(scratch / "model.safetensors.index.json", {"metadata": {}, "weight_map": file_of})
        config = read_json(source / "config.json") | {"vocab_size": len(network.backbone.embedding.weight)}
        write_json(
            scratch / "config.json", config | {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
        )
        for path in {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}:
            shutil.copyfile(path, scratch / path.name)
