"""Analyse, filter and control a machine through its learned model."""
