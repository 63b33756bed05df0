"""Tiny random models and tasks, made with no download and no oracle."""

import json
import random
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizer_samples import sentencepiece_model

from minicl import Learner, Task
from minicl.cli import main
from minicl.core.models.llama import LLaMA
from minicl.core.models.registry import ARCHITECTURES
from minicl.data.example import as_prompts
from minicl.data.tokenizing import ExampleTokenizer
from minicl.inference.routing import shared_tokenization
from minicl.learning.stage import OpenStage

ROOT = Path(__file__).parents[1]
PAPER_METHODS = ["seqlora", "inclora", "olora", "inflora", "gainlora_olora", "gainlora_inflora"]
CONFIGS = {
    "t5": {
        "model_type": "t5",
        "d_model": 32,
        "d_kv": 6,
        "num_heads": 4,
        "d_ff": 48,
        "num_layers": 2,
    }
    | {
        "vocab_size": 160,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "dropout_rate": 0.1,
    }
    | {"eos_token_id": 1, "pad_token_id": 0, "decoder_start_token_id": 0},
    "llama": {
        "model_type": "llama",
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    | {
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "vocab_size": 328,
        "max_position_embeddings": 640,
    }
    | {"tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2},
}
WORDS = {"pets": "the cat sat on mat", "farm": "quick brown fox jumps", "yard": "over lazy dog a"}


def add_tokenizer(folder, family):
    (folder / ("spiece.model" if family == "t5" else "tokenizer.model")).write_bytes(
        sentencepiece_model(family)
    )


def make_model(folder, family, **changes):
    config = CONFIGS[family] | changes
    architecture = ARCHITECTURES.get(config["model_type"], LLaMA)
    backbone = architecture(architecture.defaults | config, not config["tie_word_embeddings"])
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, blank in backbone.named_parameters():
        noise = torch.randn(blank.shape, generator=generator)
        is_table = name in backbone.embedding_names
        weights[name] = (
            1 + 0.1 * noise
            if blank.dim() == 1
            else noise
            if is_table
            else 0.7 * noise / len(noise.T) ** 0.5
        )
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    add_tokenizer(folder, family)
    return folder


def edit_weights(folder, edit):
    weights = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    edit(weights)
    (folder / "model.safetensors").unlink()  # a loaded model may still map the old file
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def make_pairs(name, count, seed=0):
    """Prompts of many lengths that share a prefix. The answer follows from the last word."""
    rng, words = random.Random(f"{name} {seed}"), WORDS[name].split()
    inputs = [rng.choices(words, k=rng.randint(2, 9)) for _ in range(count)]
    answers = [words[0], f"{words[1]} {words[2]}"]
    return [
        (f"{words[-1]} {words[0]} . {' '.join(each)}", answers[words.index(each[-1]) % 2])
        for each in inputs
    ]


def make_task(name="pets", train=13, test=7):
    return Task(
        name, train=make_pairs(name, train), test=make_pairs(name, test, seed=1), metric="rouge_l"
    )


def write_tasks(folder, train=13, test=7):
    for name in WORDS:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for split, pairs in (
            ("train", make_pairs(name, train)),
            ("test", make_pairs(name, test, seed=1)),
        ):
            lines = [json.dumps({"input": prompt, "output": answer}) for prompt, answer in pairs]
            (folder / name / f"{split}.jsonl").write_text("\n".join(lines))
    return folder


def trained(model, method, tasks=("pets", "farm"), learn=None, **options):
    learner = Learner(
        model, method, **{"max_target_length": 12, "lora_rank": 2, "device": "cpu"} | options
    )
    for name in tasks:
        learner.learn(make_task(name), **{"epochs": 1, "lr": 1e-2, "batch_size": 5} | (learn or {}))
    return learner


def tokenizer_of(learner):
    """The tokenizer for prompts of no particular task."""
    return ExampleTokenizer(learner.network.vocabulary, shared_tokenization(learner.run))


def encode(learner, prompts, answers=None):
    return tokenizer_of(learner).encode(as_prompts(prompts, answers), "Input", answers is not None)


def trainer_of(learner, prepared):
    return OpenStage(learner.run, prepared, may_checkpoint=False).trainer


def train_flags(model, data, out, method="gainlora_inflora", tasks="pets,farm", *more):
    sizes = ["--epochs", 2, "--batch-size", 5, "--lr", 0.003]
    sizes += ["--lora-rank", 2, "--max-target-length", 12]
    places = ["--model", model, "--data", data, "--out", out, "--tasks", tasks, "--device", "cpu"]
    return [
        str(part)
        for part in ["train", "--method", method, "--metric", "rouge_l", *places, *sizes, *more]
    ]


def run_cli(capsys, *arguments, status=0):
    """Standard output and standard error of the command line, run in this process."""
    capsys.readouterr()
    returned = main([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    assert returned == status, err
    return out, err


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def outcome(run):
    """All that a run produced, except timings. State files are named by their content's hash."""
    manifest = json.loads((run / "minicl.json").read_text())
    results = json.loads((run / "results.json").read_text())
    results["cost"] |= {"seconds": None, "peak_bytes": None}
    return {
        "memory": manifest["memory"],
        "weights": [stage["weights"] for stage in manifest["stages"]],
        "results": results,
        "log": [{**line, "seconds": None} for line in read_lines(run / "log.jsonl")],
        "predictions": read_lines(run / "predictions.jsonl"),
    }


def file_names(run):
    """A log's name follows from its timings, so only their number counts."""
    names = {path.name for path in run.rglob("*")}
    logs = {name for name in names if name.startswith("log-")}
    return names - logs | {f"{len(logs)} logs"}


def assert_same_state(one, other):
    assert one.keys() == other.keys()
    assert [name for name in one if not torch.equal(one[name], other[name])] == []


def losses(model, method="gainlora_olora", learn=None, **options):
    log = []
    learner = trained(
        model, method, learn={"callback": log.append, "lr": 3e-3} | (learn or {}), **options
    )
    return learner, [line["loss"] for line in log if line["event"] == "step"]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def prompts_and_answers(name, count=8, seed=2):
    return [list(column) for column in zip(*make_pairs(name, count, seed))]
