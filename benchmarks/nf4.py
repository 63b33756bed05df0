"""Measure --quantize nf4: its quality on real models, and its memory at the size of Llama-3-8B.

    python -m benchmarks.nf4 quality TASK_FOLDER MODEL...
    python -m benchmarks.nf4 memory TOKENIZER_FOLDER

`memory` writes 16 GB of random weights to the temporary folder.
"""

import json
import resource
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import save_file

from minicl import Learner, load_task
from minicl.core.models.llama import LLaMA
from minicl.core.models.tokens import Pair
from minicl.core.training.trainer import Trainer

LLAMA3_8B: dict = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "eos_token_id": 2,
}


def quality(folder: str, models: list[str]) -> None:
    task = load_task(folder, max_test=100, max_train=1)
    prompts = [example.prompt for example in task.test]
    answers = [example.answers[0] for example in task.test]
    for model in models:
        for quantize in (None, "nf4"):
            learner = Learner(model, quantize=quantize, max_target_length=12)
            loss = fmean(learner.nll(prompts, answers))
            print(f"{model}, {quantize}: loss {loss:.3f}, score {learner.evaluate(task):.1f}")


def write_random_model(folder: Path) -> None:
    files = {}
    for number, (name, blank) in enumerate(LLaMA(LLAMA3_8B, has_own_head=True).named_parameters()):
        # Repeating a short random pattern is much faster than drawing every weight.
        if blank.dim() == 1:
            pattern = torch.ones(len(blank))
        else:
            pattern = 0.02 * torch.randn(blank.shape[1] * 61)
        repeats = blank.numel() // len(pattern) + 1
        weight = pattern.bfloat16().repeat(repeats)[: blank.numel()].view(blank.shape)
        files[name] = f"{number}.safetensors"
        save_file({name: weight.contiguous()}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(LLAMA3_8B))


def memory(tokenizer: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(tokenizer, scratch, dirs_exist_ok=True)
        write_random_model(Path(scratch))
        learner = Learner(scratch, "seqlora", quantize="nf4", grad_checkpointing=True)
        network = learner.network
        # The check before training runs on a short example, and the timed step on 512 tokens.
        short = [Pair([5, 6], [7])]
        trainer = Trainer(network, short)
        trainer.pairs = [Pair(list(range(10, 490)), list(range(10, 42)))]
        started = time.perf_counter()
        loss = trainer.take_step()["loss"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if network.device.type == "cuda":
        peak = torch.cuda.max_memory_reserved()
    took = time.perf_counter() - started
    print(f"{network.device}: peak {peak / 2**30:.1f} GiB, step {took:.0f} s, loss {loss:.1f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "quality":
        quality(sys.argv[2], sys.argv[3:])
    else:
        memory(sys.argv[2])
