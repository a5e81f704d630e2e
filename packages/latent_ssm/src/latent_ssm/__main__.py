"""`python -m latent_ssm`, which is also what `torchrun -m latent_ssm` starts."""

from latent_ssm.cli import main

if __name__ == "__main__":
    main(prog_name="latent-ssm")
