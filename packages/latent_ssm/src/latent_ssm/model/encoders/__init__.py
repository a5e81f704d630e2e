"""From observations to coordinates. Importing a module here registers its encoder."""

from latent_ssm.model.encoders import custom, keypoints, moments, paper, sensors  # noqa: F401
