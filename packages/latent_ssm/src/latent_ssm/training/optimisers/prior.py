"""A Gaussian prior on the weights, whose spread the data sets by the evidence (MacKay, 1992).

The units of a network share one covariance for what they read, and one for what they drive. A
machine's nonlinearity mostly reads and drives few directions, such as friction on one speed, and
the others then shrink away. That leaves less to go wrong where the data is thin.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from latent_ssm.model.api import LatentSSM

SPREAD = 0.5  # of a network's weight, or of a trained weight's change, before the data has a say
LEAST_SPREAD = 0.003
INERTIA = 2.0  # the units' worth of evidence that a covariance has for staying as it is
TEMPERING = 0.2  # a network's errors are its own misfit too, which says less than noise would


class Prior:
    """Its precision is RᵀR. R is `scales` on the diagonal, and a root for each unit of a group."""

    def __init__(self, model: LatentSSM, parameters: Sequence[nn.Parameter]) -> None:
        """A model that was trained before is held near where it is, by a fixed spread."""
        tuning = bool(model.metrics.get("steps"))
        self.centre = parameters_to_vector(parameters).detach().double()
        self.scales = torch.full_like(self.centre, tuning / SPREAD)
        numbers = torch.arange(len(self.centre), device=self.centre.device)
        places = dict(zip(parameters, numbers.split([p.numel() for p in parameters]), strict=True))
        self.groups: list[Tensor] = []  # each [units, k], of places among the weights
        for part in () if tuning else (model.layout, model.field):
            for name in (*part.held_at_zero, *part.held_at_start):
                own = places.get(part.get_parameter(name), numbers[:0])
                self.scales[own] = 1 / SPREAD
                self.centre[own] *= name in part.held_at_start
            if part.units:
                last, *first = map(part.get_parameter, part.units)
                self.groups.append(places[last].view_as(last).T)
                self.groups.append(torch.cat([places[p].view(len(p), -1) for p in first], 1))
        for doubtful in map(model.field.get_parameter, () if tuning else model.field.doubtful):
            self.groups += places[doubtful].view_as(doubtful).split(1, 1)
        self.roots = [torch.eye(g.shape[1]).to(self.centre) / SPREAD for g in self.groups]
        self.tempering = TEMPERING if self.groups else 1.0

    def state(self) -> dict[str, Tensor]:
        return {"centre": self.centre} | {f"root.{i}": root for i, root in enumerate(self.roots)}

    def whitened(self, weights: Tensor) -> Tensor:
        """R times the distance of `weights` [..., P] from the centre."""
        return self._times_root(weights - self.centre)

    def pull(self, weights: Tensor) -> Tensor:
        """Half the gradient of the square of that."""
        return self._times_root(self.whitened(weights))

    def _times_root(self, vectors: Tensor) -> Tensor:
        products = self.scales * vectors
        for group, root in zip(self.groups, self.roots, strict=True):
            products[..., group] = vectors[..., group] @ root  # a root is symmetric
        return products

    def precision(self) -> Tensor:
        matrix = torch.diag(self.scales.square())
        for group, root in zip(self.groups, self.roots, strict=True):
            matrix[group[:, :, None], group[:, None]] = root @ root
        return matrix

    def learn(self, weights: Tensor, information: Tensor) -> None:
        """One step towards the covariances under which the data is likeliest.

        There, the weights scatter as widely as the number of them that the data determines.
        `information` [P, P] is the data's precision for the `weights` [P].
        """
        if not self.groups:
            return
        total = information + self.precision()
        total.diagonal().mul_(1 + 1e-9).add_(1e-2)  # no data fixes the basis of the state
        factor, failed = torch.linalg.cholesky_ex(total)
        if failed:
            return
        posterior = torch.cholesky_inverse(factor)
        for group, root in zip(self.groups, self.roots, strict=True):
            eye, white = torch.eye(len(root)).to(root), weights[group] @ root
            doubt = root @ posterior[group[:, :, None], group[:, None]].sum(0) @ root
            mixed = torch.linalg.solve(root, _inverse_root((len(group) + INERTIA) * eye - doubt))
            covariance = mixed @ (white.T @ white + INERTIA * eye) @ mixed.T
            root.copy_(_inverse_root(covariance, LEAST_SPREAD**2))
            self.centre[group] = 0


def _inverse_root(matrix: Tensor, least: float = 1e-12) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return axes * values.clamp(min=least).rsqrt() @ axes.T  # type: ignore[no-any-return]
