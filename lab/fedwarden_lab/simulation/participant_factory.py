"""Builds a scenario's data, model and participants."""

from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.dataset import read_sample
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.privacy import PrivacySettings
from fedwarden_common.private_training import check_privacy_support
from fedwarden_common.tasks import Task
from fedwarden_common.tasks.selection import configure_task, load_task_class, resolve_task
from fedwarden_lab.attacks.backdoor_goal import BackdoorGoal
from fedwarden_lab.attacks.base import Attack, AttackContext
from fedwarden_lab.attacks.registry import build_attack, find_attack, name_attack_in_errors
from fedwarden_lab.data.domain_shift import shift_domain
from fedwarden_lab.data.examples import TensorExamples, create_rng
from fedwarden_lab.data.grouping import compute_groups
from fedwarden_lab.data.partitioning import apply_feature_shift, partition_rows
from fedwarden_lab.data.splits import DataOptions, load_splits
from fedwarden_lab.data.target_space import TargetSpace
from fedwarden_lab.simulation.participant import Participant
from fedwarden_lab.simulation.scenario import Scenario
from fedwarden_lab.training.site_trainer import SiteVariation, create_weighted_task

CPU = torch.device("cpu")
REFERENCE_SAMPLE_COUNT = 1000  # for the ranges and moments of the data
EVASION_SAMPLE_COUNT = 500


def build_initial_model(scenario: Scenario, contract: DataContract) -> nn.Module:
    """Return the model of `scenario` for `contract`, initialized from the scenario's seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(scenario.seed)
        return build_model(scenario.model, contract)


class ParticipantFactory:
    """Loads and partitions the data of `scenario`. Raises `FedwardenError` if it is unsuitable."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        columns = tuple(scenario.columns.items())
        options = DataOptions(scenario.task, scenario.label, columns, scenario.value_range)
        self.splits = load_splits(
            scenario.data, scenario.validation, scenario.validation_size, options
        )
        self.task = self._configure_task()
        self._check_variations()
        self.goal = self._create_goal() if scenario.is_backdoor else None
        self.primary_metric = self.task.choose_primary_metric(
            (self.splits.validation or self.splits.test).y
        )
        pool = create_rng(scenario.seed, "pool").permutation(self.splits.pool)
        if scenario.examples:
            pool = pool[: scenario.examples * scenario.clients]
        groups = pool if scenario.split == "iid" else compute_groups(self.splits, self.task, pool)
        shards = partition_rows(
            groups, scenario.clients, scenario.split, scenario.size_ratio, scenario.seed
        )
        self._rows = {
            name: pool[indices] for name, indices in zip(scenario.names, shards, strict=True)
        }

    def _configure_task(self) -> Task:
        """Return the task that `init` would record, or else the one that clients would infer."""
        scenario, splits, model = self.scenario, self.splits, self.create_model()
        task = load_task_class(scenario.task)(splits.contract) if scenario.task else None
        validation = (splits.validation.x, splits.validation.y) if splits.validation else None
        task = configure_task(
            splits.contract, model, validation, task, balance_classes=scenario.balance_classes
        )
        return resolve_task(splits.contract, model, read_sample(splits.test.to_dataset()), task)

    def _check_variations(self) -> None:
        if self.scenario.private:
            check_privacy_support(self.create_model())
        if self.scenario.class_weighted:
            create_weighted_task(self.task, self.targets.sample.y)

    def _create_goal(self) -> BackdoorGoal:
        scenario, rng = self.scenario, create_rng(self.scenario.seed, "trigger")
        with name_attack_in_errors(scenario.attack):
            goal = BackdoorGoal(self.targets, scenario.trigger, rng, self.splits.is_collated)
            if find_attack(scenario.attack).uses_rare_inputs:
                self.splits = goal.use_rare_inputs(self.splits)
        return goal

    @cached_property
    def targets(self) -> TargetSpace:
        """The task's targets, with a sample of the training data."""
        sample = self.splits.read(self.splits.pool[:REFERENCE_SAMPLE_COUNT])
        return TargetSpace(self.task, self.create_model(), sample)

    def create_model(self) -> nn.Module:
        """Return a new initial model."""
        return build_initial_model(self.scenario, self.splits.contract)

    def create_participant(
        self, name: str, device: torch.device = CPU, force_attack: bool = False
    ) -> Participant:
        """Return client `name` with its shard on `device`.

        It attacks if the scenario selects it or if `force_attack` is set.
        """
        scenario, splits = self.scenario, self.splits
        shard = splits.read(self._rows[name])
        if scenario.cameras:
            shard = apply_feature_shift(shard, create_rng(scenario.seed, name, "camera"))
        if name in scenario.select_sites(scenario.uncovered):
            shard = shift_domain(shard, self.targets)
        participant = Participant(scenario, name, shard.to(device), None, self._get_variation(name))
        if force_attack or name in scenario.attacker_names:
            participant.attack = self._create_attack(name, participant.shard)
            if scenario.evade:
                rows = create_rng(scenario.seed, "evasion").permutation(splits.pool)
                participant.evasion_examples = splits.read(rows[:EVASION_SAMPLE_COUNT]).to(device)
        return participant

    def _get_variation(self, name: str) -> SiteVariation:
        scenario = self.scenario
        exponents = np.linspace(-0.5, 0.5, scenario.clients) * (scenario.clients > 1)
        exponents = create_rng(scenario.seed, "learning rates").permutation(exponents)
        privacy = PrivacySettings(
            noise_multiplier=scenario.noise_multiplier, max_grad_norm=scenario.max_grad_norm
        )
        return SiteVariation(
            float(scenario.learning_rate_ratio ** exponents[scenario.names.index(name)]),
            name in scenario.select_sites(scenario.class_weighted),
            privacy if name in scenario.select_sites(scenario.private) else None,
        )

    def _create_attack(self, name: str, shard: TensorExamples) -> Attack:
        scenario, attackers = self.scenario, self.scenario.attacker_names
        counts = {
            client: min(len(rows), scenario.window or len(rows))
            * (scenario.get_count_factor(client) if client in attackers else 1)
            for client, rows in self._rows.items()
        }
        context = AttackContext(
            shard=shard,
            class_count=self.splits.class_count,
            targets=self.targets,
            goal=self.goal,
            replacement_scale=sum(counts.values()) / sum(counts[client] for client in attackers),
            rng=create_rng(scenario.seed, name, "attack"),
            shared_rng=create_rng(scenario.seed, "collusion"),
            attacker_index=attackers.index(name) if name in attackers else 0,
            attacker_count=len(attackers),
            create_model=self.create_model,
        )
        return build_attack(scenario.attack, context)
