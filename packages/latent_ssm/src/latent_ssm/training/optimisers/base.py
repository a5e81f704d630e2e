"""What an optimiser is."""

from torch import Tensor

from latent_ssm.config import Stage
from latent_ssm.model.registry import Registry
from latent_ssm.training.feed import Feed
from latent_ssm.training.objective import Objective
from latent_ssm.training.schedule import Schedule


class Optimiser:
    """Trains one stage. The loop validates, keeps the best weights, and writes checkpoints."""

    converged = False  # ends the stage
    cost = 1  # steps of the budget that one of its own counts for
    steps_between_checks = 1  # at the least
    judges_start = False  # whether its score is its own, so that the stage's start needs one too
    slack = 1.0  # later weights are kept if their score is within this ratio of the best

    def __init__(self, objective: Objective, stage: Stage, feed: Feed) -> None:
        self.objective, self.stage, self.feed = objective, stage, feed

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resumed run needs. The loop copies into them to restore it."""
        raise NotImplementedError

    def new_pool(self) -> None:
        """Called before the first step, and whenever the feed's tensors are other ones."""

    def score(self, validation: Feed) -> float:
        """The error that chooses among the weights of a stage."""
        return self.objective.score(validation.spread())

    def step(self, schedule: Schedule) -> dict[str, Tensor]:
        """Change the weights once, and give the losses by name."""
        raise NotImplementedError


OPTIMISERS = Registry[Optimiser]("optimiser")
register_optimiser = OPTIMISERS.register
