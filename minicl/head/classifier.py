"""The head of a label task: a closed-form classifier with a calibrated confidence."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from ..core.adapters.state import as_notes, read_notes
from ..core.models.tokens import Sequences
from ..core.network import Network, State
from ..core.utils.seeds import sample
from ..metrics.calibration import FEWEST_ROWS, fit_temperature
from .features import Features
from .lda import Solution, Sums, indices_of

MOST_CALIBRATION_ROWS = 2000
UNTYPICAL_SHARE = 0.01  # of a task's own prompts, which count as more likely to have no label
TYPICAL_MARGIN = math.log(99)  # in temperatures: the median prompt keeps 99% of its confidence


def lead_of(scores: Tensor) -> Tensor:
    """Return the best score less the mean. It is small for a prompt that is like no label."""
    return scores.amax(1) - scores.mean(1)


@dataclass(frozen=True)
class Calibration:
    """Scores are in units of the labels' separation, so that these values suit later stages."""

    temperature: float = 0.05
    least_lead: float | None = None
    rows: int = 0

    def with_rows(self, scores: Tensor, targets: Tensor) -> "Calibration":
        """Average in the estimate from more held-out rows."""
        temperature = fit_temperature(scores, targets)
        leads = lead_of(scores)
        untypical, typical = float(leads.quantile(UNTYPICAL_SHARE)), float(leads.median())
        # With few labels or very similar rows, the two are too close to tell prompts apart.
        lead = min(untypical, typical - TYPICAL_MARGIN * temperature)
        rows = self.rows + len(targets)
        share = len(targets) / rows
        temperature = share * temperature + (1 - share) * self.temperature
        return Calibration(temperature, share * lead + (1 - share) * (self.least_lead or 0), rows)

    def in_scope(self, scores: Tensor) -> Tensor:
        """Return the chance that any label applies to each row of `scores`."""
        if self.least_lead is None or scores.shape[1] == 1:
            return torch.ones(len(scores))
        return ((lead_of(scores) - self.least_lead) / self.temperature).sigmoid()


@dataclass(frozen=True)
class Head:
    features: Features
    labels: list[str]
    weight: Tensor  # [features, labels]
    bias: Tensor
    calibration: Calibration

    @classmethod
    def solve(
        cls,
        features: Features,
        sums: Sums,
        calibration: Calibration,
        states: Tensor | None = None,
        answers: Sequence[str] = (),
    ) -> "Head":
        """`states` and `answers` are those of the newest rows in `sums`, for calibrating."""
        solution, device = Solution(sums), sums.means.device
        unit = (solution.separations().mean() / 2).clamp(min=1e-6)
        targets = indices_of(answers, sums.labels)
        usable = (sums.counts.cpu()[targets] > 1).nonzero()[:, 0]
        if states is not None and len(usable) >= FEWEST_ROWS and len(sums.labels) > 1:
            chosen = usable[sample(len(usable), MOST_CALIBRATION_ROWS, "calibration")]
            expanded = features.expand(states[chosen], device)
            scores = solution.held_out_scores(expanded, targets[chosen].to(device)) / unit
            calibration = calibration.with_rows(scores.cpu(), targets[chosen])
        weight, bias = (solution.weight / unit).cpu(), (solution.bias / unit).cpu()
        return cls(features, sums.labels, weight, bias, calibration)

    def scores(self, network: Network, prompts: Sequences) -> tuple[Tensor, Tensor]:
        """Return the labels' logits, [prompts, labels], and the chance that any label applies."""
        states = self.features.mean_states(network, prompts)
        scores, weight = torch.zeros(len(prompts), len(self.labels)), self.weight.to(network.device)
        for rows, expanded in self.features.in_parts(states, network.device):
            scores[rows] = (expanded @ weight).cpu() + self.bias
        found = scores / self.calibration.temperature, self.calibration.in_scope(scores)
        # Processes must agree on every answer, and unlike hardware rounds differently.
        return network.dist.on_main(lambda: found)

    def state_dict(self) -> State:
        notes = as_notes({"labels": self.labels, "calibration": asdict(self.calibration)})
        tensors = vars(self.features) | {"weight": self.weight, "bias": self.bias, "notes": notes}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "Head":
        notes = read_notes(state)
        features = Features(state["prefix"], state["suffix"], state["centre"])
        calibration = Calibration(**notes["calibration"])
        return cls(features, notes["labels"], state["weight"], state["bias"], calibration)
