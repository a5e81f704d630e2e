"""Score a model on data that it did not train on. `run.evaluate` is the way in."""
