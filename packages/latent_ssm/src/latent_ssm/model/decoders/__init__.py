"""From coordinates back to observations. Importing a module here registers its decoder."""

from latent_ssm.model.decoders import basis, paper, sensors  # noqa: F401
