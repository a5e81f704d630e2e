"""Measurements of latent-ssm beside its peers. See README.md in this folder."""
