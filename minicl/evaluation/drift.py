"""Measure how far a run's model has drifted from the base model on its general examples."""

import torch

from ..core.training.handle import Model
from ..general.examples import General
from ..general.writing import general_examples
from ..inference.routing import Route, gather, route
from ..store.run import Run


@torch.no_grad()
def measure_drift(run: Run) -> float | None:
    """Return KL(base || model) per token of the held-out general examples, if there are any."""
    if not any(example.is_held_out for example in General.of(run.history).examples):
        return None
    general = general_examples(run, to_train=False)
    prompts = [example.prompt for example in general.examples if example.is_held_out]
    pairs, base_head = general.pairs(is_held_out=True), run.network.base_head()
    tokens = sum(len(pair.answer) for pair in pairs)

    def shares(each: Route) -> list[float]:
        model = Model(run.network, each.tokenizer.codec, each.branch)
        own = [pairs[place] for place in each.places]
        mean = float(model.mean_loss(own, general.divergence(model, base_head)))
        return [mean * len(pair.answer) / tokens for pair in own]

    is_told = run.method.needs_task_id and run.manifest.stages
    task = run.manifest.task(run.manifest.stages[-1].name) if is_told else None
    routes = route(run, prompts, task, to_base=not run.manifest.stages, may_guess=True, where=None)
    return max(sum(gather(run, routes, shares)), 0.0)  # rounding can leave a tiny negative number
