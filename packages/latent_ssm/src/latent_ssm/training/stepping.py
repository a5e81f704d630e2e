"""One optimiser step, with no wait for the device. On CUDA it is replayed from a graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from latent_ssm.config import Stage
from latent_ssm.model.soap import Soap
from latent_ssm.training import parallel
from latent_ssm.training.objective import Objective
from latent_ssm.training.pool import Pool

Step = Callable[[Tensor], dict[str, Tensor]]  # rows at which windows start -> the losses
EAGER_STEPS = 3  # CUDA must have run a step before it can record one


def make_step(objective: Objective, optimiser: Soap, pool: Pool, stage: Stage, length: int) -> Step:
    def step(starts: Tensor) -> dict[str, Tensor]:
        loss, terms = objective(pool.batch(starts, length), stage)
        own = torch.autograd.grad(loss, optimiser.parameters, materialize_grads=True)
        gradients = [gradient.contiguous() for gradient in parallel.summed(own)]
        # Unit length makes every batch count alike. One that overflowed counts for nothing.
        scale = 1 / torch.stack(torch._foreach_norm(gradients)).norm().clamp(min=1e-20)
        optimiser.step([(gradient * scale).nan_to_num_(0, 0, 0) for gradient in gradients])
        return {name: term.detach() for name, term in terms.items()}

    return step


class Graphed:
    """`step` recorded once as a CUDA graph, which removes the launch cost of its many kernels."""

    def __init__(self, step: Step) -> None:
        self.step, self.calls = step, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, starts: Tensor) -> dict[str, Tensor]:
        self.calls += 1
        if self.calls <= EAGER_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                terms = self.step(starts)
            torch.cuda.current_stream().wait_stream(self.stream)
            return terms
        if self.calls == EAGER_STEPS + 1:
            self.starts = starts.clone()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.terms = self.step(self.starts)
        self.starts.copy_(starts)
        self.graph.replay()
        return self.terms
