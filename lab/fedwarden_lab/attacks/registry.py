"""The attacks by the names that `--attack` takes."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedwarden_common.errors import ConfigurationError, suggest_choice
from fedwarden_lab.attacks import (
    a3fl,
    backdoor,
    data_poisoning,
    model_blending,
    model_poisoning,
    omniscient,
    target_poisoning,
    unit_permutation,
)
from fedwarden_lab.attacks.base import Attack, AttackContext

ATTACKS: dict[str, type[Attack]] = {
    "random-labels": data_poisoning.RandomLabelsAttack,
    "flip": data_poisoning.LabelFlipAttack,
    "flip-to-random": data_poisoning.RandomTargetFlipAttack,
    "pixel-noise": data_poisoning.PixelNoiseAttack,
    "lazy": model_poisoning.LazyAttack,
    "relabel": data_poisoning.RelabelAttack,
    "constant-output": model_blending.ConstantOutputAttack,
    "permute-labels": model_blending.PermuteLabelsAttack,
    "random-weights": model_poisoning.RandomWeightsAttack,
    "sign-flip": model_poisoning.SignFlipAttack,
    "gaussian": model_poisoning.GaussianAttack,
    "alie": omniscient.AlieAttack,
    "ipm": omniscient.IpmAttack,
    "min-max": omniscient.MinMaxAttack,
    "mimic": omniscient.MimicAttack,
    "backdoor": backdoor.BackdoorAttack,
    "replace": backdoor.ModelReplacementAttack,
    "replay": model_poisoning.ReplayAttack,
    "adaptive": backdoor.AdaptiveBackdoorAttack,
    "constant-target": target_poisoning.ConstantTargetAttack,
    "invert-targets": target_poisoning.InvertedTargetsAttack,
    "shuffle-targets": target_poisoning.ShuffledTargetsAttack,
    "shift-targets": target_poisoning.ShiftedTargetsAttack,
    "erase-class": target_poisoning.EraseClassAttack,
    "dba": backdoor.DistributedBackdoorAttack,
    "neurotoxin": backdoor.NeurotoxinAttack,
    "a3fl": a3fl.A3flAttack,
    "edge-case": backdoor.EdgeCaseAttack,
    "poisonedfl": model_poisoning.PoisonedFlAttack,
    "permute-units": unit_permutation.UnitPermutationAttack,
    "byzfl": omniscient.ByzflAttack,
}


def find_attack(attack: str) -> type[Attack]:
    """Return the class for `attack` (`NAME[:ARGUMENT]`), or raise `ConfigurationError`."""
    name = attack.partition(":")[0]
    if name not in ATTACKS:
        raise ConfigurationError(
            f"Unknown attack {name!r}. {suggest_choice(name, ['none', *ATTACKS])}"
        )
    return ATTACKS[name]


@contextmanager
def name_attack_in_errors(attack: str) -> Iterator[None]:
    """Prefix a `ConfigurationError` that the block raises with the name of `attack`."""
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f"Cannot run the attack {attack!r}: {error}") from None


def build_attack(attack: str, context: AttackContext) -> Attack:
    """Instantiate `attack` with `context`. Raises `ConfigurationError` if it cannot run."""
    attack_class = find_attack(attack)
    with name_attack_in_errors(attack):
        return attack_class(context, attack.partition(":")[2])
