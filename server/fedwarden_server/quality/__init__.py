"""Compares rounds by the primary metric: the best round, the final model and early stopping."""
