"""SOAP and Adam. No step waits for the device, and on CUDA each is replayed from a graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from latent_ssm.config import Stage
from latent_ssm.model.soap import Soap
from latent_ssm.model.solvers import FIXED_STEP
from latent_ssm.model.spec import Spec
from latent_ssm.training import parallel
from latent_ssm.training.feed import Feed
from latent_ssm.training.objective import Objective
from latent_ssm.training.optimisers.base import Optimiser, register_optimiser
from latent_ssm.training.schedule import Schedule

Step = Callable[[Tensor], dict[str, Tensor]]  # rows at which windows start -> the losses
EAGER_STEPS = 3  # CUDA must have run a step before it can record one


def can_capture(spec: Spec) -> bool:
    return spec.solver in (*FIXED_STEP, "discrete") and parallel.size() == 1


def descend_on(loss: Tensor, soap: Soap) -> None:
    own = torch.autograd.grad(loss, soap.parameters, materialize_grads=True)
    gradients = [gradient.contiguous() for gradient in parallel.summed(own)]
    # Unit length makes every batch count alike. One that overflowed counts for nothing.
    scale = 1 / torch.stack(torch._foreach_norm(gradients)).norm().clamp(min=1e-20)
    soap.step([(gradient * scale).nan_to_num_(0, 0, 0) for gradient in gradients])


@register_optimiser("soap")
class SoapOptimiser(Optimiser):
    max_side = 256

    def __init__(self, objective: Objective, stage: Stage, feed: Feed) -> None:
        super().__init__(objective, stage, feed)
        self.soap = Soap(objective.parameters_of(stage), self.max_side)

    def state(self) -> dict[str, Tensor]:
        return self.soap.state()

    def new_pool(self) -> None:
        model = self.objective.model
        graphed = model.device.type == "cuda" and model.config.cuda_graphs
        self._run: Step = (
            Graphed(self.descend) if graphed and can_capture(model.spec) else self.descend
        )

    def step(self, schedule: Schedule) -> dict[str, Tensor]:
        self.soap.prepare(schedule.at.optimiser_step, schedule.learning_rate)
        return self._run(self.feed.draw(schedule.at.step))

    def descend(self, starts: Tensor) -> dict[str, Tensor]:
        """The same operations on the same memory every time, as a CUDA graph needs."""
        loss, terms = self.objective(self.feed.pool.batch(starts, self.feed.length), self.stage)
        descend_on(loss, self.soap)
        return {name: term.detach() for name, term in terms.items()}


@register_optimiser("adam")
class AdamOptimiser(SoapOptimiser):
    max_side = 0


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
