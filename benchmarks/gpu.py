"""minicl against transformers + peft on one GPU with 80 GB or more, in bf16, at the paper's model sizes:

    python -m benchmarks.gpu --data FOLDER_WITH_THE_BENCHMARKS --llama-tokenizer tokenizer.model

The weights are random, so nothing large is downloaded, and nearly every answer runs to its limit of 50 tokens.
"""

import argparse
import gc
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import peer
from benchmarks.ours import start_training, timed
from benchmarks.speed import TASKS, print_rows, shuffled_examples
from minicl import Learner, Task
from minicl.data.tokenizing import Pair
from minicl.generation.generate import generate
from minicl.hub.repository import resolve_model

COUNT = 64  # timed examples a task; as many others come first, to warm up
CONFIGS = {
    "T5-large": transformers.T5Config(d_model=1024, d_ff=4096, num_layers=24, num_heads=16, decoder_start_token_id=0),
    "Llama-2-7B": transformers.LlamaConfig(max_position_embeddings=4096),
}


def write_model(name: str, tokenizer: Path, folder: Path) -> None:
    kind = transformers.AutoModelForSeq2SeqLM if name == "T5-large" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda"):
        kind.from_config(CONFIGS[name], dtype=torch.bfloat16).save_pretrained(folder)
    shutil.copy(tokenizer, folder / ("spiece.model" if name == "T5-large" else "tokenizer.model"))


def measure(label: str, work: Callable[[list[Any]], Any], pairs: list[Any]) -> tuple[float, float]:
    """Seconds, and the peak of GPU memory in GB beyond what was held before."""
    work(pairs[:COUNT])
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, seconds = torch.cuda.memory_allocated(), timed(lambda: work(pairs[COUNT:]))
    gigabytes = (torch.cuda.max_memory_allocated() - before) / 1e9
    print(f"{label}: {COUNT / seconds:.1f} examples/s, {gigabytes:.1f} GB", file=sys.stderr, flush=True)
    return seconds, gigabytes


def our_training(learner: Learner, pairs: list[Pair], **options: Any) -> Callable[[list[Pair]], None]:
    trainer = start_training(learner, pairs, **options)

    def train(pairs: list[Pair]) -> None:
        for start in range(0, len(pairs), 32):
            trainer.next_batch = partial(list, pairs[start : start + 32])
            trainer.take_step()

    return train


def peer_answers(model: Any, pairs: peer.Pairs) -> list[list[int]]:
    prompts = [prompt for prompt, _ in pairs]
    return [ids for at in range(0, len(pairs), 32) for ids in peer.answers_of(model.eval(), prompts[at : at + 32])]


def by_length(pairs: peer.Pairs) -> peer.Pairs:
    return sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))


def compare(name: str, data: Path, folder: Path) -> Iterator[tuple[str, float]]:
    """Each measure's value, task after task."""
    is_t5 = name == "T5-large"
    learner, gated = (Learner(folder, method, precision="bf16") for method in ("olora", "gainlora_olora"))
    learner.learn(Task("any", train=[("Say yes.", "yes")]), epochs=1)
    learner.export_peft(folder / "adapter")
    job = {"model": folder, "adapter": folder / "adapter", "is_t5": is_t5, "device": "cuda", "dtype": torch.bfloat16}
    network, other = learner.network, peer.load(job)
    weights = sum(weight.nbytes for weight in network.backbone.parameters()) / 1e9
    work = {task: network.encoder.encode(shuffled_examples(task, data)[: 2 * COUNT], None) for task in TASKS}
    plain = {task: [(list(prompt), list(answer)) for prompt, answer in work[task]] for task in TASKS}
    for task, pairs in work.items():
        with torch.no_grad():
            losses = [peer.loss_of(other, [pair]).item() for pair in plain[task][:4]]
        gap = max(abs(mine / theirs - 1) for mine, theirs in zip(network.nll(pairs[:4], None), losses))
        if gap > 0.02:  # bf16 keeps three digits, and the peer rounds its residual stream too
            raise SystemExit(f"The two sides compute different things on {name} {task}; a loss is {gap:.1%} off.")
        ours, _ = measure(f"{task} generation", lambda part: generate(network, part, None), pairs)
        theirs, _ = measure(f"{task} generation, peer", partial(peer_answers, other), plain[task])
        yield "generation, times the peer's speed", theirs / ours
    trainers = {"olora": our_training(learner, pairs), "gainlora_olora": our_training(gated, pairs)}
    largest = 32 if is_t5 else 8  # the peer's largest micro-batch that fits 80 GB
    for task, pairs in work.items():
        theirs, memory = measure(f"{task} peer", partial(peer.train, other), plain[task])
        best, _ = measure(f"{task} peer, sorted", lambda x: peer.train(other, by_length(x), largest), plain[task])
        for method, train in trainers.items():
            ours, our_memory = measure(f"{task} {method}", train, pairs)
            yield f"training, {method}, examples/s", COUNT / ours
            yield f"training, {method}, times the peer's speed", theirs / ours
            yield f"training, {method}, times the peer's speed, sorted in micro-batches of {largest}", best / ours
            yield f"training, {method}, peak GB", weights + our_memory
        yield "training, the peer's peak GB", weights + memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds SuperNI/ and Long_Sequence/")
    parser.add_argument("--llama-tokenizer", type=Path, required=True, help="Llama 2's tokenizer.model")
    parser.add_argument("--only", choices=CONFIGS)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.backends.cuda.enable_cudnn_sdp(False)  # for the peer's sake: it compiles for each new shape
    t5_tokenizer = resolve_model("google-t5/t5-small", weights=False) / "spiece.model"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print(f"| measure | geometric mean | {' | '.join(TASKS)} |\n|---|---|---|---|---|", flush=True)
    for name in [flags.only] if flags.only else CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            write_model(name, t5_tokenizer if name == "T5-large" else flags.llama_tokenizer, Path(folder))
            rows: dict[str, list[float]] = {}
            for label, value in compare(name, flags.data, Path(folder)):
                rows.setdefault(f"{name} {label}", []).append(value)
            print_rows(rows)


if __name__ == "__main__":
    main()
