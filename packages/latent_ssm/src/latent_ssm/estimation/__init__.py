"""Follow the state of a running machine."""
