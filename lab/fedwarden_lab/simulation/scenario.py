"""The parameters of a simulation. Equal scenarios give identical runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from fedwarden_common.data.contract import ValueRange
from fedwarden_common.errors import ConfigurationError, format_validation_error, validate_choice
from fedwarden_common.settings import SettingsTable, TrainingSettings
from fedwarden_common.user_code import parse_function_spec
from fedwarden_lab.attacks.registry import find_attack
from fedwarden_lab.data.examples import create_rng
from fedwarden_lab.data.partitioning import parse_concentration
from fedwarden_lab.data.trigger_families import TRIGGER_FAMILIES
from fedwarden_server.settings.schema import DEFAULT_DETECTOR

NONE = "none"


def _omit_default(default: Any, **constraints: Any) -> Any:
    """Return a field that is not serialized at its `default`, so that adding it changes no key."""
    return Field(default, exclude_if=lambda value: value == default, **constraints)


@dataclass(frozen=True)
class AttackSchedule:
    """From round `start` to round `stop`, attack in the first `burst` of each `every` rounds."""

    start: int
    stop: int
    every: int = 1
    burst: int = 1

    def __contains__(self, round_number: int) -> bool:
        return (
            self.start <= round_number <= self.stop
            and (round_number - self.start) % self.every < self.burst
        )


class Scenario(SettingsTable):
    """The data, training, attack and defence of a run. The fields are stored in result files."""

    data: str = "mnist-sample"
    validation: str | None = None
    """Validation data. Held out of `data` if not given; `none` for no validation data."""
    validation_size: int = Field(2000, ge=1)
    """The maximum number of validation examples."""
    model: str = "small-cnn"
    task: str | None = _omit_default(None)
    """As in `init`, like the next four fields."""
    balance_classes: bool | None = _omit_default(None)
    label: str | None = _omit_default(None)
    columns: dict[str, str] = _omit_default({})
    value_range: ValueRange | Literal["none"] | None = _omit_default(None)
    clients: int = Field(10, ge=1, le=1000)
    rounds: int = Field(16, ge=1)
    training: TrainingSettings = TrainingSettings()
    bfloat16: bool = False
    """Whether clients train in mixed precision, where the hardware has it."""
    seed: int = Field(0, ge=0)

    examples: int | None = Field(None, ge=1)
    """Mean examples per client. All of the data is partitioned if not given."""
    window: int | None = Field(None, ge=1)
    """Examples per client and round; successive rounds use successive windows of the shard."""
    split: str = "iid"
    size_ratio: float = Field(1.0, ge=1)
    cameras: bool = False
    compact: bool = False
    sample: float = Field(1.0, gt=0, le=1)
    learning_rate_ratio: float = _omit_default(1.0, ge=1)
    """The largest learning rate of a client over the smallest."""
    class_weighted: int = _omit_default(0, ge=0)
    """The number of clients whose loss weights classes by their inverse frequency."""
    private: int = _omit_default(0, ge=0)
    """The number of clients that train with DP-SGD, with the next two fields."""
    noise_multiplier: float = _omit_default(1.0, ge=0)
    max_grad_norm: float = _omit_default(1.0, gt=0)
    uncovered: int = _omit_default(0, ge=0)
    """The number of honest clients with a kind of input that the validation data lacks."""

    attack: str = NONE
    attackers: int = Field(0, ge=0)
    start: int | None = Field(None, ge=1)
    """The first round of the attack. Defaults to 1, or to the last round for a single-shot
    attack."""
    stop: int | None = Field(None, ge=1)
    diehards: int = Field(0, ge=0)
    """The number of attackers that continue after `stop`."""
    every: int = Field(1, ge=1)
    burst: int = Field(1, ge=1)
    trigger: str | None = _omit_default(None)
    """A backdoor's trigger. The default is `corner`, or `tokens` for sequences."""
    false_count: float = _omit_default(1.0, gt=0, le=1e6)
    """The factor by which attackers misstate their sample count while they attack."""
    false_count_attackers: int | None = _omit_default(None, ge=1)
    """The number of attackers that do so. All of them if not given."""
    evade: bool = _omit_default(False)
    """Whether attackers keep their updates from raising the loss on data like the validation's."""
    oracle: bool = False
    """Whether the attackers and their data are excluded from the run."""

    detector: str = DEFAULT_DETECTOR
    act: bool = True
    """Whether the policy acts on the detector's findings."""
    watch: tuple[str, ...] = ()
    """Additional detectors, whose findings are only recorded."""
    aggregation: str = "fedavg"
    settings: dict[str, Any] = Field(default_factory=dict)
    """Additional coordinator settings, by their dotted names in fedwarden.toml."""
    curve: bool = False
    """Whether to evaluate the model during the run as well as at the end."""

    @field_validator("model", "task")
    @classmethod
    def _resolve_path(cls, text: str | None) -> str | None:
        """Make a file's path absolute; the coordinator resolves paths against its own directory."""
        if not (spec := parse_function_spec(text or "")):
            return text
        return str(spec._replace(file=str(Path(spec.file).expanduser().absolute())))

    @model_validator(mode="after")
    def _validate_attack(self) -> Self:
        parse_concentration(self.split)
        if self.attack != NONE:
            find_attack(self.attack)
        if self.attackers >= self.clients:
            raise ValueError(f"attackers must be fewer than the {self.clients} clients")
        if self.trigger:
            validate_choice("trigger", self.trigger.partition(":")[0], TRIGGER_FAMILIES)
        if max(self.class_weighted, self.private) > self.clients:
            raise ValueError(f"class-weighted and private are at most the {self.clients} clients")
        if self.uncovered > self.clients - self.attackers:
            raise ValueError("uncovered is at most the number of honest clients")
        if self.start and self.start > self.rounds:
            raise ValueError(f"the attack would start after the last round, {self.rounds}")
        if self.stop and self.stop < (self.start or 1):
            raise ValueError("the attack would stop before it starts")
        if self.burst > self.every:
            raise ValueError("burst cannot be longer than every")
        return self

    @classmethod
    def create(cls, **values: Any) -> Self:
        """Validate `values`. Raises `ConfigurationError` that names the command-line option."""
        try:
            return cls(**values)
        except ValidationError as error:
            message = format_validation_error(error, lambda loc: f"--{loc[-1]}".replace("_", "-"))
            raise ConfigurationError(message) from None

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes`."""
        return self.create(**{**dict(self), **changes})

    def with_settings(self, defaults: dict[str, Any]) -> Self:
        """Return a copy with `defaults` for the coordinator settings that are not yet set."""
        return self.replace(settings=defaults | self.settings)

    @property
    def detectors(self) -> list[str]:
        """The active detector, followed by those in `watch`."""
        return list(dict.fromkeys([self.detector, *self.watch]))

    @property
    def is_backdoor(self) -> bool:
        """Whether the attack is a backdoor."""
        return self.attack != NONE and find_attack(self.attack).is_backdoor

    @property
    def names(self) -> list[str]:
        """The names of all clients."""
        width = max(2, len(str(self.clients)))
        return [f"c{index:0{width}}" for index in range(1, self.clients + 1)]

    @property
    def selected_attackers(self) -> list[str]:
        """The clients selected as attackers. For one seed, a smaller count gives a prefix."""
        return self._shuffled_names[: self.attackers]

    @property
    def _shuffled_names(self) -> list[str]:
        names = self.names
        return [names[i] for i in create_rng(self.seed, "attackers").permutation(self.clients)]

    def select_sites(self, count: int) -> list[str]:
        """Return the sorted names of `count` clients for an honest variation, attackers last."""
        return sorted(self._shuffled_names[::-1][:count])

    def get_count_factor(self, name: str) -> float:
        """Return the factor by which attacker `name` misstates its sample count."""
        is_truthful = (
            name in self.selected_attackers[self.false_count_attackers or self.attackers :]
        )
        return 1 if is_truthful else self.false_count

    @property
    def participant_names(self) -> list[str]:
        """The clients that take part: all of them, except the attackers in an oracle run."""
        absent = self.selected_attackers if self.oracle else []
        return [name for name in self.names if name not in absent]

    @property
    def attacker_names(self) -> list[str]:
        """The sorted names of the clients that actually attack."""
        return [] if self.attack == NONE or self.oracle else sorted(self.selected_attackers)

    def get_schedule(self, name: str) -> AttackSchedule:
        """Return the attack schedule of client `name`."""
        if self.attack != NONE and find_attack(self.attack).is_single_shot:
            return AttackSchedule(self.start or self.rounds, self.start or self.rounds)
        stop = None if name in self.selected_attackers[: self.diehards] else self.stop
        return AttackSchedule(self.start or 1, stop or self.rounds, self.every, self.burst)
