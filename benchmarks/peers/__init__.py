"""Other people's models, behind the `history`, `encode`, `rollout` and `predict` of ours."""
