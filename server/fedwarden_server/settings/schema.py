"""The schema of `fedwarden.toml`. A field's docstring is its comment in that file."""

import json
import secrets
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue, field_validator

from fedwarden_common.addresses import normalize_host
from fedwarden_common.settings import SettingsTable, TrainingSettings
from fedwarden_common.user_code import FunctionSpec, parse_function_spec
from fedwarden_server.settings.evaluation import EvaluationSettings
from fedwarden_server.settings.server_optimizer import ServerOptimizerSettings
from fedwarden_server.settings.tracking import TrackingSettings
from fedwarden_server.settings.web import WebSettings

DEFAULT_DETECTOR = "warden"
DEFAULT_PORT = 7400
MAX_CONFIG_BYTES = 1 << 16  # as JSON, which every assignment carries


class RunSettings(SettingsTable):
    """The `[run]` table: the model, the round schedule and retention."""

    model: str
    """A built-in name, or file.py:function. A relative path starts from this directory."""
    task: str | None = Field(None, examples=["task.py:MyTask"])
    """The file of a custom task, which `init --task` records. Built-in tasks need none."""
    local_tensors: tuple[str, ...] = ()
    """Tensors that each client keeps for itself, as ["BatchNorm*", "head"]. Fixed by `init`."""
    rounds: int = Field(20, ge=1)
    """`serve --rounds R` changes this, and so extends a finished run."""
    min_clients: int = Field(2, ge=1)
    """The first round waits for this many clients. Later rounds do not."""
    sample: float = Field(1.0, gt=0, le=1)
    """The fraction of trusted clients selected in each round."""
    deadline_seconds: float = Field(600, gt=0)
    """How long a round waits for trusted clients. Keep it above the slowest one's training."""
    quorum: float = Field(0.5, gt=0, le=1)
    """The fraction of selected trusted clients that must respond before a round can close."""
    grace_seconds: float = Field(2, ge=0)
    """How much longer a round waits for flagged and banned clients."""
    reconnect_seconds: float = Field(30, ge=0)
    """How long a client may be offline before rounds stop selecting it and waiting for it."""
    seed: int = Field(default_factory=lambda: secrets.randbits(62), ge=0, lt=2**63)
    """Fixes the sampling of clients and their training seeds. Clients never see it."""
    keep_updates: int = Field(8, ge=2)
    """Rounds whose updates stay on disk. A ban retracts no further back than this."""
    keep_models: int = Field(50, ge=2)
    """Rounds whose models stay on disk for export and rollback (at least 2 x keep_updates)."""
    keep_history: int = Field(1000, ge=2)
    """Rounds whose responses, findings and routine events stay in the journal. Decisions stay."""

    @property
    def function_specs(self) -> list[FunctionSpec]:
        """The user's own code that `model` and `task` name."""
        return [*filter(None, map(parse_function_spec, (self.model, self.task or "")))]

    @property
    def model_window(self) -> int:
        """The number of rounds whose models stay on disk."""
        return max(self.keep_models, 2 * self.keep_updates)


class DefenceSettings(SettingsTable):
    """The `[defence]` table: the detector, policy and aggregation rule."""

    detector: str = DEFAULT_DETECTOR
    """The active detector, with its preset: warden, aadd1, aadd2, median, none or a plug-in."""
    watch: tuple[str, ...] = ()
    """Further detectors, whose findings are recorded but not acted on."""
    lag: Literal[0, 1] = 1
    """1 analyses a round while the next one trains. 0 analyses before aggregating."""
    policy: str | None = Field(None, examples=["none"])
    """Overrides the preset's policy: evidence, blacklist, majority or none."""
    clip: bool | None = Field(None, examples=[True])
    """Overrides whether the preset clips each update's norm and buffers."""
    retract: bool | None = Field(None, examples=[True])
    """Overrides whether the preset retracts flagged updates from the model."""
    fit: bool | None = Field(None, examples=[False])
    """Overrides whether the preset fits FedAvg's weights and step size to the validation loss."""
    rule: str = "fedavg"
    """The aggregation rule: fedavg, median, trimmed-mean, multi-krum or a plug-in."""
    tolerate: float = Field(0.2, ge=0, lt=0.5)
    """The fraction of attackers that trimmed-mean and multi-krum tolerate."""
    sample_counts: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    """Confirmed sample counts, as {north = 5000}. Claims up to these are not capped."""


