"""Hand-built linear models, whose answers are known in closed form."""

import numpy as np
import pytest
import torch
from scipy import signal

from latent_ssm import Trajectories, train
from latent_ssm.config import Config
from latent_ssm.data.description import Actions, Description, Stream
from latent_ssm.model import building
from latent_ssm.model.spec import EncoderPart, Part, Spec, Timing

DT = 0.1


def build(a, b, *, discrete=False, hidden=0, stride=1, process=0.0, noise=0.0, feedback=None):
    """A sensor model of s' = a s + b u, where s is positions, their speeds, then hidden states.

    Its samples are short simulations, disturbed by `process` and read with `noise`.
    """
    a, b = np.array(a, float), np.array(b, float)
    (size, inputs), seen = b.shape, (len(a) - hidden) // 2
    actions = Actions(kind="discrete" if discrete else "continuous", size=inputs)
    description = Description(streams=(Stream(kind="vector", shape=(seen,)),), actions=actions)
    layout = {"hidden": hidden, "rates": [1.0] * seen, "width": 4, "gated": False}
    spec = Spec(
        config=Config(),
        description=description,
        timing=Timing(dt=DT / stride, stride_dt=DT, stride=stride, lags=3, uneven=False),
        encoders=(EncoderPart(kind="sensors", streams=(0,), coordinates=seen),),
        layout=Part(kind="kinematic", settings=layout),
        field=Part(kind="mlp", settings={"width": 4}),
        decoders=(Part(kind="sensors", settings={"learned": False}),),
        solver="rk4",
        substeps=2,
    )
    model = building.build(spec).for_use()
    model.field.linear.copy_(torch.tensor(a))
    model.field.forcing[:, 1 : 1 + inputs] = torch.tensor(b)
    model.action_low.fill_(0 if discrete else -1)
    model.action_high.fill_(1)

    rng, (count, length) = np.random.default_rng(0), (64, 24)
    if discrete:
        pushes = np.eye(inputs)[rng.integers(inputs, size=(count, length))]
    else:
        pushes = rng.uniform(-1, 1, (count, length, inputs))
    step, push = sampled(a, b)

    def simulate(disturbance):
        states = [rng.normal(0, 0.5, (count, size))]
        for k in range(length):
            kick = disturbance * rng.normal(size=(count, size))
            states.append(states[-1] @ step.T + pushes[:, k] @ push.T + kick)
        return np.stack(states, 1)

    clean = simulate(0)  # the observer is the least-squares fit on exact data
    speeds = np.diff(clean[:, :3, :seen], axis=1)[:, ::-1].reshape(count, -1) / DT
    features = np.hstack([clean[:, 2, :seen], speeds, pushes[:, 1], pushes[:, 0]])
    model.layout.linear.copy_(torch.tensor(np.linalg.lstsq(features, clean[:, 2])[0].T))
    states = simulate(process)
    kept = states[:, :8].reshape(-1, size)
    samples = {
        "states": kept,
        "actions": pushes[:, :8].reshape(len(kept), inputs)
        if feedback is None
        else kept @ feedback,
        "validation_codes": states[..., :seen] + noise * rng.normal(size=(count, length + 1, seen)),
        "validation_actions": pushes,
        "validation_dts": np.full((count, length), DT),
    }
    model.samples = {name: torch.tensor(values).float() for name, values in samples.items()}
    return model


def sampled(a, b, dt=DT):
    return signal.cont2discrete((np.array(a), np.array(b), np.eye(len(a)), 0), dt)[:2]


class Machine:
    """A linear system and an exact model of it."""

    def __init__(self, a, b, **options):
        self.a, self.b = np.array(a, float), np.array(b, float)
        self.model = build(a, b, **options)

    def sampled(self, dt=DT):
        return sampled(self.a, self.b, dt)

    def run(self, controller, start, steps):
        """The positions after each step, and the actions."""
        state, positions, actions = np.array(start, float), [], []
        seen, (step, push) = self.model.spec.coordinates, self.sampled(controller.dt)
        for _ in range(steps):
            actions.append(action := controller.act(state[:seen]))
            applied = np.eye(push.shape[1])[action] if isinstance(action, int) else action
            state = step @ state + push @ applied
            positions.append(state[:seen])
        return np.array(positions), np.array(actions)


@pytest.fixture(scope="session")
def machine():
    return Machine


@pytest.fixture(scope="session")
def spring():
    """Natural frequency 2 rad/s and damping ratio 0.1. An input u holds it at x = u."""
    return Machine([[0, 1], [-4, -0.4]], [[0], [4]])


class Oven:
    """Heat warms a wall, which warms the air. A draught cools the air. Both rest at 20 degrees."""

    A, B = np.array([[-0.2, 0], [0.1, -0.1]]), np.array([[0.16, 0], [0, -0.2]])
    STEP, PUSH = sampled(A, B, 1.0)

    def __init__(self):
        rng = np.random.default_rng(0)
        inputs = np.column_stack(
            [rng.uniform(0, high, 1500 // held).repeat(held) for high, held in ((100, 15), (8, 10))]
        )
        states = signal.dlsim((self.STEP, self.PUSH, np.eye(2), np.zeros((2, 2)), 1), inputs)[1]
        readings = 20 + states + rng.normal(0, 0.02, states.shape)
        names = {"columns": ["wall", "temp"], "input_columns": ["heat", "draught"]}
        self.data = Trajectories.from_arrays([readings[30:]], [inputs[30:-1]], dt=1.0, **names)
        config = Config(field="linear", order=2, history=10, steps=60)
        self.model = train(self.data, config, progress=False)

    def run(self, controller, steps, draught=lambda k: 4.0, load=lambda k: 0, read=None):
        """The true temperatures [T, 2] after each step, and the actions. `load` is in degrees/s."""
        state, temperatures, actions = np.array([16.0, 8.0]), [], []
        for k in range(steps):
            reading, forecast = 20 + state, draught(k)
            action = controller.act(
                read(k, reading) if read else reading, disturbances={"draught": forecast}
            )
            state = self.STEP @ state + self.PUSH @ action + [0, load(k)]
            temperatures.append(20 + state)
            actions.append(action.astype(float))
        return np.array(temperatures), np.array(actions)


@pytest.fixture(scope="session")
def oven():
    return Oven()
