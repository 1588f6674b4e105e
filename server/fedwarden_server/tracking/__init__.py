"""Copies a run's metrics from the journal to TensorBoard and MLflow."""
