"""Runs a scenario over TLS, with `fedwarden serve` and one process per client."""

import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import torch

from fedwarden_common.errors import FedwardenError
from fedwarden_common.log import configure_logging
from fedwarden_common.weights import load_weights
from fedwarden_lab.demo.client import check_network_support, read_poisoned_rounds, run_client
from fedwarden_lab.demo.processes import ProcessGroup
from fedwarden_lab.ports import find_free_ports
from fedwarden_lab.simulation.evaluation import evaluate_model
from fedwarden_lab.simulation.participant import Participant
from fedwarden_lab.simulation.participant_factory import CPU, ParticipantFactory
from fedwarden_lab.simulation.results import SimulationResult, read_result
from fedwarden_lab.simulation.run_setup import create_scenario_run
from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.storage.rows import EventRow

_POLL_SECONDS = 0.1


class LiveRun:
    """Starts the coordinator and the clients of `scenario` in `process_group`.

    `root` is the run directory; it also receives clients/NAME and logs/NAME.log.
    """

    def __init__(self, scenario: Scenario, root: Path, process_group: ProcessGroup) -> None:
        check_network_support(scenario)
        self._start_time = time.perf_counter()
        torch.set_num_threads(1)
        self._scenario, self._root, self._process_group = scenario, root, process_group
        self._factory = factory = ParticipantFactory(scenario)
        self._model = factory.create_model()
        participants = [factory.create_participant(name) for name in scenario.participant_names]
        network = {
            "network.hosts": ["127.0.0.1"],
            "network.port": find_free_ports(),
            "analysis.device": "cpu",
            # Wait for banned clients too, so that no decision depends on timing.
            "run.grace_seconds": 600,
        }
        networked, splits = scenario.with_settings(network), factory.splits
        self.directory = create_scenario_run(
            root, networked, self._model, factory.task.contract, splits.validation
        )
        tokens = open_backend(root).create_invitations(scenario.participant_names, "client", 3600)

        self.logs = root / "logs"
        self.logs.mkdir(exist_ok=True)
        self._coordinator_log = self.logs / "coordinator.log"
        serve = [sys.executable, "-P", "-m", "fedwarden_common", "serve", "-d", str(root)]
        process_group.execute(serve, self._coordinator_log)
        self._wait_for_port(self.directory.settings.network.port + 1)
        for participant, token in zip(participants, tokens, strict=True):
            process_group.fork(
                partial(self._run_client_process, participant, token),
                self.logs / f"{participant.name}.log",
            )

    def _wait_for_port(self, port: int) -> None:
        """Wait until `port` accepts connections, so that no client logs a connection warning."""
        while self._process_group.is_running(self._coordinator_log):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
                return
            time.sleep(_POLL_SECONDS)

    def _run_client_process(self, participant: Participant, token: str) -> None:
        configure_logging()
        run_client(self._root / "clients" / participant.name, token, participant, self._factory)

    def wait_for_result(self, on_event: Callable[[EventRow], object]) -> SimulationResult:
        """Pass each committed event to `on_event` until the run ends, and return the result.

        Raises `FedwardenError` if a child process fails.
        """
        with closing(self.directory.open_journal()) as journal:
            last_event_id, is_running = 0, True
            while is_running:
                time.sleep(_POLL_SECONDS)
                is_running = self._process_group.is_running(self._coordinator_log)
                for event in journal.events.search(after_id=last_event_id, min_level="info"):
                    last_event_id = event.id or last_event_id
                    on_event(event)
                for log_file in self._process_group.failed_logs:
                    last_line = log_file.read_text().strip().rpartition("\n")[2]
                    raise FedwardenError(f"{log_file.stem} stopped. See {log_file}: {last_line}")
            self._process_group.wait_for_exit(10)
            verified_model = self.directory.get_model_path(
                str(journal.get_latest_verified_round().vetted)
            )
            load_weights(self._model, self.directory.manifest.layout, verified_model)
            metrics = evaluate_model(self._model, self._factory, CPU)
            poisoned = {
                (round_number, name)
                for name in self._scenario.attacker_names
                for round_number in read_poisoned_rounds(self._root / "clients" / name)
            }
            result = read_result(journal, self._scenario, poisoned, metrics)
        result.seconds = time.perf_counter() - self._start_time
        return result
