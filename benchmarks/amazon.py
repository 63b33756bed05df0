"""Follow the score on amazon while O-LoRA learns it after dbpedia, with --preset olora's settings.

    python -m benchmarks.amazon STANDARD_CL OUT --seed 42

The scores are written to OUT/results.json. With --peft, transformers + peft then take the same
steps: they start from the same weights and get the same batches, but draw their own dropout masks.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig

from benchmarks import peer
from minicl import Learner, Task, load_task
from minicl.experiment.presets import olora
from minicl.generation.generate import generate
from minicl.models.tokens import Pair
from minicl.training.trainer import Trainer
from minicl.utils.files import write_file

SCORE_EVERY = 16  # steps
PRESET, _ = olora(is_t5=True, tasks=[], order=None, are_added=False)
TRAINING = {name: PRESET[name] for name in ("epochs", "batch_size", "lr")}
SETTINGS = {name: value for name, value in PRESET.items() if name not in TRAINING}


class PeerOLoRA(peer.Trainer):
    """Trains a second adapter beside the exported one, starting from the trainer's new branch."""

    def __init__(self, learner: Learner, trainer: Trainer, adapter: Path) -> None:
        self.lambda1 = learner.adapters.method.lambda1
        job = {"model": learner.network.files.folder, "adapter": adapter}
        model = peer.load(job | {"device": str(learner.network.device)})
        model.add_adapter("new", LoraConfig.from_pretrained(adapter))
        model.base_model.set_adapter(["default", "new"])
        for name, weight in model.named_parameters():
            weight.requires_grad_(".new." in name)

        lora, self.layers = learner.adapters.lora, []
        for name, branches in zip(lora.projections, lora):
            layer = model.base_model.model.get_submodule(name)
            layer.lora_A["new"].weight.detach().copy_(branches.A)
            for key in ("default", "new"):
                layer.lora_dropout[key] = torch.nn.Dropout(trainer.training.lora_dropout)
            self.layers.append(layer)
        super().__init__(model, micro_batch=16, lr=trainer.training.lr)

    def penalty(self) -> torch.Tensor:
        overlaps = [x.lora_A["default"].weight @ x.lora_A["new"].weight.T for x in self.layers]
        return self.lambda1 * torch.stack(overlaps).abs().sum()

    def learn(self, batch: list[Pair]) -> None:
        self.model.train()
        self.penalty().backward()
        pairs = [(list(pair.prompt), list(pair.answer)) for pair in batch]
        self.step(sorted(pairs, key=lambda pair: len(pair[0])))  # for less padding

    def answers(self, pairs: list[Pair]) -> list[list[int]]:
        self.model.eval()
        prompts, answers = [list(pair.prompt) for pair in pairs], []
        for start in range(0, len(prompts), 64):
            answers += peer.answers_of(self.model, prompts[start : start + 64])
        return [ids[1 : [*ids, 1].index(1)] for ids in answers]  # between T5's start and end tokens


def curve(steps: int, take_step: Callable[[int], Any], score: Callable[[], float]) -> dict:
    scores = {}
    for step in range(1, steps + 1):
        take_step(step)
        if step % SCORE_EVERY == 0 or step == steps:
            scores[step] = score()
            print(f"step {step}: {scores[step]:.1f}", flush=True)
    return scores


def follow(learner: Learner, first: Task, second: Task, with_peft: bool) -> dict:
    learner.learn(first, **TRAINING)
    found: dict[str, Any] = {"first": learner.evaluate(first)}
    scratch = tempfile.TemporaryDirectory()
    adapter = Path(scratch.name, "adapter")
    if with_peft:
        learner.export_peft(adapter)

    # `Learner` scores nothing in the middle of a task, so this drives the trainer itself.
    network, prepared = learner.network, learner.prepare(second, **TRAINING)
    trainer, tokenizer = Trainer(network, prepared), prepared.tokenizer
    other = PeerOLoRA(learner, trainer, adapter) if with_peft else None
    scratch.cleanup()
    definition = learner.describe(second, prepared.settings).definition
    test, batches = tokenizer.encode(second.test, None), []

    def take_step(step: int) -> None:
        batches.append(trainer.next_batch())
        trainer.take_step()

    def our_score() -> float:
        return definition.mean_score(second.test, generate(network, test, None))

    found["minicl"] = curve(trainer.total_steps, take_step, our_score)
    if other:
        found["peft"] = curve(
            len(batches),
            lambda step: other.learn(batches[step - 1]),
            lambda: definition.mean_score(
                second.test, [*map(tokenizer.decode, other.answers(test))]
            ),
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="google-t5/t5-large")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--peft", action="store_true")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    tasks = [load_task(flags.data / x, benchmark="olora") for x in ("TC/dbpedia", "SC/amazon")]
    learner = Learner(flags.model, "olora", seed=flags.seed, precision="fp32", **SETTINGS)
    flags.out.mkdir(parents=True, exist_ok=True)
    found = follow(learner, *tasks, flags.peft)
    write_file(flags.out / "results.json", json.dumps(found))


if __name__ == "__main__":
    main()
