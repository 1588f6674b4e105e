"""A binary task with its own loss and its own primary metric."""

from collections.abc import Mapping

from torch import Tensor

from fedwarden_common.tasks import BinaryTask


class ScreeningTask(BinaryTask):
    """Trains with focal loss, and ranks models by their specificity at 90% sensitivity."""

    primary_metric = "specificity"

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        cross_entropies = super().compute_losses(outputs, targets)
        return (1 - (-cross_entropies).exp()) ** 2 * cross_entropies

    def compute_metrics(self, *summaries: Tensor) -> Mapping[str, float]:
        _, log_odds, is_positive = summaries
        threshold = log_odds[is_positive].quantile(0.1, interpolation="lower")
        specificity = (log_odds[~is_positive] < threshold).double().mean().item()
        return {"specificity": specificity, **super().compute_metrics(*summaries)}
