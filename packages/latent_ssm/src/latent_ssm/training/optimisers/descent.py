"""One step of Levenberg-Marquardt, on one batch of simulations.

The loss is the mean, over leads and coordinates, of the log of the mean squared error. So a noisy
sensor, or a lead at which an unstable plant has run away, counts for little.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from latent_ssm.identification.starts import LEAST_VARIANCE
from latent_ssm.model.api import LatentSSM
from latent_ssm.training.gauss_newton import Simulation
from latent_ssm.training.optimisers.prior import Prior

ROWS_PER_WEIGHT, LEAST_ROWS = 2, 192
TELLING_LEADS = 100
ATTEMPTS, CORRECTIONS = 5, 3


def loss_of(simulation: Simulation, errors: Tensor) -> float:
    value = float((simulation.mean_squares(errors) + LEAST_VARIANCE).log().mean())
    return value if math.isfinite(value) else math.inf


class Descent:
    def __init__(self, model: LatentSSM, parameters: Sequence[nn.Parameter], steps: int) -> None:
        """The training data has so many `steps`."""
        self.model, self.parameters, self.steps = model, parameters, steps
        self.prior, self.damping = Prior(model, parameters), torch.ones((), dtype=torch.float64)

    def weights(self) -> Tensor:
        return parameters_to_vector(self.parameters).detach().double()

    @torch.no_grad()
    def _set(self, weights: Tensor) -> None:
        parts = weights.split([parameter.numel() for parameter in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
        self.model.field.constrain()

    def _independent(self, errors: Tensor, known: Tensor) -> float:
        """How many independent errors the training data is worth."""
        errors = errors[:, :TELLING_LEADS]  # a longer horizon takes nothing from what these show
        alike = (errors[:, 1:] * errors[:, :-1]).sum((0, 1)) / (errors.square().sum((0, 1)) + 1e-20)
        shares = ((1 - alike) / (1 + alike)).clamp(1 / errors.shape[1], 1)
        shares *= known.float().mean((0, 1)).clamp(min=1e-3)
        return self.steps * float(shares.sum()) * self.prior.tempering

    def _limits(self) -> tuple[Tensor, Tensor]:
        """The field's excess [K], and its Jacobian [K, P]."""
        excess = self.model.field.excess().to(self.prior.centre)
        if not excess.requires_grad:
            return excess[:0], self.prior.centre.new_zeros(0, len(self.prior.centre))
        rows = (
            torch.autograd.grad(x, self.parameters, retain_graph=True, materialize_grads=True)
            for x in excess
        )
        return excess.detach(), torch.stack(
            [torch.cat([x.flatten() for x in row]) for row in rows]
        ).double()

    def take(
        self,
        simulation: Simulation,
        start: Tensor,
        states: Tensor,
        errors: Tensor,
        generator: torch.Generator,
        learning: bool,
    ) -> float:
        """Take a step, and give the fall in the loss. While `learning`, the prior adapts."""
        now, origin = errors.detach(), start.detach().double()
        scales = (simulation.mean_squares(now) + LEAST_VARIANCE).mul(now[0].numel()).rsqrt()
        rows = max(LEAST_ROWS, ROWS_PER_WEIGHT * len(start))
        sketch = simulation.jacobian(start.detach(), states, scales, rows, generator)
        exact = sketch.double().nan_to_num_(0, 0, 0).cpu().numpy()
        curvature = torch.from_numpy(exact.T @ exact).to(origin.device)  # NumPy uses the symmetry
        independent = self._independent(now, simulation.known)
        if learning:
            self.prior.learn(origin, independent * curvature)
        curvature += self.prior.precision() / independent

        def strayed(changes: Tensor) -> Tensor:
            return self.prior.whitened(origin + changes) / float(independent**0.5)

        def penalty(change: Tensor) -> float:
            return float(strayed(change).square().sum())

        def slope(misses: Tensor, change: Tensor) -> Tensor:
            """Half the gradient, through the Jacobian at the start."""
            seed = misses * scales.square() / len(misses)
            (pulled,) = torch.autograd.grad(errors, start, seed, retain_graph=True)
            return pulled.double() + self.prior.pull(origin + change) / independent

        @torch.no_grad()
        def tried(change: Tensor) -> tuple[Tensor, float]:
            self._set(origin + change)
            misses = simulation.run()[1]
            return misses, loss_of(simulation, misses) + penalty(change)

        gradient, loss = slope(now, 0 * origin), loss_of(simulation, now) + penalty(0 * origin)
        limits = self._limits()
        for _ in range(ATTEMPTS):
            damping = float(self.damping)
            root, change, failed = _solve(
                curvature + torch.diag(torch.full_like(origin, damping)), gradient, *limits
            )
            promised = float(damping * change @ change - gradient @ change)
            misses, reached = (now, math.inf) if failed else tried(change)
            # A sketch errs, and the valleys are curved. Further steps with the same Jacobian,
            # mixed as in Anderson's method, correct both, and allow far longer steps.
            tries = [(change, misses)]
            while len(tries) <= CORRECTIONS and 0.5 * promised > loss - reached > -6:
                pull = slope(misses, change) + damping * change
                further = change - 0.6 * torch.cholesky_solve(pull[:, None], root)[:, 0]
                tries.append((further, tried(further)[0]))
                if not tries[-1][1].abs().max() < 1e6:
                    reached = tried(change)[1]
                    break
                change, misses = _mixed(tries, scales / len(now) ** 0.5, strayed, damping)
                reached = loss_of(simulation, misses) + penalty(change)
                if len(tries) > CORRECTIONS or loss - reached >= 0.5 * promised:
                    reached = tried(change)[1]
                    break
            if reached < loss and promised > 0:
                share = min(1.0, 1.5 * (loss - reached) / promised)
                self.damping.mul_(max(1 / 3, 1 - (2 * share - 1) ** 3)).clamp_(min=1e-8)
                return loss - reached
            self.damping.mul_(5).clamp_(max=1e12)
        self._set(origin)
        return 0.0


def _solve(
    matrix: Tensor, gradient: Tensor, excess: Tensor, slopes: Tensor
) -> tuple[Tensor, Tensor, bool]:
    """A Cholesky factor, the step, and whether that failed. A stiff spring holds each limit that
    the step would cross."""
    for last in (False, True):
        root, failed = torch.linalg.cholesky_ex(matrix)
        change = -torch.cholesky_solve(gradient[:, None], root)[:, 0]
        crossed = excess + slopes @ change > 0
        if last or not crossed.any():
            break
        normals = slopes[crossed]
        softness = (normals.T * torch.cholesky_solve(normals.T, root)).sum(0)
        springs = normals.T * (1e4 / softness)
        matrix, gradient = matrix + springs @ normals, gradient + springs @ excess[crossed]
    return root, change, bool(failed)


def _mixed(
    tries: list[tuple[Tensor, Tensor]],
    scales: Tensor,
    strayed: Callable[[Tensor], Tensor],
    damping: float,
) -> tuple[Tensor, Tensor]:
    """The best affine mix of changes [P] and their errors, if errors are linear between them."""
    changes, errors = (torch.stack(each) for each in zip(*tries, strict=True))
    parts = (
        (errors * scales).flatten(1).double(),
        strayed(changes),
        damping**0.5 * changes,
    )
    residuals = torch.cat(parts, 1)
    steps = residuals[:-1] - residuals[-1]
    shares = -torch.linalg.pinv(steps @ steps.T, hermitian=True) @ (steps @ residuals[-1])
    shares = torch.cat([shares, 1 - shares.sum(0, keepdim=True)])
    return shares @ changes, torch.tensordot(shares.float(), errors, 1)
