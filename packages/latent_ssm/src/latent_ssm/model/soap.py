"""SOAP: Adam run in the eigenbasis of each weight matrix's gradient covariances.

Vyas et al., 2024. On small networks that must fit to several digits it gets far closer than Adam
in the same time.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

BETAS = (0.95, 0.99)
EPSILON = 1e-12
REFRESH_STEPS = 20
POWER_ITERATIONS = 3


def iterated_basis(covariance: Tensor, basis: Tensor) -> Tensor:
    """`basis`, turned towards the eigenvectors. Unlike `eigh`, this never waits for a GPU."""
    for _ in range(POWER_ITERATIONS):
        stretched = covariance @ basis
        order = (basis * stretched).sum(0).argsort(descending=True)
        basis = torch.linalg.qr(stretched[:, order])[0]
    return basis


class Soap:
    """With `max_side` 0 no matrix is rotated, which is plain Adam.

    `step` does the same tensor operations in place every time, so a CUDA graph can hold it.
    `prepare` does the rest, and is called before each step.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], max_side: int = 256) -> None:
        self.parameters = [p for p in parameters if p.numel()]
        self.mean = [
            p.new_zeros(p.shape).view(len(p) if p.ndim else 1, -1) for p in self.parameters
        ]
        self.square = [torch.zeros_like(mean) for mean in self.mean]  # in the eigenbasis
        self.covariances: dict[tuple[int, int], Tensor] = {}  # by (parameter, axis)
        self.bases: dict[tuple[int, int], Tensor] = {}
        for index, (parameter, mean) in enumerate(zip(self.parameters, self.mean, strict=True)):
            for axis, side in enumerate(mean.shape):
                if parameter.ndim > 1 and 1 < side <= max_side:
                    self.covariances[index, axis] = mean.new_zeros(side, side)
                    self.bases[index, axis] = torch.eye(side, device=mean.device)
        self.step_size = self.mean[0].new_zeros(())
        self.iterates = self.step_size.is_cuda

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resumed run needs. Copy into them to restore it."""
        tensors = {f"mean.{i}": mean for i, mean in enumerate(self.mean)}
        tensors |= {f"square.{i}": square for i, square in enumerate(self.square)}
        for (index, axis), basis in self.bases.items():
            tensors[f"basis.{index}.{axis}"] = basis
            tensors[f"covariance.{index}.{axis}"] = self.covariances[index, axis]
        return tensors

    def prepare(self, steps_done: int, learning_rate: float) -> None:
        first, second = (1 - beta ** (steps_done + 1) for beta in BETAS)
        self.step_size.fill_(learning_rate * second**0.5 / first)
        if steps_done in (1, 4, 10) or (steps_done and steps_done % REFRESH_STEPS == 0):
            self._refresh_bases()

    def _refresh_bases(self) -> None:
        for (index, axis), basis in self.bases.items():
            covariance = self.covariances[index, axis]
            covariance = covariance / covariance.diagonal().sum().clamp(min=1e-30)
            covariance.diagonal().add_(1e-9)  # no denormal numbers if an input never varies
            if self.iterates:
                fresh = iterated_basis(covariance, basis)
            else:
                fresh = torch.linalg.eigh(covariance.cpu())[1].to(basis)  # MPS has no eigh
            # Carry the second moments over as if they were independent variances.
            overlap, square = (fresh.T @ basis).square(), self.square[index]
            square.copy_(overlap @ square if axis == 0 else square @ overlap.T)
            basis.copy_(fresh)

    def _rotate(self, matrix: Tensor, index: int, back: bool = False) -> Tensor:
        left, right = self.bases.get((index, 0)), self.bases.get((index, 1))
        if left is not None:
            matrix = (left if back else left.T) @ matrix
        if right is not None:
            matrix = matrix @ (right.T if back else right)
        return matrix

    @torch.no_grad()
    def step(self, gradients: Iterable[Tensor]) -> None:
        matrices = [g.reshape(mean.shape) for g, mean in zip(gradients, self.mean, strict=True)]
        for (index, axis), covariance in self.covariances.items():
            gradient = matrices[index] if axis == 0 else matrices[index].T
            covariance.addmm_(gradient, gradient.T, beta=BETAS[1], alpha=1 - BETAS[1])
        torch._foreach_lerp_(self.mean, matrices, 1 - BETAS[0])
        rotated = [self._rotate(matrix, index) for index, matrix in enumerate(matrices)]
        torch._foreach_lerp_(self.square, torch._foreach_mul(rotated, rotated), 1 - BETAS[1])
        scales = torch._foreach_sqrt(self.square)
        torch._foreach_add_(scales, EPSILON)
        for index, parameter in enumerate(self.parameters):
            direction = (self._rotate(self.mean[index], index) / scales[index]).clamp_(-3, 3)
            update = self._rotate(direction, index, back=True).view(parameter.shape)
            parameter.addcmul_(update, self.step_size, value=-1)
