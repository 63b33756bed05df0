"""Subspace memory: an orthonormal basis M of the input directions that earlier tasks used."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..messages import MiniclError

# Singular values below this share of ||C||_F are the rounding noise of fp32 activations.
NOISE_FLOOR = 1e-5


@dataclass(frozen=True)
class Coverage:
    """The share of a task's energy that the memory must hold after the task.

    It starts at `eps`, and rises until task number `horizon`.
    """

    eps: float = 0.995
    horizon: int = 15

    def after(self, task_number: int) -> float:
        return self.eps + (1 - self.eps) * (min(task_number, self.horizon) - 1) / self.horizon


class Memory(nn.Module):
    """The memory of one input. C is the mean of x x^T over a task: [width, width], in fp64."""

    basis: Tensor  # [width, directions], fp64

    def __init__(self, width: int, label: str) -> None:
        super().__init__()
        self.label = label
        self.register_buffer("basis", torch.empty(width, 0, dtype=torch.float64))

    def outside(self, rows: Tensor) -> Tensor:
        """Return rows (I - M M^T), the part of each row that lies outside the memory."""
        rows = rows.to(self.basis)
        return rows - rows @ self.basis @ self.basis.T

    def _residual(self, C: Tensor) -> tuple[Tensor, Tensor]:
        """Return the left singular vectors of C - M M^T C, and their shares of ||C||_F^2."""
        C = C.to(self.basis.device)
        if not bool(C.isfinite().all()):
            raise MiniclError(
                f"The input of {self.label} is not finite. "
                "Check the model, or use a higher precision."
            )
        # R R^T has the same vectors and the squared values, and is much faster to decompose.
        residual = self.outside(C.T).T
        squares, vectors = (x.flip(-1) for x in torch.linalg.eigh(residual @ residual.T))
        energy = C.norm().square()
        is_signal = squares > NOISE_FLOOR**2 * energy
        return vectors[:, is_signal], squares[is_signal] / energy

    def _orthonormal(self, vectors: Tensor) -> Tensor:
        """Remove what rounding left inside M, and make each vector's largest entry positive."""
        vectors = torch.linalg.qr(self.outside(vectors.T).T).Q
        return vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()

    def new_directions(self, C: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Return the directions outside the memory that this task uses most: [count, width]."""
        width, used = self.basis.shape
        if width - used < count:
            raise MiniclError(
                f"The memory of {self.label} is full: {used} of {width} directions are taken, "
                f"and the task needs {count} more. "
                "Start a run with a lower memory_eps or lora_rank, or with a wider model."
            )
        vectors = self._residual(C)[0][:, :count]
        filler = torch.randn(width, count, dtype=torch.float64, generator=generator).to(vectors)
        return self._orthonormal(torch.cat([vectors, filler[:, vectors.shape[1] :]], 1)).T

    def extend(self, C: Tensor, coverage: Coverage, task_number: int) -> None:
        """Add the task's strongest directions, until the memory covers enough of it."""
        vectors, shares = self._residual(C)
        # Entry i is the share that is covered without vector i and the later ones.
        covered_before = 1 - shares.flip(0).cumsum(0).flip(0)
        count = int((covered_before < coverage.after(task_number)).sum())
        if task_number == 1 and count > 1:
            count -= 1  # as the official code does; eps is tuned to it
        if count:
            self.basis = torch.cat([self.basis, self._orthonormal(vectors[:, :count])], 1)


def second_moment(rows: Tensor) -> Tensor:
    return rows.double().T @ rows.double() / len(rows)
