import signal

import pytest
import torch

import latent_ssm
from latent_ssm import Config, LatentSSMError
from latent_ssm.identification.painting import PaintingTask
from latent_ssm.training.checkpoints import record_to_resume

CONFIG = Config(encoder="keypoints", steps=50, checkpoint_seconds=0, decoder=False, device="cpu")


class Killed(BaseException):
    pass


def kill():
    raise Killed


def train(data, config, then=None, **options):
    """The model, and the steps that its detector took. `then` is called before the ninth."""
    steps, draw = [], PaintingTask.draw

    def counted(task, batches):
        steps.append(batches)
        if then and len(steps) == 9:
            then()
        return draw(task, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PaintingTask, "draw", counted)
        return latent_ssm.train(data, config, progress=False, **options), len(steps)


@pytest.fixture(scope="module")
def whole(spring_film):
    return train(spring_film[:6], CONFIG)


def test_a_killed_search_goes_on_to_the_same_model(spring_film, whole, tmp_path):
    data = spring_film[:6]
    with pytest.raises(Killed):
        train(data, CONFIG, kill, out=tmp_path, data_files=["film.h5"])
    assert record_to_resume(tmp_path).data_files[0].endswith("film.h5")
    for other, config, resume, message in (
        (data, CONFIG, False, "--resume"),
        (data, Config(steps=60), True, "other settings"),
        (spring_film[6:12], None, True, "other data"),
    ):
        with pytest.raises(LatentSSMError, match=message):
            train(other, config, out=tmp_path, resume=resume)
    model, steps = train(data, None, out=tmp_path, resume=True)
    assert steps == whole[1] - 8
    torch.testing.assert_close(model.state_dict(), whole[0].state_dict(), rtol=0, atol=0)
    assert not list(tmp_path.glob("keypoints*"))


def test_after_ctrl_c_the_search_is_finished_and_not_skipped(spring_film, whole, tmp_path):
    data = spring_film[:6]
    train(data, CONFIG, lambda: signal.raise_signal(signal.SIGINT), out=tmp_path)
    model, steps = train(data, None, out=tmp_path, resume=True)
    assert steps == whole[1] - 9
    torch.testing.assert_close(model.state_dict(), whole[0].state_dict(), rtol=0, atol=0)
