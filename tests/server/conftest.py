import random
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

import numpy as np
import pytest
from safetensors.numpy import save_file

from fedwarden_common.standing import Standing
from fedwarden_server.analysis.job_runner import JobRunner
from fedwarden_server.analysis.jobs import AnalysisResult
from fedwarden_server.detection.finding import DetectionResult, Finding
from fedwarden_server.engine.events import record_round_done, save_client_change
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.storage.rows import (
    ClientRow,
    FindingRow,
    ParticipationRow,
    ParticipationStatus,
    RoundPhase,
)
from support.harness import create_run_directory, shift_weights


@dataclass
class EngineFixture:
    """A `RoundEngine` in this process, whose clients add constants to the model."""

    engine: RoundEngine

    def read_model(self, digest):
        file = self.engine.tensor_store.open_model(digest)
        return {name: file.read_tensor(name) for name in file.tensor_types}

    def get_displacement(self, number, column="vetted"):
        """Returns the offset of a round's model from the initial one, as `pytest.approx`."""
        journal = self.engine.journal
        start, now = (self.read_model(getattr(journal.get_round(n), column)) for n in (0, number))
        distances = np.concatenate([(now[k] - start[k]).ravel() for k in ("weight", "bias")])
        assert np.ptp(distances) < 1e-3
        return pytest.approx(distances.mean(), abs=1e-4)

    def run_round(self, deltas, flags=None, sample_counts=None):
        """Runs one round. `flags` names the flagged clients; if None, the real detectors run."""
        engine, journal = self.engine, self.engine.journal
        journal.clients.put(
            *(ClientRow(name=name) for name in deltas.keys() - journal.get_clients_by_name())
        )
        round_ = engine.open_round(deltas)
        for name in engine.get_selected_clients(round_.number):
            base, delta = self.read_model(round_.base), deltas[name]
            path = engine.directory.incoming / name
            save_file(delta(base) if callable(delta) else shift_weights(base, delta), path)
            engine.submit_update(name, round_.number, path, (sample_counts or {}).get(name, 10))
        engine.close_round(round_.number)
        self.run_jobs(flags, deltas)
        return round_.number

    def run_jobs(self, flags=None, names=()):
        def report_flags(job):
            findings = {n: Finding(flagged=n in flags, score=0, threshold=1) for n in names}
            detections = {self.engine.defence.active_detector: DetectionResult(findings=findings)}
            return AnalysisResult(round=job.round, detections=detections)

        self.engine.run_pending_jobs(
            JobRunner(self.engine.directory).run if flags is None else report_flags
        )

    def restart(self, **defence):
        """Reopens the run with other [defence] settings, as a restart of `serve` does."""
        directory = self.engine.directory
        self.engine.journal.close()
        changed = directory.settings.defence.model_copy(update=defence)
        directory.settings = directory.settings.model_copy(update={"defence": changed})
        self.engine = RoundEngine(directory, durable=False)
        self.engine.reconcile_standings()

    def get_events(self, name):
        return self.engine.journal.events.select("name = ?", name)

    @property
    def standings(self):
        return {
            name: client.standing
            for name, client in self.engine.journal.get_clients_by_name().items()
        }


@pytest.fixture
def make_fixture(tmp_path_factory):
    def create_fixture(**options):
        options["run"] = {"rounds": 100} | options.get("run", {})
        directory = create_run_directory(tmp_path_factory.mktemp("run"), **options)
        return EngineFixture(RoundEngine(directory, durable=False))

    return create_fixture


@pytest.fixture
def get():
    def fetch(run, path, headers=None, method="GET"):
        with closing(HTTPConnection("127.0.0.1", run.port + 2, timeout=60)) as connection:
            connection.request(method, path, headers=headers or {})
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    return fetch


@pytest.fixture
def poisoned_run(new_run):
    """A live run under the median detector. In `submit_updates`, mallory sends `delta`."""

    def start(honest=("a", "b", "c"), rounds=4, **tables):
        run = new_run(
            run={"rounds": rounds, "min_clients": len(honest) + 1, "grace_seconds": 100},
            defence={"detector": "median"},
            median={"interval": 1, "delta": 0.5},
            **tables,
        )

        def connect():
            run.clients = run.connect_clients(*honest, "mallory")

        def submit_updates(number, delta):
            for client in run.clients:
                client.submit_update(number, delta if client.name == "mallory" else 0.125)

        run.connect_all, run.submit_updates = connect, submit_updates
        return run

    return start


@pytest.fixture
def write_history():
    """Fills a journal with synthetic rounds, in which the first client is flagged from round 3."""

    def write(run, names, rounds, *, reason="odd size", signal="size", accuracy=None):
        generator, settings = random.Random(0), run.directory.settings
        with run.open_journal() as journal, journal.transaction():
            journal.clients.put(*(ClientRow(name=name, first_round=1) for name in names))
            start, start_time = journal.get_round(0), time.time() - 10 * rounds
            for number in range(1, rounds + 1):
                for index, name in enumerate(names):
                    is_flagged = index == 0 and number >= 3
                    is_banned = is_flagged and number > 3
                    participation = ParticipationRow(
                        round=number,
                        client=name,
                        outcome=ParticipationStatus.ACCEPTED,
                        standing=Standing.BANNED if is_banned else Standing.TRUSTED,
                        samples=100,
                        weight=0.25,
                        norm=1,
                        included=not is_banned,
                        cleared=not is_flagged,
                        retracted_in=3 if is_flagged and not is_banned else None,
                        train_seconds=4 + generator.random(),
                        transfer_seconds=generator.random(),
                    )
                    finding = FindingRow(
                        round=number,
                        client=name,
                        detector=settings.defence.detector,
                        flagged=is_flagged,
                        score=9 if is_flagged else index % 4 / 2,
                        threshold=4,
                        reason=reason if is_flagged else "",
                        details={
                            "class_accuracy": [0.9, 0.1 if is_flagged else 0.8, None],
                            "signals": {signal: 9 if is_flagged else 0.5, "direction": 1},
                        },
                    )
                    journal.participations.put(participation)
                    journal.findings.put(finding)
                if number == 3:
                    client = journal.get_clients_by_name()[names[0]]
                    after = client.replace(
                        policy_standing=Standing.BANNED,
                        policy_reason=reason,
                        policy_outlook="3 more clean updates",
                        policy_memory={"evidence": 12.5, "ban_at": 8},
                    )
                    save_client_change(journal, client, after, number, reason)
                round_accuracy = accuracy[number - 1] if accuracy else 0.95 - 0.5 / number
                round_ = start.replace(
                    number=number,
                    phase=RoundPhase.DONE,
                    opened_at=start_time + 10 * number - 10,
                    closed_at=start_time + 10 * number - 4,
                    analysis_seconds=2,
                    rule="fedavg",
                ).with_metrics({"accuracy": round_accuracy, "loss": 1 - round_accuracy})
                journal.rounds.put(round_)
                record_round_done(run.directory, journal, round_)

    return write
