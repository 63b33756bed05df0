"""Methods that use the model itself, as a researcher writes them outside the package."""

import torch
from torch import nn

from minicl import Method, Pair, SeqLoRA


class SelfDistillation(SeqLoRA):
    """The model answers each prompt itself, and learns to do so as if it had seen the answer."""

    def replace_loss(self, lora, batch):
        model = lora.model
        own = model.generate(batch.examples, temperature=1.0, max_new_tokens=8, seed=0)
        shown = [Pair([*x.answer, *x.prompt], y.answer) for x, y in zip(batch.examples, own)]
        with model.branches_off():
            teacher = model.states(shown)
        return model.kl(model.states(own), teacher)


class GenerativeReplay(SeqLoRA):
    """Before each task, the model writes examples that begin as those of earlier tasks did."""

    def __init__(self, count: int = 4):
        super().__init__()
        self.count, self.openings, self.written = count, [], []

    def begin_task(self, lora, data):
        model = lora.model
        starts = [Pair(opening, []) for opening in self.openings for _ in range(self.count)]
        rests = model.generate(starts, temperature=1.0, max_new_tokens=12)
        prompts = [model.decode(start + rest) for start, rest in rests]
        self.written = model.generate(model.encode(prompts))

    def extra_examples(self):
        return self.written

    def end_task(self, lora, data):
        self.openings.append(list(data.examples()[0].prompt[:4]))


class AGEM(SeqLoRA):
    """A step may not raise the loss on a memory of earlier tasks (Chaudhry et al., 2019)."""

    def __init__(self, kept: int = 64, drawn: int = 8):
        super().__init__()
        self.kept, self.drawn, self.memory = kept, drawn, []

    def end_task(self, lora, data):
        self.memory += data.examples()[: self.kept]

    def before_step(self, lora, observed):
        if not self.memory:
            return
        chosen = torch.randperm(len(self.memory))[: self.drawn]
        old = lora.model.gradients([self.memory[index] for index in chosen])
        overlap = sum((weight.grad * gradient).sum() for weight, gradient in old.items())
        size = sum(gradient.square().sum() for gradient in old.values())
        if overlap < 0:
            for weight, gradient in old.items():
                weight.grad -= overlap / size * gradient


class ProgressivePrompts(Method):
    """Each task puts a soft prompt before the earlier ones (Razdaibiedina et al., 2023)."""

    needs_task_id = True

    def __init__(self, length: int = 3, prompt_lr: float = 0.1):
        super().__init__()
        self.length, self.prompt_lr, self.prompts = length, prompt_lr, nn.ParameterList()

    def grow(self, lora, feature_width):
        self.prompts.requires_grad_(False)
        self.prompts.append(torch.zeros(self.length, feature_width))

    def begin_task(self, lora, data):
        tokens = torch.randint(len(lora.model.head), (self.length,))
        self.prompts[-1].copy_(lora.model.embed(tokens.tolist()))

    def parameter_groups(self, lora):
        return [{"params": self.prompts[-1], "lr": self.prompt_lr, "weight_decay": 0.01}]

    def prompt_embeddings(self, task):
        prompts = list(self.prompts)[: None if task is None else task + 1]
        return torch.cat(prompts[::-1])


class MagMax(SeqLoRA):
    """Each base weight takes the largest change that any task has made (Marczak et al., 2024)."""

    def __init__(self, scale: float = 0.5):
        super().__init__()
        self.scale, self.largest, self.last_B = scale, {}, {}

    def begin_task(self, lora, data):
        # Training goes on from the last task's own weights, and not from the merged ones.
        for name, branches in lora.items():
            if name in self.largest:
                lora.projections[name].weight -= self.scale * self.largest[name]
                branches.B.copy_(self.last_B[name])

    def end_task(self, lora, data):
        for name, branches in lora.items():
            change = branches.scale * branches.B @ branches.A
            old = self.largest.get(name, change)
            self.largest[name] = torch.where(change.abs() > old.abs(), change, old)
            lora.projections[name].weight += self.scale * self.largest[name]
            self.last_B[name] = branches.B.clone()
            branches.B.zero_()
