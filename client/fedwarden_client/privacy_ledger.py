"""A site's differential privacy budget and its spend, over all runs of a client directory."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock
from pydantic import Field, PositiveInt, ValidationError

from fedwarden_common.errors import ConfigurationError, StorageError, format_validation_error
from fedwarden_common.files import write_private_file
from fedwarden_common.privacy import PrivacySettings, PrivacySpend
from fedwarden_common.settings import SettingsTable

# Opacus's default Renyi orders end at 63, which cannot certify an epsilon below about 0.1.
_EXTRA_ORDERS = [80, 128, 256, 512]


class PrivacyBudget(PrivacySettings):
    """The site's own choices. Nothing from the coordinator changes them."""

    epsilon: float = Field(gt=0)
    delta: float = Field(1e-5, gt=0, lt=1)
    noise_multiplier: float = Field(1.0, ge=0.1)


class _LedgerFile(SettingsTable):
    budget: PrivacyBudget
    history: tuple[tuple[float, float, PositiveInt], ...] = ()
    """The noise multiplier, sampling rate and step count of all training so far."""


class PrivacyLedger:
    """The file `privacy.json` in `directory`. Methods raise `StorageError` if it is corrupted."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "privacy.json"
        self._lock = FileLock(directory / "privacy.lock")  # two processes may share the directory

    @property
    def has_budget(self) -> bool:
        """Whether the site has set a budget, so that only DP-SGD may produce its updates."""
        return self.path.exists()

    def set_budget(self, values: Mapping[str, float]) -> None:
        """Changes the fields of `PrivacyBudget` in `values`, and keeps the rest and the spend.

        Raises `ConfigurationError` if a value is out of range, or a new budget has no epsilon.
        """
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock:
            stored = self._read_file() if self.has_budget else None
            try:
                budget = PrivacyBudget(**{**(dict(stored.budget) if stored else {}), **values})
            except ValidationError as error:
                message = format_validation_error(error)
                raise ConfigurationError(f"the --dp options are invalid: {message}") from None
            self._write_file(_LedgerFile(budget=budget, history=stored.history if stored else ()))

    def get_spend(self) -> PrivacySpend:
        """Returns what is spent so far."""
        return _compute_spend(self._read_file())

    def charge_steps(self, sample_rate: float, step_count: int) -> PrivacySettings | None:
        """Durably records `step_count` steps at `sample_rate`, and returns their parameters.

        Returns None, and records nothing, if they would exceed the budget.
        """
        with self._lock:
            stored = self._read_file()
            counts = {(noise, rate): count for noise, rate, count in stored.history}
            key = stored.budget.noise_multiplier, sample_rate
            counts[key] = counts.get(key, 0) + step_count
            history = tuple((*key, count) for key, count in counts.items())
            charged = _LedgerFile(budget=stored.budget, history=history)
            if _compute_spend(charged).epsilon > stored.budget.epsilon:
                return None
            self._write_file(charged)
            return stored.budget

    def _read_file(self) -> _LedgerFile:
        try:
            return _LedgerFile.model_validate_json(self.path.read_bytes())
        except ValidationError:
            raise StorageError(
                f"{self.path} is corrupted, so the privacy spend is unknown. Restore its newest "
                "copy: deleting it would forget the spend and turn differential privacy off."
            ) from None

    def _write_file(self, content: _LedgerFile) -> None:
        write_private_file(self.path, content.model_dump_json(indent=2).encode())


def _compute_spend(content: _LedgerFile) -> PrivacySpend:
    from opacus.accountants import RDPAccountant  # imports torch

    accountant, budget = RDPAccountant(), content.budget
    accountant.history = list(content.history)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # the bound holds at every order
        epsilon = accountant.get_epsilon(budget.delta, accountant.DEFAULT_ALPHAS + _EXTRA_ORDERS)
    return PrivacySpend(epsilon=max(epsilon, 0), max_epsilon=budget.epsilon, delta=budget.delta)
