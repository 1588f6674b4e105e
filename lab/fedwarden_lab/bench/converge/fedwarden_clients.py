"""Fedwarden's clients, one process each. Run as `JOB_FILE CLIENTS_DIRECTORY exact|compact`."""

import sys
from pathlib import Path

from fedwarden_client import connect
from fedwarden_lab.bench.converge.job import Job, Learner, fork_clients


def run_clients(job: Job, clients_directory: Path, *, compact: bool) -> None:
    """Run each client of `job` from its subdirectory of `clients_directory`."""

    def run_client(learner: Learner, name: str) -> None:
        with connect(clients_directory / name, compact=compact) as federation:
            for round_ in federation.rounds(learner.model):
                round_.submit(samples=learner.train_round(name, round_.number))

    fork_clients(job, clients_directory, run_client)


if __name__ == "__main__":
    job_path, directory, encoding = sys.argv[1:]
    run_clients(Job.read_file(Path(job_path)), Path(directory), compact=encoding == "compact")
