"""What a run knows of each of its inputs. training/inputs.py finds it, and all others read it."""

from typing import Literal

from latent_ssm.config import Settings

Fault = Literal["constant", "feedback", "collinear", "few frequencies", "few changes"]
Status = Literal["learned", "no effect", "not learned"] | Fault

_UNSEEN = "The data cannot show the effect of {name}"
SENTENCES: dict[Status, str] = {
    "learned": "The effect of {name} was learned: held-out forecasts have {ratio:.3g} times the "
    "error with wrong values of it.",
    "no effect": "The input {name} varies freely, and has no effect that held-out data shows.",
    "not learned": "The effect of {name} was not learned: held-out forecasts are as good with "
    "wrong values of it, and their errors follow it. Train for longer, or on more data.",
    "constant": f"{_UNSEEN}: it never changes. Record with it varied, or leave it out of --inputs.",
    "feedback": f"{_UNSEEN}: it is pure feedback, which follows from the readings and the past. "
    "Record with noise added to it.",
    "collinear": f"{_UNSEEN}: it moves in step with other inputs. Record with each varied on its "
    "own, or leave one out of --inputs.",
    "few frequencies": "The input {name} is too poor to tell the dynamics: it is made of a few "
    "sines at most. Record with random steps, noise or a sweep.",
    "few changes": f"{_UNSEEN}: it changes too few times. Record more steps of it, up and down.",
}


class InputEffect(Settings):
    name: str
    status: Status
    error_ratio: float  # of held-out forecasts with wrong values of it, to those with the right

    @property
    def reliable(self) -> bool:
        """Whether the model can be trusted on what this input does, be that nothing."""
        return self.status in ("learned", "no effect")

    @property
    def sentence(self) -> str:
        return SENTENCES[self.status].format(name=self.name, ratio=self.error_ratio)
