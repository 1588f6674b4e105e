"""The set-up and the published results of Valadi, Englund, Spanier and O'Brien, "Detection and
Prevention Against Poisoning Attacks in Federated Learning"."""

from dataclasses import dataclass

from fedwarden_common.settings import TrainingSettings
from fedwarden_lab.simulation.results import ConfusionCounts
from fedwarden_lab.simulation.scenario import NONE, Scenario


@dataclass(frozen=True)
class PublishedResult:
    """The paper's result for one attack."""

    detector: str
    flags: ConfusionCounts
    accuracy_drop: float


BASELINE_ACCURACY = 0.804
# Tables II to VI, and section 3.2.
PUBLISHED = {
    "random-labels": PublishedResult("aadd1", ConfusionCounts(tp=16, fn=16, fp=3, tn=125), 1.4),
    "flip": PublishedResult("aadd1", ConfusionCounts(tp=14, fn=18, fp=1, tn=127), 0.06),
    "flip-to-random": PublishedResult("aadd2", ConfusionCounts(tp=22, fn=10, fp=3, tn=125), 2.1),
    "pixel-noise": PublishedResult("aadd1", ConfusionCounts(tp=16, fn=16, fp=3, tn=125), 0.9),
    "lazy": PublishedResult("aadd2", ConfusionCounts(tp=6, fn=26, fp=3, tn=125), 1.01),
}
# Table VII, and section 3.3.2.
BLACKLISTED = PublishedResult("aadd2", ConfusionCounts(tp=6, fn=0, fp=3, tn=125), 1.14)
# Table I, in percent.
LABEL_ACCURACY = {
    "baseline": (81, 87.4, 57.4, 65.2, 83.4, 69, 92.9, 86, 91.5, 91.1),
    "flip": (83.6, 90.1, 68.4, 56.6, 72.7, 73.9, 90.7, 84.3, 92.4, 90.8),
    "flip-to-random": (84.7, 88.2, 46.1, 58, 84.9, 65, 94.3, 83.2, 90, 89),
    "lazy": (83.2, 86.7, 61.5, 61.9, 83.8, 66.7, 89.5, 81.1, 91.1, 87.8),
    "lazy, blacklisted": (80, 88.2, 64.7, 62.5, 84, 63, 92.7, 79, 90, 88.6),
}


def create_aadd_scenario(seed: int, epochs: int, rounds: int, examples: int = 5000) -> Scenario:
    """Return the paper's scenario without an attack, with `seed`, `epochs` and `rounds`.

    `examples` is the size of each shard and of the validation set. The paper validates and tests on
    the same 10,000 images; here they are split in half.
    """
    return Scenario(
        data="cifar10",
        validation_size=examples,
        model="aadd-cnn",
        balance_classes=False,
        rounds=rounds,
        training=TrainingSettings(
            epochs=epochs, batch_size=128, optimizer="adam", learning_rate=0.001
        ),
        bfloat16=True,
        seed=seed,
        examples=examples,
        window=examples // 2,
        attackers=2,
        detector=NONE,
    )
