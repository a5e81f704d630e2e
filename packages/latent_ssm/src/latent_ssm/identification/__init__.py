"""Look at the training data, and decide what model to build."""
