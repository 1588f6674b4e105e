"""Adapts any attack to a defence that measures an update's effect on the validation loss."""

from fedwarden_lab.attacks.base import RoundContext
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.training.weights import Weights

STEP_FRACTIONS = (1.0, 0.15)  # the whole update, and about one client's share of an aggregate
CORRECTION_COUNT = 10
HALVING_COUNT = 4
OVERRELAXATION = 1.5  # on a convex loss, exact Polyak steps only approach the limit from above


def evade_loss_test(
    poisoned: Weights, round_context: RoundContext, examples: TensorExamples
) -> Weights | None:
    """Return weights near `poisoned` that do not raise the loss on `examples`, or None.

    The loss is compared with that of `round_context.received`, at each of STEP_FRACTIONS of the
    update. Polyak steps correct the update, and it is halved if those do not suffice.
    """
    trainer, received = round_context.trainer, round_context.received
    max_loss = trainer.compute_gradient(received, examples)[0]
    for halving in range(HALVING_COUNT):
        delta = (poisoned.vector - received.vector) / 2**halving
        for _ in range(CORRECTION_COUNT):
            candidate = poisoned.with_vector(received.vector + delta)
            for fraction in STEP_FRACTIONS:
                weights = received.interpolate(candidate, fraction)
                loss, gradient = trainer.compute_gradient(weights, examples)
                if not loss <= max_loss:
                    step_size = OVERRELAXATION * (loss - max_loss) / gradient.square().sum()
                    delta = delta - step_size / fraction * gradient
                    break
            else:
                return candidate
    return None
