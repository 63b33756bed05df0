"""minicl's side of benchmarks/speed.py."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from minicl import Learner, Task
from minicl.core.generation.choices import mean_losses
from minicl.core.generation.generate import generate
from minicl.core.models.layers import Linear
from minicl.core.models.tokens import Pair
from minicl.core.training.trainer import Trainer
from minicl.data.tokenizing import ExampleTokenizer
from minicl.preparing import PreparedTask
from minicl.privacy.trainer import make_trainer

Job = dict[str, Any]


def timed(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def start_training(learner: Learner, pairs: list[Pair], **options: Any) -> Trainer:
    options = {"epochs": 100, "batch_size": 32, "lr": 3e-4} | options
    training = learner.settings.for_task(options).training
    tokenizer = ExampleTokenizer(learner.network.vocabulary, learner.settings.tokenization)
    prepared = PreparedTask(
        "speed", [Task("speed", [("", "")] * len(pairs))], training, tokenizer, pairs
    )
    learner.network.set_dropout(training.dropout, training.lora_dropout)
    return make_trainer(learner.network, prepared)


def pairs_of(job: Job) -> list[Pair]:
    return [Pair(prompt, answer) for prompt, answer in job["pairs"]]


def first_answer(job: Job) -> Job:
    learner = Learner.load(job["run"], device="cpu")
    return {"answer": learner.generate([job["prompt"]], max_new_tokens=4)[0]}


def inference(job: Job) -> Job:
    network = Learner.load(job["run"], device="cpu").network
    pairs = pairs_of(job)
    losses = mean_losses(network, pairs[:4])
    answers: list[str] = []
    seconds = timed(
        lambda: answers.extend(
            map(network.tokenizer.decode, generate(network, [x.prompt for x in pairs]))
        )
    )
    return {"losses": losses, "answers": answers, "seconds": seconds}


def training(job: Job) -> Job:
    learner = Learner(job["model"], job["method"], device="cpu")
    pairs = pairs_of(job)
    trainer = start_training(learner, pairs)
    trainer.compute_gradient(pairs[:8])  # warm-up
    seconds = timed(lambda: [trainer.take_step() for _ in range(trainer.steps_per_epoch)])
    flops = useful_flops(trainer) if job.get("count_flops") else 0
    return {"seconds": seconds, "flops": flops}


def useful_flops(trainer: Trainer) -> float:
    """Run one epoch and count its FLOPs, without the padding that rounds batch lengths up."""
    backbone = trainer.network.backbone
    flops = [
        attention_flops(backbone, pair) + 4 * len(pair.answer) * backbone.head.numel()
        for pair in trainer.pairs
    ]

    def count(layer: Linear, inputs: tuple[torch.Tensor, ...]) -> None:
        products = 2 if inputs[0].requires_grad else 1  # forward, and the input's gradient
        flops.append(2 * products * len(inputs[0]) * layer.weight.numel())

    layers = [layer for layer in backbone.modules() if isinstance(layer, Linear)]
    hooks = [layer.register_forward_pre_hook(count) for layer in layers]
    with patch("minicl.core.models.packing.bucket", lambda count, *steps: count):
        for _ in range(trainer.steps_per_epoch):
            trainer.take_step()
    for hook in hooks:
        hook.remove()
    return sum(flops)


def attention_flops(backbone: Any, pair: Pair) -> float:
    """Count two products forward and four backward, over the unmasked query-key pairs."""
    prompt, answer = len(pair.prompt), len(pair.answer)
    if not backbone.is_encoder_decoder:
        layers = backbone.model.layers
        width = layers[0].self_attn.q_proj.out_features
        return 12 * width * len(layers) * (prompt + answer) ** 2 / 2
    width = backbone.encoder.first_attention.q.out_features
    encoder_pairs = len(backbone.encoder.block) * prompt**2
    decoder_pairs = len(backbone.decoder.block) * answer * (prompt + answer / 2)
    return 12 * width * (encoder_pairs + decoder_pairs)


def time_ratio(steps: list[Callable[[], Any]]) -> Job:
    """Time two steps alternately, and return the median ratio of the second to the first."""
    rounds = [[timed(step) for step in steps] for _ in range(8)][1:]
    return {"ratio": median(second / first for first, second in rounds)}


def branches(job: Job) -> Job:
    steps = []
    for count in (1, 15):
        learner = Learner(job["model"], "gainlora_olora", device="cpu")
        for _ in range(count - 1):
            learner.adapters.grow()
        steps.append(start_training(learner, pairs_of(job)[:32]).take_step)
    return time_ratio(steps)


def privacy(job: Job) -> Job:
    """Time a private step against a plain one. The sample rate is 1, so their batches are equal."""
    pairs = pairs_of(job)[:32]
    plain, private = (Learner(job["model"], "olora", device="cpu") for _ in range(2))
    plain_step = start_training(plain, pairs).take_step
    private_step = start_training(private, pairs, dp_epsilon=8).take_step
    return time_ratio([plain_step, private_step])


def scaling(job: Job) -> Job:
    learner = Learner(job["model"], "gainlora_olora", device="cpu")
    task = Task("speed", train=job["texts"])
    epochs = job.get("epochs", 1)
    return {"seconds": timed(lambda: learner.learn(task, epochs=epochs, batch_size=32))}
