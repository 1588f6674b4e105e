"""Trains a round's participants, sequentially on a CPU or concurrently on a GPU."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import nn

from fedwarden_common.models.catalogue import is_builtin
from fedwarden_lab.simulation.participant import Participant, ParticipantUpdate
from fedwarden_lab.simulation.participant_factory import ParticipantFactory
from fedwarden_lab.simulation.run_setup import build_settings
from fedwarden_lab.training.graph_trainer import GraphTrainer
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights

STREAM_COUNT = 10

# Cached, so that later runs of the same network reuse the captured graphs.
_graph_trainers: dict[object, list[Trainer]] = {}


class TrainerPool:
    """The trainers for the scenario of `factory`, with copies of `model` on `device`."""

    def __init__(self, factory: ParticipantFactory, model: nn.Module, device: torch.device) -> None:
        self._device, self._settings = device, build_settings(factory.scenario).training
        bfloat16 = factory.scenario.bfloat16
        if device.type == "cuda" and is_builtin(factory.scenario.model):
            key = (
                factory.scenario.model,
                type(factory.task),
                factory.task.contract,
                device,
                bfloat16,
            )
            if key not in _graph_trainers:
                _graph_trainers[key] = [
                    GraphTrainer(deepcopy(model), factory.task, device, bfloat16)
                    for _ in range(STREAM_COUNT)
                ]
            self._trainers = _graph_trainers[key]
        else:
            self._trainers = [Trainer(factory.create_model(), factory.task, device, bfloat16)]

    def compute_updates(
        self, round_number: int, received: Weights, participants: Sequence[Participant]
    ) -> list[ParticipantUpdate]:
        """Return the updates of `participants` for `round_number`, in order, given `received`.

        Omniscient attackers run last, because they need the honest updates.
        """
        received = received.to(self._device)
        independent = [p for p in participants if not p.needs_honest_updates(round_number)]
        updates = self._train_group(round_number, received, independent, [])
        honest = [updates[p].weights for p in independent if p.attack is None]
        dependent = [p for p in participants if p not in updates]
        updates |= self._train_group(round_number, received, dependent, honest)
        return [updates[p] for p in participants]

    def _train_group(
        self, round_number: int, received: Weights, group: list[Participant], others: list[Weights]
    ) -> dict[Participant, ParticipantUpdate]:
        self._synchronize()
        updates = {}
        for index, participant in enumerate(group):
            trainer = self._trainers[index % len(self._trainers)]
            with trainer.use_stream():
                updates[participant] = participant.compute_update(
                    round_number, received, trainer, self._settings, others
                )
        self._synchronize()
        return updates

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
