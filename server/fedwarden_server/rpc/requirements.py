"""The capabilities that a run requires of its clients."""

from fedwarden_common.capabilities import ADAMW, CONFIG, FEDPROX, LOCAL_TENSORS
from fedwarden_common.errors import ConfigurationError
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import Manifest


def list_required_capabilities(manifest: Manifest, settings: Settings) -> list[str]:
    """Returns what a client needs for the run of `manifest` under `settings`.

    Raises `ConfigurationError` if run.local_tensors has changed since `init`.
    """
    if set(settings.run.local_tensors) != set(manifest.local_patterns):
        raise ConfigurationError(
            f"run.local_tensors was {list(manifest.local_patterns)} at `init`, which fixes it. "
            "Restore that value, or start a new run with `--set run.local_tensors=[...]`."
        )
    is_required = {
        ADAMW: settings.training.optimizer == "adamw",
        FEDPROX: settings.training.proximal_mu > 0,
        CONFIG: bool(settings.config),
        LOCAL_TENSORS: bool(manifest.local_patterns),
    }
    return [*manifest.contract.requires, *(name for name in is_required if is_required[name])]
