"""The model: its spec, its parts, and the run folder that stores it."""
