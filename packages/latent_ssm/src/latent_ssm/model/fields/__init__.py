"""The right-hand side of the ODE. Importing a module here registers its field."""

from latent_ssm.model.fields import modal, paper, physics, structured  # noqa: F401
