"""Pack the kit for a Kaggle notebook that has no internet."""
