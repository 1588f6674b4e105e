"""Clients that use the real library, and whose updates depend only on their assignment."""

import threading
from concurrent.futures import Future

import numpy as np
import torch

from fedwarden_client import connect
from fedwarden_server.storage.rows import ParticipationStatus
from support.harness import TIMEOUT_SECONDS

CLIENT_NAMES = [*"abcdef", "mallory"]
POISONED_ROUNDS = range(3, 7)


def build_linear_model(input_size=32):
    model = torch.nn.Linear(input_size, 8)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def apply_training_step(weights, seed, step_scale=1):
    """Returns `weights` after a noisy step toward a target that all clients share."""
    shared_rng, client_rng, updated = np.random.default_rng(0), np.random.default_rng(seed), {}
    for name, values in sorted(weights.items()):
        direction = (
            shared_rng.normal(size=values.shape) - values + client_rng.normal(0, 0.5, values.shape)
        )
        updated[name] = (values + step_scale * 0.05 * direction).astype(np.float32)
    return updated


def train_model(model, name, round_):
    step_scale = -8 if name == "mallory" and round_.number in POISONED_ROUNDS else 1
    weights = apply_training_step(
        {k: v.numpy() for k, v in model.state_dict().items()}, round_.seed, step_scale
    )
    model.load_state_dict({k: torch.from_numpy(v) for k, v in weights.items()})


def run_in_background(function, *arguments):
    """Returns a future of `function`, on a daemon thread so that a failed test does not hang."""
    future = Future()

    def resolve_future():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


class ScriptedClient:
    """Trains with `train_model` on a background thread, until the run is complete."""

    def __init__(self, root, input_size=32, **options):
        self.name, self.model = root.name, build_linear_model(input_size)
        self.trained_rounds, self.accepted_rounds = [], []
        self._federation = None
        self.future = run_in_background(self._run_rounds, root, options)

    def _run_rounds(self, root, options):
        with connect(root, **options) as self._federation:
            for round_ in self._federation.rounds(self.model):
                self.trained_rounds.append(round_.number)
                train_model(self.model, self.name, round_)
                if (receipt := round_.submit(samples=10)).accepted:
                    self.accepted_rounds.append(receipt.round)

    def stop(self):
        if self._federation:
            self._federation._connection.stopped.set()


def read_history(run):
    """Returns everything that `run` computed and decided, without timestamps and durations."""
    times = {"opened_at", "closed_at", "analysis_seconds", "train_seconds", "transfer_seconds"}
    with run.open_journal() as journal:
        history = {
            table: [row.model_dump(exclude=times) for row in getattr(journal, table).get_all()]
            for table in ("rounds", "participations", "findings")
        }
        events = journal.events.get_all_client_events()
    history["decisions"] = [(e.round, e.name, e.message) for e in events if e.round is not None]
    history["model"] = {name: values.tobytes() for name, values in run.export_model().items()}
    return history


def assert_no_data_loss(run, clients):
    """Asserts that `clients` trained each round once, lost no update and have the final model."""
    for client in clients:
        client.future.result(TIMEOUT_SECONDS)
    final_model = run.export_model()
    with run.open_journal() as journal:
        accepted = journal.participations.get_by_status(ParticipationStatus.ACCEPTED)
    for client in clients:
        assert client.trained_rounds == [row.round for row in accepted if row.client == client.name]
        # The final model may arrive before the last receipt.
        assert client.accepted_rounds in (client.trained_rounds, client.trained_rounds[:-1])
        assert client.model.weight.detach().numpy().tobytes() == final_model["weight"].tobytes()
    assert "Traceback" not in run.log_file.read_text()
