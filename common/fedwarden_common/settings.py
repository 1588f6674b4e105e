"""The base of every settings table, and the one table that clients receive."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedwarden_common.errors import suggest_choice


class SettingsTable(BaseModel):
    """A table of `fedwarden.toml`. Field docstrings become the comments in that file."""

    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_names(cls, values: Any) -> Any:
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(
                    f"unknown setting {name!r}. {suggest_choice(name, cls.model_fields)}"
                )
        return values


class TrainingSettings(SettingsTable):
    """Sent to the clients with every round. `fedwarden train` follows them."""

    epochs: int = Field(1, ge=1)
    """Passes over the client's data in one round."""
    batch_size: int = Field(32, ge=1)
    """Examples in one step."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """One of sgd, adam and adamw. Its state is reset each round."""
    learning_rate: float = Field(0.02, gt=0)
    """About 0.02 suits sgd, and 0.001 adam and adamw."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """For sgd."""
    weight_decay: float = Field(0.0, ge=0)
    """L2 penalty. With adamw, decoupled weight decay."""
    proximal_mu: float = Field(0.0, ge=0)
    """FedProx: the loss gains mu / 2 times the squared distance from the round's global model."""
    schedule: Literal["constant", "cosine", "linear", "exponential"] = "constant"
    """How the learning rate decays over the rounds: constant, cosine, linear or exponential."""
    final_learning_rate_factor: float = Field(0.01, gt=0, le=1)
    """With a decaying schedule, the last round's learning rate as a fraction of learning_rate."""
    warmup_rounds: int = Field(0, ge=0)
    """The learning rate rises linearly over this many rounds, before the schedule starts."""

    @property
    def has_schedule(self) -> bool:
        """Whether the learning rate depends on the round."""
        return self.schedule != "constant" or self.warmup_rounds > 0

    def apply_schedule(self, round_number: int, round_count: int) -> Self:
        """Returns the constant settings of round `round_number` (from 1) of `round_count`."""
        if not self.has_schedule:
            return self
        decay_round_count = max(1, round_count - self.warmup_rounds - 1)
        progress = min(1, (round_number - self.warmup_rounds - 1) / decay_round_count)
        final = self.final_learning_rate_factor
        if round_number <= self.warmup_rounds:
            factor = round_number / (self.warmup_rounds + 1)
        else:
            factor = {
                "constant": 1,
                "cosine": final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2,
                "linear": final + (1 - final) * (1 - progress),
                "exponential": final**progress,
            }[self.schedule]
        constant = {"schedule": "constant", "warmup_rounds": 0}
        return self.model_copy(update=constant | {"learning_rate": self.learning_rate * factor})
