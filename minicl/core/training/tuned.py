"""The fast training pass: compiled blocks, and fixed shapes that a CUDA graph can replay."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..messages import log
from ..methods.base import has_hooks
from ..models.compiling import can_trace, compiled_passes
from ..models.fast_paths import ATTENTION, COMPILE, DIFFERS, are_finite, is_near
from ..models.kernels import token_losses
from ..models.layers import Linear, in_mode
from ..models.packing import FIXED_ROWS
from ..models.tokens import Pair
from ..network import Network
from ..tuning import LOSS_HOOKS, MODEL_HOOKS

# Work is counted as tokens times the weights that they pass. An H100 does about 1e14 a second.
WORK_TO_COMPILE = 5e15  # of a task. Compiling gains about a tenth, and later tasks gain too.
MOST_WORK_IN_A_GRAPH = 4e11  # of one block in one pass. Beyond it, the host keeps up anyway.
STEPS_TO_CAPTURE = 16  # that must be left
MOST_PROBES = 6
MOST_SHARED_LENGTH = 1024  # T5's bias is quadratic, so longer sequences get graphs of their own


class TunedPasses:
    """Which kernels a pass runs follows from its task and its batch, and not from earlier steps.

    A graph gives the same bits as the pass that it replays, so resuming changes nothing.
    """

    def __init__(
        self,
        network: Network,
        task: int,
        weights: Sequence[Tensor],
        pairs: Sequence[Pair],
        all_tokens: bool,
    ) -> None:
        self.network, self.task, self.weights, self.all_tokens = network, task, weights, all_tokens
        self.pairs = pairs
        prompts, answers = (min(max(map(len, each)), MOST_SHARED_LENGTH) for each in zip(*pairs))
        self.longest = prompts, answers
        self.tuning, self.fast = network.tuning, network.tuning.fast
        backbone, method = network.backbone, network.adapters.method
        linears = [x for x in backbone.modules() if isinstance(x, Linear)]
        self.weight_count = sum(x.in_features * x.out_features for x in linears)
        self.weights_per_block = self.weight_count / len(list(backbone.blocks()))
        runs_other_code = has_hooks(method, MODEL_HOOKS + LOSS_HOOKS)
        self.may_be_fixed = not (runs_other_code or method.trains_backbone or network.is_sharded)
        with network.adapters.lora.unchanging():  # its first use moves the weights that it fuses
            self.footprint = self.tuning.footprint()
        self.is_plain_model = self.wants_compiler = False
        self.warm_ups = 1.0

    def begin_step(self, steps_left: int) -> None:
        if self.fast.allowed:
            self.is_plain_model = self.tuning.is_plain_model(self.footprint)
        is_repaid = self.network.settings.cuda_graphs or steps_left >= STEPS_TO_CAPTURE
        self.warm_ups = 1 if is_repaid else math.inf

    # Compiling

    @property
    def compiles(self) -> bool:
        return self.wants_compiler and self.is_plain_model and self.fast.is_on(COMPILE)

    def prepare_compiler(self, epochs: int) -> None:
        """Compile the blocks if this task repays it. Call this in `Trainer.training_mode`."""
        tokens = epochs * sum(len(pair.prompt) + len(pair.answer) for pair in self.pairs)
        is_long = tokens * self.weight_count / self.network.dist.size >= WORK_TO_COMPILE
        self.wants_compiler = bool(self.network.settings.compile or is_long)
        if not self.compiles:
            return
        is_checked = COMPILE in self.fast.verdicts
        try:
            if not is_checked:
                if not can_trace():
                    return self.fast.give_up(COMPILE, "is switched off in torch")
                log.info("Compiling the model, which takes up to a few minutes the first time.")
            # Kernels are tuned to the first sizes that the compiler sees, so those are fixed.
            self.gradient([Pair([row] * (110 + row), [row] * (9 + row)) for row in range(4)], True)
            if not is_checked and not self.compiler_agrees():
                return self.fast.give_up(COMPILE, DIFFERS)
            self.fast.verdicts[COMPILE] = True
            self.fast.used.add(COMPILE)
        except Exception as error:
            self.fast.give_up(COMPILE, error)

    def compiler_agrees(self) -> bool:
        """Compare without dropout, since compiled code draws other masks.

        In 16 bits, rounding alone moves some batches' gradients by half, so one must agree.
        """
        network, pairs = self.network, self.pairs
        tolerances = (1e-4, 1e-3) if network.precision == "fp32" else (0.03, 0.25)
        with in_mode(False, network.backbone, network.adapters.method):
            for start in range(0, min(len(pairs), 2 * MOST_PROBES), 2):
                found, expected = (
                    self.gradient(pairs[start : start + 2], x) for x in (True, False)
                )
                if are_finite(expected) and all(map(is_near, found, expected, tolerances)):
                    return True
        return False

    def gradient(self, pairs: Sequence[Pair], compiles: bool) -> list[Tensor]:
        network = self.network
        with network.adapters.lora.unchanging(), compiled_passes(network.backbone, compiles):
            loss = network.token_losses(pairs, self.task, self.all_tokens).sum()
            return loss_and_gradient(loss, self.weights)

    # Passes with fixed shapes

    def is_fixed(self, pairs: Sequence[Pair]) -> bool:
        """Return whether `fixed_pass` covers this micro-batch, and a graph would speed it up."""
        if not (self.may_be_fixed and self.is_plain_model and self.fast.is_on(ATTENTION)):
            return False
        tokens = sum(len(pair.prompt) + len(pair.answer) for pair in pairs)
        has_trained_gates = any(x.requires_grad for x in self.network.adapters.method.parameters())
        if not (self.all_tokens or has_trained_gates):
            shared = self.network.backbone.shareable([pair.prompt for pair in pairs], None)
            tokens -= shared * (len(pairs) - 1)
        return tokens * self.weights_per_block <= MOST_WORK_IN_A_GRAPH

    def fixed_pass(self, pairs: Sequence[Pair], scale: float, gradient: Tensor) -> Tensor:
        """Return `scale` times the summed cross-entropy, and add its gradient to the flat one."""
        network, backbone, compiles = self.network, self.network.backbone, self.compiles
        prompts, answers = zip(*pairs)
        # The method's own code stays outside the graph, which only takes and gives tensors.
        gates = network.rank_gates(prompts, self.task)
        own_gates = None
        if gates is not None:
            own_gates = torch.cat(
                [gates.detach(), gates.new_zeros(-len(gates) % FIXED_ROWS, gates.shape[1])]
            )
        trains_gates = gates is not None and gates.requires_grad
        prefix_length = 0 if self.all_tokens else backbone.shareable(prompts, gates)
        inputs = backbone.pack(prompts, answers, "fixed", prefix_length, self.longest)
        labels = network.labels(pairs)
        fillers = 0, inputs.outputs - len(labels)
        scales = F.pad(torch.full_like(labels, scale, dtype=torch.float32), fillers)
        labels = F.pad(labels, fillers)

        def work() -> list[Tensor]:
            leaf = None if own_gates is None else own_gates.detach().requires_grad_(trains_gates)
            with network.adapters.lora.unchanging(), compiled_passes(backbone, compiles):
                losses = token_losses(backbone.states(inputs, leaf), backbone.head, labels)
                others = [leaf] if leaf is not None and trains_gates else []
                return loss_and_gradient((losses * scales).sum(), self.weights, others)

        tensors = [*inputs.tensors(), labels, scales, *([] if own_gates is None else [own_gates])]
        key = inputs.shapes(), getattr(own_gates, "shape", None), trains_gates, compiles
        loss, flat, *of_gates = self.tuning.training.run(key, work, tensors, self.warm_ups)
        gradient += flat
        if gates is not None and of_gates:
            gates.backward(of_gates[0][: len(gates)])
        return loss


def loss_and_gradient(
    loss: Tensor, weights: Sequence[Tensor], others: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Return the loss, the weights' gradients as one flat tensor, and those of `others`."""
    parts = torch.autograd.grad(loss, [*weights, *others], materialize_grads=True)
    flat = torch.cat([part.flatten() for part in parts[: len(weights)]])
    return [loss.detach(), flat, *parts[len(weights) :]]
