import numpy as np
import pytest
import torch
from PIL import Image

from latent_ssm.data.description import Stream
from latent_ssm.model.calibration import Columns
from latent_ssm.model.images import Frames
from latent_ssm.model.readout import Readout
from latent_ssm.model.soap import BETAS, Soap


def least_squares_error(max_side, iterates=False):
    """After 300 steps on a problem whose curvature spans six decades, off the axes."""
    torch.manual_seed(0)
    inputs = torch.randn(200, 8) * torch.logspace(0, -3, 8) @ torch.linalg.qr(torch.randn(8, 8))[0]
    truth, weights = 0.3 * torch.randn(3, 8), torch.nn.Parameter(torch.zeros(3, 8))
    optimiser = Soap([weights], max_side)
    optimiser.iterates = iterates
    for step in range(300):
        optimiser.prepare(step, 0.03 * (1 - step / 300))
        loss = (inputs @ (weights - truth).T).square().mean().log()
        optimiser.step(torch.autograd.grad(loss, weights))
    return (weights - truth).norm().item()


def test_soap_solves_what_adam_cannot_yet():
    assert least_squares_error(256) < 0.02 < 0.2 < least_squares_error(0)


def test_soap_does_as_well_with_the_bases_that_a_gpu_gets():
    assert least_squares_error(256, iterates=True) < 0.02


def test_soap_moves_a_scalar():
    gain = torch.nn.Parameter(torch.tensor(0.0))
    optimiser = Soap([gain])
    for step in range(200):
        optimiser.prepare(step, 0.1 * (1 - step / 200))
        optimiser.step([gain.detach() - 2])
    assert gain.item() == pytest.approx(2, abs=0.05)


def test_without_rotation_soap_is_adam():
    ours, theirs = (torch.nn.Parameter(torch.arange(1.0, 7).view(2, 3)) for _ in range(2))
    soap, adam = Soap([ours], 0), torch.optim.Adam([theirs], 0.01, BETAS, 1e-12)
    for step in range(30):
        soap.prepare(step, 0.01)
        soap.step([ours.detach().sin()])
        theirs.grad = theirs.detach().sin()
        adam.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("low", "period"), [(-np.pi, 2 * np.pi), (0, 360), (-180, 360)])
def test_columns_give_angles_back_in_their_own_range(low, period):
    rows = torch.tensor(np.random.default_rng(0).random((200, 3)), dtype=torch.float32)
    rows = rows * torch.tensor([5.0, period, 0.0]) + torch.tensor([100.0, low, 2.0])
    columns = Columns([None, period, None])
    columns.fit(rows)
    torch.testing.assert_close(columns.inverse(columns(rows)), rows, atol=1e-3, rtol=0)
    torch.testing.assert_close(columns(rows + torch.tensor([0, period, 0])), columns(rows))


def test_frames_are_resized_by_area():
    image = np.random.default_rng(0).integers(0, 256, (48, 96, 3), np.uint8)
    frames = Frames(Stream(kind="image", shape=image.shape, dtype="uint8"), 16 * 32)
    expected = np.asarray(Image.fromarray(image).reduce(3)).transpose(2, 0, 1)
    np.testing.assert_allclose(255 * frames(torch.tensor(image[None]))[0], expected, atol=0.6)


def test_readout_learns_an_angle_across_its_wrap():
    angle = torch.linspace(-3.14, 3.14, 500)[:, None]
    states = torch.cat([2 * angle.cos() + 1, (angle + 0.5).sin()], 1)
    readout = Readout(2, [2 * np.pi]).fit(states, angle, steps=500)
    assert ((readout(states) - angle + np.pi) % (2 * np.pi) - np.pi).abs().mean() < 0.005
