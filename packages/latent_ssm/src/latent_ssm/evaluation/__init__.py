"""Judge a trained model on data that it has not seen."""
