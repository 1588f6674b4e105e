"""The `[tracking]` table of `fedwarden.toml`."""

from pydantic import Field

from fedwarden_common.settings import SettingsTable


class TrackingSettings(SettingsTable):
    """The `[tracking]` table: the experiment trackers that receive the run's metrics."""

    tensorboard_directory: str | None = Field(None, min_length=1, examples=["tensorboard"])
    """Metrics are written here for TensorBoard. A relative path starts from this directory."""
    mlflow_uri: str | None = Field(
        None, min_length=1, repr=False, examples=["https://mlflow.example.org"]
    )
    """Metrics are sent to this MLflow tracking server."""
    mlflow_experiment: str = Field("fedwarden", min_length=1)
    """The MLflow experiment, which is created if it does not exist."""
