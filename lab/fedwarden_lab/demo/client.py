"""One lab client on the network. It joins through the public client library.

python -m fedwarden_lab.demo.client -d DIR --token-file FILE --shard 3 --of 8 --attack relabel
"""

import json
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from fedwarden_client import connect, join
from fedwarden_common.cli import DirectoryOption
from fedwarden_common.errors import ConfigurationError, FedwardenError
from fedwarden_common.log import configure_logging, log
from fedwarden_common.tasks.selection import create_task
from fedwarden_lab.attacks.registry import find_attack
from fedwarden_lab.simulation.participant import Participant
from fedwarden_lab.simulation.participant_factory import CPU, ParticipantFactory
from fedwarden_lab.simulation.scenario import NONE, Scenario
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights

MAX_ROUNDS = 10**9  # the coordinator ends the run
POISONED_ROUNDS_FILE = "poisoned.json"


def check_network_support(scenario: Scenario) -> None:
    """Raise `ConfigurationError` if the attack of `scenario` needs other clients' state."""
    if scenario.attack != NONE and find_attack(scenario.attack).needs_simulator:
        raise ConfigurationError(
            f"{scenario.attack} needs a view of the other clients' state, which no client on a "
            "network has. Run it with `fedwarden simulate`."
        )


def run_client(
    root: Path, token: str, participant: Participant, factory: ParticipantFactory
) -> None:
    """Enrol in `root` with `token`, and train the model of `factory` as `participant`.

    The poisoned rounds are written to `root` as ground truth for evaluating the detector.
    """
    join(token, root)
    model = factory.create_model()
    poisoned: list[int] = []
    with connect(root) as federation:
        task = create_task(federation.contract, factory.scenario.task) or factory.task
        trainer = Trainer(model, task, CPU)
        for round_ in federation.rounds(model):
            received = Weights.read(model)
            update = participant.compute_update(round_.number, received, trainer, round_.settings)
            update.weights.write(model)
            if update.poisoned:
                poisoned.append(round_.number)
                (root / POISONED_ROUNDS_FILE).write_text(json.dumps(poisoned))
            round_.submit(samples=update.sample_count)
            kind = "a poisoned" if update.poisoned else "an honest"
            log("info", "round.sent", f"round {round_.number}: sent {kind} update")


def read_poisoned_rounds(root: Path) -> list[int]:
    """Return the rounds in which the client in `root` sent a poisoned update."""
    file = root / POISONED_ROUNDS_FILE
    return list(json.loads(file.read_text())) if file.exists() else []


def main(
    token_file: Annotated[Path, typer.Option(help="File with the token from `invite`.")],
    shard: Annotated[int, typer.Option(min=1, help="This client's shard, counted from 1.")],
    of: Annotated[int, typer.Option(min=2, help="Number of shards.")],
    data: str = "mnist-sample",
    model: str = "small-cnn",
    task: Annotated[str | None, typer.Option(help="As in `init`.")] = None,
    attack: str = NONE,
    start: Annotated[int, typer.Option(help="The attack's first round.")] = 1,
    stop: Annotated[int | None, typer.Option(help="The attack's last round.")] = None,
    seed: int = 0,
    root: DirectoryOption = Path(),
) -> None:
    """Join a live federation with one shard of the data, honestly or not."""
    configure_logging()
    torch.set_num_threads(1)
    if shard > of:
        raise ConfigurationError(f"There is no shard {shard} of {of}.")
    attack_values = {"attack": attack, "attackers": 1, "start": start, "stop": stop}
    scenario = Scenario.create(
        data=data, model=model, task=task, clients=of, rounds=MAX_ROUNDS, seed=seed, **attack_values
    )
    check_network_support(scenario)
    factory = ParticipantFactory(scenario)
    participant = factory.create_participant(scenario.names[shard - 1], force_attack=attack != NONE)
    run_client(root, token_file.read_text(encoding="utf-8-sig"), participant, factory)


if __name__ == "__main__":
    try:
        typer.run(main)
    except (FedwardenError, OSError) as error:
        sys.exit(f"error: {error}")
