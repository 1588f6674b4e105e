"""The parameters of a site's differential privacy, and what it reports of them."""

from pydantic import Field

from fedwarden_common.settings import SettingsTable


class PrivacySettings(SettingsTable):
    """The arguments of Opacus's `make_private` of the same names."""

    noise_multiplier: float = Field(1.0, ge=0)
    max_grad_norm: float = Field(1.0, gt=0)


class PrivacySpend(SettingsTable):
    """What a site has spent of its budget, over all runs."""

    epsilon: float = Field(ge=0)
    max_epsilon: float = Field(gt=0)
    delta: float = Field(gt=0, lt=1)
    exhausted: bool = False
    """Whether the rest of the budget did not cover the last assigned round."""
