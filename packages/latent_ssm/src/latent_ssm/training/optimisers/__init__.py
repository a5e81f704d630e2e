"""One step of a stage. Importing a module here registers its optimiser."""

from latent_ssm.training.optimisers import first_order, levenberg_marquardt  # noqa: F401
