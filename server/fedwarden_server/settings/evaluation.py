"""The `[evaluation]` table of `fedwarden.toml`."""

from pydantic import Field

from fedwarden_common.settings import SettingsTable


class EvaluationSettings(SettingsTable):
    """The `[evaluation]` table: the primary metric, early stopping and site evaluation."""

    primary_metric: str | None = Field(None, examples=["loss"])
    """The metric that is reported first and ranks rounds. If unset, the one that `init` chose."""
    patience: int | None = Field(None, ge=1, examples=[5])
    """Early stopping: the run ends after this many rounds without an improvement."""
    min_improvement: float = Field(0.0, ge=0)
    """An improvement must exceed this, in the metric's units: 0.01 is one point of accuracy."""
    site_interval: int = Field(1, ge=0)
    """Rounds between evaluations on the sites' held-out data. 0 scores only the final model."""
