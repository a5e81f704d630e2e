"""Which numbers of the state are which. Importing a module here registers its layout."""

from latent_ssm.model.layouts import direct, kinematic, physical, plain  # noqa: F401