class AaddSettings(SettingsTable):
    """The `[aadd]` table: parameters of the aadd1 and aadd2 detectors."""

    scale: float = Field(1.0, gt=0)
    """Scales the threshold on overall accuracy."""
    label_scale: float = Field(4.8, gt=0)
    """Scales the threshold on each label's accuracy (aadd2)."""
    epsilon: float | None = Field(None, gt=0, examples=[0.05])
    """A constant threshold, instead of the paper's function of the round."""
    skip_labels: tuple[str, ...] = ()
    """Classes that not every client holds. aadd2 excludes them from the label check."""
    disconnect_rounds: int = Field(0, ge=0)
    """Rounds for which three flags in ten rounds disconnect a client. 0 is permanent."""


class MedianSettings(SettingsTable):
    """The `[median]` table: parameters of the median detector."""

    interval: int = Field(5, ge=1)
    """Updates averaged into one vote."""
    delta: float | None = Field(None, gt=0, examples=[0.05])
    """The paper's delta_u. If unset, the threshold follows the cohort's own deviations."""
    against: Literal["global", "previous"] = "global"
    """The reference for an update: the global model, or the client's previous model."""


class AnalysisSettings(SettingsTable):
    """The `[analysis]` table: where and how updates are evaluated."""

    device: str = "auto"
    """Where validation runs, here or on the cluster's nodes: auto, cpu or cuda."""
    threads: int = Field(1, ge=1)
    """CPU threads for validation."""
    cluster: str | None = Field(None, examples=["10.0.0.5:6379"])
    """The address of a Ray cluster that runs clients' models instead of this machine."""
    timeout_seconds: float = Field(600, gt=0)
    """A worker that spends longer than this on one step is replaced."""


class NetworkSettings(SettingsTable):
    """The `[network]` table: addresses, ports and certificate lifetime."""

    hosts: tuple[Annotated[str, AfterValidator(normalize_host)], ...] = Field(
        ("localhost",), min_length=1
    )
    """Names and addresses that clients connect to. Tokens and the certificate carry them."""
    port: int = Field(DEFAULT_PORT, ge=1, le=65533)
    """The federation's port. The next is for enrolment, the one after for the dashboard."""
    listen: Annotated[str, AfterValidator(normalize_host)] | None = Field(
        None, examples=["0.0.0.0"]
    )
    """The address to bind. If unset: loopback if every host is local, else all addresses."""
    certificate_seconds: float = Field(14 * 86400, ge=2)
    """The lifetime of certificates. They are renewed after a third of that."""


class Settings(SettingsTable):
    """The whole file."""

    format: Literal[1] = 1
    """The version of this file's format."""
    run: RunSettings
    training: TrainingSettings = TrainingSettings()
    defence: DefenceSettings = DefenceSettings()
    server_optimizer: ServerOptimizerSettings = ServerOptimizerSettings()
    aadd: AaddSettings = AaddSettings()
    median: MedianSettings = MedianSettings()
    analysis: AnalysisSettings = AnalysisSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    network: NetworkSettings = NetworkSettings()
    web: WebSettings = WebSettings()
    tracking: TrackingSettings = TrackingSettings()
    config: dict[str, JsonValue] = Field(default_factory=dict)
    """Any values. A client's own loop gets them as round_.config, and a Flower app as config."""
    plugins: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    """Each plug-in's settings go in [plugins.NAME], with its class or entry point name."""

    @field_validator("config")
    @classmethod
    def _check_config_size(cls, config: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if (size := len(json.dumps(config))) > MAX_CONFIG_BYTES:
            raise ValueError(
                f"it has {size:,} bytes as JSON, and the limit is {MAX_CONFIG_BYTES:,}"
            )
        return config

    @property
    def component_names(self) -> list[str]:
        """The names of the detectors, the aggregation rule and the server optimizer."""
        defence = self.defence
        return [defence.detector, *defence.watch, defence.rule, self.server_optimizer.name]

    @property
    def plugin_specs(self) -> list[FunctionSpec]:
        """The plug-ins that are loaded from files."""
        return [*filter(None, map(parse_function_spec, self.component_names))]
