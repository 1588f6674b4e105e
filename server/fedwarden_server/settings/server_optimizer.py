"""The `[server_optimizer]` table."""

from pydantic import Field

from fedwarden_common.settings import SettingsTable


class ServerOptimizerSettings(SettingsTable):
    """The optimizer that applies the aggregated update. It validates the values that are set."""

    name: str = "none"
    """Applies the aggregated update: none, fedavgm, fedadam, fedyogi or a plug-in."""
    learning_rate: float | None = Field(None, examples=[0.01])
    """If unset, 1 for fedavgm, and 0.01 for fedadam and fedyogi."""
    momentum: float | None = Field(None, examples=[0.9])
    """For fedavgm."""
    beta_1: float | None = Field(None, examples=[0.9])
    """For fedadam and fedyogi: the decay of the first moment."""
    beta_2: float | None = Field(None, examples=[0.99])
    """For fedadam and fedyogi: the decay of the second moment."""
    tau: float | None = Field(None, examples=[0.001])
    """For fedadam and fedyogi: added to the square root of the second moment."""
