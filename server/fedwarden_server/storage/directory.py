"""The paths, settings, manifest and lock of a run directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedwarden_common.data.contract import DataContract
from fedwarden_common.errors import RESTORE_ADVICE, ConfigurationError, RunStateError, StorageError
from fedwarden_common.layout import Layout
from fedwarden_common.locks import hold_lock, is_locked
from fedwarden_common.metrics import MetricSpec
from fedwarden_server.settings.file import read_settings
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.journal import Journal


class Manifest(BaseModel):
    """What `init` fixed for the whole run. The journal's format version covers it."""

    layout: Layout
    contract: DataContract
    frozen: str | None  # the digest of the file with the frozen and the initial local tensors
    validation: str | None  # the digest of the validation file
    validation_examples: int
    fit_examples: int = 0  # the first validation examples, which fit the steps and score no model
    metrics: tuple[MetricSpec, ...] = ()  # of the task, the default primary metric first
    local_patterns: tuple[str, ...] = ()  # run.local_tensors
    local_tensors_id: str = ""  # under which clients store their values
    run_id: str = ""  # among the runs that share a certificate authority; empty in format 1

    def list_metrics(self, settings: Settings) -> list[MetricSpec]:
        """Returns the run's metrics, with the primary metric of `settings` first.

        Raises `ConfigurationError` if the run cannot follow the `[evaluation]` table.
        """
        specs = list(self.metrics)
        if not specs:  # format 1, or no validation data
            specs = [MetricSpec(name="loss", higher_is_better=False)]
            if not self.contract.outputs:
                specs.insert(0, MetricSpec(name="accuracy", higher_is_better=True))
        primary, names = settings.evaluation.primary_metric, [spec.name for spec in specs]
        if not self.validation and (primary or settings.evaluation.patience):
            raise ConfigurationError(
                "evaluation.primary_metric and evaluation.patience need validation data, and this "
                "run has none. Remove them, or start a run with `--validation DATA`."
            )
        if primary is not None and primary not in names:
            raise ConfigurationError(
                f"evaluation.primary_metric is {primary!r}, which this run does not compute. "
                f"Choose one of {', '.join(names)}."
            )
        return sorted(specs, key=lambda spec: spec.name != primary)


class RunDirectory:
    """The run directory at `root`, which need not exist."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings_file = root / "fedwarden.toml"
        self.state = root / "state"
        self.journal_file = self.state / "journal.sqlite"
        self.manifest_file = self.state / "manifest.json"
        self.authority_file = self.state / "authority.pem"
        self.enrolment_file = self.state / "enrolment.json"  # exists if runs share the clients
        self.validation_file = self.state / "validation.safetensors"
        self.models = self.state / "models"
        self.updates = self.state / "updates"
        self.incoming = self.state / "incoming"
        self.live_file = self.state / "live.json"
        self.restore_in_progress = root / "replaced-incomplete"  # exists during a restore
        self._lock_file = self.state / "serve.lock"
        self._holds_lock = False

    @property
    def exists(self) -> bool:
        """Whether the directory has a journal."""
        return self.journal_file.exists()

    def require_run(self) -> None:
        """Raises `ConfigurationError` if there is no run, or `StorageError` if half restored."""
        if self.restore_in_progress.exists() and not self.state.exists():
            raise StorageError(
                f"a restore into {self.root.resolve()} was interrupted, and nothing is lost. Run "
                "`fedwarden restore FILE` again."
            )
        if not self.exists:
            raise ConfigurationError(
                f"{self.root.resolve()} holds no run. Start one with "
                "`fedwarden init --model MODEL`, or name its directory with -d."
            )

    def require_no_run(self) -> None:
        """Raises `RunStateError` if the directory has a settings file or a state directory."""
        for path in (self.settings_file, self.state):
            if path.exists():
                raise RunStateError(
                    f"{path} already exists. Resume that run with `fedwarden serve`, or name "
                    "another directory with -d."
                )

    @cached_property
    def settings(self) -> Settings:
        """The settings, read once. Raises `FedwardenError` if they are missing or invalid."""
        self.require_run()
        return read_settings(self.settings_file)

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest, read once. Raises `StorageError` if it is corrupted."""
        try:
            return Manifest.model_validate_json(self.manifest_file.read_bytes())
        except ValidationError:
            message = f"{self.manifest_file} is corrupted. {RESTORE_ADVICE}."
            raise StorageError(message) from None

    @property
    def primary_metric(self) -> MetricSpec:
        """The metric that ranks rounds. Raises `ConfigurationError` if it is not the run's."""
        return self.manifest.list_metrics(self.settings)[0]

    def open_journal(self, *, durable: bool = True) -> Journal:
        """Returns a new connection to the journal. Commits skip fsync unless `durable`."""
        self.require_run()
        return Journal(self.journal_file, durable=durable, before_migration=self._check_not_served)

    def _check_not_served(self) -> None:
        if not self._holds_lock and self.is_locked:
            raise RunStateError(
                f"an older version of Fedwarden is serving {self.root.resolve()}. Stop it, so that "
                "this version can upgrade the journal."
            )

    def get_model_path(self, digest: str) -> Path:
        """Returns the path of the model or optimizer state with this `digest`."""
        return self.models / f"{digest}.safetensors"

    def get_update_path(self, round_number: int, client: str) -> Path:
        """Returns the path of the update of `client` in round `round_number`."""
        return self.updates / str(round_number) / f"{client}.safetensors"

    @contextmanager
    def lock_run(self) -> Iterator[None]:
        """Holds the lock for changing rounds or standings. Raises `FedwardenError` if taken."""
        self.require_run()
        with self.lock_state():
            yield

    @contextmanager
    def lock_state(self) -> Iterator[None]:
        """Holds the lock of `lock_run`, even if the state directory has lost its journal."""
        with hold_lock(
            self._lock_file, f"another Fedwarden process is using {self.root.resolve()}"
        ):
            self._holds_lock = True
            try:
                yield
            finally:
                self._holds_lock = False

    @property
    def is_locked(self) -> bool:
        """Whether a process holds the lock of `lock_run`."""
        return is_locked(self._lock_file)
