"""What was learned, in the formats of `peft` and `transformers`."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..adapters.lora import Branches
from ..data.prompts import Recipe
from ..engine.network import Network
from ..messages import MiniclError
from ..methods.base import hook_of
from ..utils.files import PARTIAL_SUFFIX, read_json, write_json
from .manifest import Manifest, TaskRecord

Writer = Callable[[Network, Manifest, Path, slice], None]
USAGE = "minicl_tasks.json"
SHARD_BYTES = 2 << 30
COMPANIONS = (
    "tokenizer*",
    "*.model",
    "*tokens*.json",
    "vocab.json",
    "merges.txt",
    "generation_config.json",
    "*.jinja",
)


def export(
    write: Writer, network: Network, manifest: Manifest, folder: Path, task: int | None
) -> None:
    """Where a prompt uses one branch, each task is exported alone. Otherwise all branches are one model."""
    method, lora = network.adapters.method, network.adapters.lora
    if method.has_gates and not method.uses_one_branch:
        raise MiniclError(
            "A gated method cannot be merged or exported: its gates weigh the branches anew for every prompt. "
            "Use Learner.load to run it, or train with routed_lora or an ungated method such as olora."
        )
    if hook_of(method, "adapt_layer"):
        raise MiniclError(
            "This method has modules of its own, which no adapter holds. Use Learner.load to run it."
        )
    if network.is_sharded or not lora.task_count:
        raise MiniclError(
            "To export, the model must have learned a task, and be loaded without sharding."
        )
    if task is not None and not method.uses_one_branch:
        raise MiniclError(
            f"Under {manifest.method} all tasks share one model, so export it without naming a task."
        )
    with whole_or_absent(folder) as scratch:
        if not method.uses_one_branch:
            write(network, manifest, scratch, slice(None))
            write_json(scratch / USAGE, {"tasks": [usage(record) for record in manifest.tasks]})
            return
        names = folder_names([record.name for record in manifest.tasks])
        for index in range(lora.branch_count) if task is None else [task]:
            place = scratch / names[index] if task is None else scratch
            place.mkdir(exist_ok=True)
            write(network, manifest, place, slice(index * lora.rank, (index + 1) * lora.rank))
            write_json(place / USAGE, {"tasks": [usage(manifest.tasks[index])]})


def folder_names(names: list[str]) -> list[str]:
    """Names that any file system takes, and that stay apart where it ignores case."""
    safe = [re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", name[:60]) for name in names]
    folded = [name.casefold() for name in safe]
    return [
        name if folded.count(name.casefold()) == 1 else f"{name}-{n}"
        for n, name in enumerate(safe, 1)
    ]


def usage(record: TaskRecord) -> dict[str, Any]:
    """What a server needs to build this task's prompts and read its answers."""
    recipe = record.description.get("recipe")
    found: dict[str, Any] = {
        "name": record.name,
        "template": None,
        "fields": None,
        "is_chat": False,
    }
    if recipe:
        made = Recipe(**recipe)
        found |= {
            "template": made.as_format_string(),
            "fields": list(made.fields),
            "is_chat": made.is_chat,
        }
    elif (options := record.description["options"])["template"] or options[
        "instruction"
    ]:  # saved in format 1
        found["template"] = "\n\n".join(
            filter(None, [options["instruction"], options["template"] or "{input}"])
        )
    settings = {
        name: record.settings.get(name)
        for name in ("max_source_length", "max_target_length", "chat")
    }
    return (
        found
        | {"labels": record.description.get("labels"), "metric": record.description["metric"]}
        | settings
    )


@contextmanager
def whole_or_absent(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, which becomes `folder` once it is whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MiniclError(f"{folder} exists and is not an empty folder. Choose a new one.")
    scratch = Path(f"{folder.absolute()}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for path in scratch.rglob("*.safetensors"):  # safetensors makes its files private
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


def rows_of(branches: Branches, rows: slice) -> tuple[Tensor, Tensor]:
    A, B = branches.stacked()
    return A[rows], B[:, rows]


def write_adapter(network: Network, manifest: Manifest, folder: Path, rows: slice) -> None:
    """These rows of the stacked branches are one adapter, of their summed rank."""
    lora = network.adapters.lora
    if network.adapters.method.trains_backbone or network.new_rows:
        raise MiniclError(
            "This run changed the base model itself, so it is no adapter. Use --merge."
        )
    tensors = {
        f"base_model.model.{name}.lora_{part}.weight": tensor.detach().cpu().contiguous()
        for name, branches in lora.items()
        for part, tensor in zip("AB", rows_of(branches, rows))
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if network.files.is_encoder_decoder else "CAUSAL_LM",
    }
    rank = len(range(lora.rank * lora.branch_count)[rows])
    sizes = {"r": rank, "lora_alpha": lora.alpha * (rank // lora.rank)}
    rest = {
        "base_model_name_or_path": manifest.model,
        "target_modules": list(lora.projections),
        "lora_dropout": 0.0,
    }
    write_json(folder / "adapter_config.json", config | sizes | rest)


def write_merged(network: Network, manifest: Manifest, folder: Path, rows: slice) -> None:
    """Saved in fp32, since 16 bits would round much of a small change away."""
    if network.settings.quantize:
        raise MiniclError(
            "A run with --quantize cannot be merged, since its weights are rounded. Use --export-peft."
        )
    source, branches_of = network.files.folder, dict(network.adapters.lora.items())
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
            A, B = rows_of(branches, rows)
            weight = weight.addmm(B.detach(), A.detach(), alpha=branches.scale)
        return weight.cpu()

    file_of: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = (
            "model.safetensors"
            if len(shards) == 1
            else f"model-{number:05}-of-{len(shards):05}.safetensors"
        )
        save_file({name: merged(name) for name in names}, folder / file, {"format": "pt"})
        file_of |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": file_of})
    config = read_json(source / "config.json") | {
        "vocab_size": len(network.backbone.embedding.weight)
    }
    write_json(
        folder / "config.json",
        config | {key: "float32" for key in ("dtype", "torch_dtype") if key in config},
    )
    for path in {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        shutil.copyfile(path, folder / path.name)
