"""The baseline of speed.py and gpu.py: `transformers` and `peft`, with their default attention."""

import time
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BitsAndBytesConfig,
)

Job = dict[str, Any]
Pairs = list[tuple[list[int], list[int]]]


def load(job: Job) -> Any:
    is_t5 = AutoConfig.from_pretrained(job["model"]).is_encoder_decoder
    model_class = AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM
    options = {"dtype": job.get("dtype", torch.float32), "device_map": job.get("device", "cpu")}
    if job.get("quantize"):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=options["dtype"]
        )
    base = model_class.from_pretrained(job["model"], **options)
    return PeftModel.from_pretrained(base, job["adapter"], is_trainable=True).eval()


def pad(rows: list[list[int]], value: int, left: bool = False) -> torch.Tensor:
    gaps = [[value] * (max(map(len, rows)) - len(row)) for row in rows]
    return torch.tensor([gap + row if left else row + gap for gap, row in zip(gaps, rows)])


def loss_of(model: Any, pairs: Pairs) -> torch.Tensor:
    if model.config.is_encoder_decoder:
        ids = [prompt for prompt, _ in pairs]
        labels = [answer for _, answer in pairs]
    else:
        ids = [prompt + answer for prompt, answer in pairs]
        labels = [[-100] * len(prompt) + answer for prompt, answer in pairs]
    inputs = {
        "input_ids": pad(ids, 0),
        "attention_mask": pad(ids, -1) >= 0,
        "labels": pad(labels, -100),
    }
    return model(**{name: x.to(model.device) for name, x in inputs.items()}, use_cache=False).loss


def answers_of(model: Any, prompts: list[list[int]], new_tokens: int = 50) -> list[list[int]]:
    left = not model.config.is_encoder_decoder
    ids = pad(prompts, 0, left).to(model.device)
    mask = pad(prompts, -1, left).to(model.device) >= 0
    output = model.generate(
        input_ids=ids, attention_mask=mask, max_new_tokens=new_tokens, pad_token_id=0
    )
    if left:  # a decoder-only model's output starts with the prompt
        output = output[:, ids.shape[1] :]
    return output.tolist()


def first_answer(job: Job) -> Job:
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    answer = answers_of(load(job), [tokenizer(job["prompt"]).input_ids], new_tokens=4)[0]
    return {"answer": tokenizer.decode(answer, skip_special_tokens=True)}


@torch.no_grad()
def inference(job: Job) -> Job:
    model = load(job)
    prompts = [prompt for prompt, _ in job["pairs"]]
    result: Job = {"losses": [loss_of(model, [pair]).item() for pair in job["pairs"][:4]]}
    by_length = sorted(prompts, key=len)
    for name, ordered, size in (
        ("sorted_seconds", by_length, min(32, len(prompts) // 2)),
        ("seconds", prompts, 32),
    ):
        started = time.perf_counter()
        result["ids"] = []
        for start in range(0, len(ordered), size):
            result["ids"] += answers_of(model, ordered[start : start + size])
        result[name] = time.perf_counter() - started
    return result


class Trainer:
    def __init__(self, model: Any, micro_batch: int = 8, lr: float = 3e-4) -> None:
        self.model = model.train()
        self.micro_batch = micro_batch
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        is_fused = model.device.type == "cuda" or None  # as in transformers' own trainer
        self.optimizer = torch.optim.AdamW(self.weights, lr, weight_decay=0, fused=is_fused)

    def step(self, batch: Any) -> None:
        tokens = sum(len(answer) for _, answer in batch)
        for start in range(0, len(batch), self.micro_batch):
            part = batch[start : start + self.micro_batch]
            part_tokens = sum(len(answer) for _, answer in part)
            (loss_of(self.model, part) * part_tokens / tokens).backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def train(model: Any, pairs: Pairs, micro_batch: int = 8) -> float:
    trainer = Trainer(model, micro_batch)
    started = time.perf_counter()
    for first in range(0, len(pairs), 32):
        trainer.step(pairs[first : first + 32])
    trainer.weights[0].sum().item()  # waits for a GPU
    return time.perf_counter() - started


def training(job: Job) -> Job:
    model = load(job)
    pairs = job["pairs"]
    by_length = sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))
    train(model, by_length[:8])  # warm-up
    return {"sorted_seconds": train(model, by_length), "seconds": train(model, pairs)}


def branches(job: Job) -> Job:
    one, many = load(job), load(job)
    pairs = job["pairs"][:32]
    for index in range(14):
        many.add_adapter(f"old{index}", LoraConfig.from_pretrained(job["adapter"]))
    many.base_model.set_adapter(list(many.peft_config))
    for name, weight in many.named_parameters():
        weight.requires_grad_(".default." in name)
    return {"ratio": median(train(many, pairs) / train(one, pairs) for _ in range(3))}
