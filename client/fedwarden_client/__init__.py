"""Connects a training loop to a federation.

with connect("edge-dir") as federation:
    for round_ in federation.rounds(model):
        train_one_epoch(model, loader)
        round_.submit(samples=len(loader.dataset))
"""

from fedwarden_client.enrolment import join
from fedwarden_client.federation import Federation, Round, connect
from fedwarden_client.following import follow_runs
from fedwarden_client.transfers import Receipt
from fedwarden_common.errors import (
    AuthenticationError,
    ConfigurationError,
    CoordinatorUnreachableError,
    DataError,
    FedwardenError,
    ModelError,
    RunStateError,
    StorageError,
)

__all__ = [
    "AuthenticationError",
    "ConfigurationError",
    "CoordinatorUnreachableError",
    "DataError",
    "Federation",
    "FedwardenError",
    "ModelError",
    "Receipt",
    "Round",
    "RunStateError",
    "StorageError",
    "connect",
    "follow_runs",
    "join",
]
