"""minicl's side of benchmarks/speed.py."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from minicl import Learner, Task
from minicl.data.tokenizing import Pair
from minicl.generation.generate import generate
from minicl.models.layers import Linear
from minicl.settings import Training
from minicl.training.prepare import PreparedTask
from minicl.training.privacy import make_trainer
from minicl.training.trainer import Trainer

Job = dict[str, Any]


def timed(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def start_training(learner: Learner, pairs: list[Pair], **options: Any) -> Trainer:
    training = Training(**{"epochs": 100, "batch_size": 32, "lr": 3e-4} | options)
    return make_trainer(
        learner.network,
        PreparedTask("speed", [], training, learner.network.example_tokenizer, pairs, [], []),
    )


def first_answer(job: Job) -> Job:
    return {
        "answer": Learner.load(job["run"], device="cpu").generate(
            [job["prompt"]], max_new_tokens=4
        )[0]
    }


def inference(job: Job) -> Job:
    network, pairs, answers = (
        Learner.load(job["run"], device="cpu").network,
        [Pair(*x) for x in job["pairs"]],
        [],
    )
    losses = network.nll(pairs[:4], None)
    seconds = timed(lambda: answers.extend(generate(network, pairs, None)))
    return {"losses": losses, "answers": answers, "seconds": seconds}


def training(job: Job) -> Job:
    learner, pairs = (
        Learner(job["model"], job["method"], device="cpu"),
        [Pair(*x) for x in job["pairs"]],
    )
    trainer = start_training(learner, pairs)
    trainer.compute_gradient(pairs[:8])  # warm-up
    seconds = timed(lambda: [trainer.take_step() for _ in range(trainer.steps_per_epoch)])
    return {"seconds": seconds, "flops": useful_flops(trainer) if job.get("counts") else 0}


def useful_flops(trainer: Trainer) -> float:
    """Of one epoch, which this runs without the fillers that round a batch's length up."""
    backbone = trainer.network.backbone
    flops = [
        attention_flops(backbone, pair) + 4 * len(pair.answer) * backbone.head.numel()
        for pair in trainer.pairs
    ]

    def count(layer: Linear, inputs: tuple[torch.Tensor, ...]) -> None:
        flops.append(2 * (1 + inputs[0].requires_grad) * len(inputs[0]) * layer.weight.numel())

    hooks = [
        layer.register_forward_pre_hook(count)
        for layer in backbone.modules()
        if isinstance(layer, Linear)
    ]
    plain = patch.object(trainer, "compiles", False)
    with plain, patch("minicl.models.t5.bucket", int), patch("minicl.models.llama.bucket", int):
        for _ in range(trainer.steps_per_epoch):
            trainer.take_step()
    for hook in hooks:
        hook.remove()
    return sum(flops)


def attention_flops(backbone: Any, pair: Pair) -> float:
    """Two products forward and four backward, over the pairs of real tokens that attend."""
    prompt, answer = len(pair.prompt), len(pair.answer)
    if not backbone.is_encoder_decoder:
        layers = backbone.model.layers
        return (
            12 * layers[0].self_attn.q_proj.out_features * len(layers) * (prompt + answer) ** 2 / 2
        )
    cells = len(backbone.encoder.block) * prompt**2 + len(backbone.decoder.block) * answer * (
        prompt + answer / 2
    )
    return 12 * backbone.encoder.first_attention.q.out_features * cells


def in_turn(steps: list[Callable[[], Any]]) -> Job:
    rounds = [[timed(step) for step in steps] for _ in range(8)][1:]
    return {"ratio": median(second / first for first, second in rounds)}


def branches(job: Job) -> Job:
    steps = []
    for count in (1, 15):
        learner = Learner(job["model"], "gainlora_olora", device="cpu")
        for _ in range(count - 1):
            learner.adapters.grow()
        steps.append(start_training(learner, [Pair(*x) for x in job["pairs"][:32]]).take_step)
    return in_turn(steps)


def privacy(job: Job) -> Job:
    """The expected batch is the whole set, so both take the same examples."""
    pairs = [Pair(*x) for x in job["pairs"][:32]]
    learners = [Learner(job["model"], "olora", device="cpu") for _ in range(2)]
    return in_turn(
        [
            start_training(x, pairs, dp_epsilon=budget).take_step
            for x, budget in zip(learners, (None, 8))
        ]
    )


def scaling(job: Job) -> Job:
    learner, task = (
        Learner(job["model"], "gainlora_olora", device="cpu"),
        Task("speed", train=job["texts"]),
    )
    return {
        "seconds": timed(lambda: learner.learn(task, epochs=job.get("epochs", 1), batch_size=32))
    }
