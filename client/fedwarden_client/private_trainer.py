"""The rounds of the built-in client at a site that has a differential privacy budget."""

from torch import nn

from fedwarden_client.federation import Federation
from fedwarden_common.data.dataset import BatchDataset
from fedwarden_common.log import log
from fedwarden_common.private_training import check_privacy_support, plan_sampling, train_privately
from fedwarden_common.tasks.base import Task
from fedwarden_common.tasks.losses import disable_balancing


def train_within_budget(
    federation: Federation, model: nn.Module, data: BatchDataset, task: Task
) -> None:
    """Trains `model` on `data` with DP-SGD in each round of `federation` that the budget covers.

    Other rounds are skipped. Raises `FedwardenError` before the first round if DP-SGD cannot train
    `model`.
    """
    check_privacy_support(model)
    ledger, local_names = federation.privacy_ledger, federation.layout.local_names
    spend = ledger.get_spend()
    message = (
        f"differential privacy is on: epsilon {spend.epsilon:.3g} of {spend.max_epsilon:g} is "
        f"spent (delta {spend.delta:g}). Outside the budget, the coordinator learns the number of "
        "examples and the duration of each round. No loss is reported."
    )
    log("info", "privacy.enabled", message, **spend.model_dump())
    if task.contract.balance_classes:
        message = "classes are not balanced at this site, because its class counts are private"
        log("warning", "privacy.unbalanced", message)
        task = disable_balancing(task)
    federation.report_privacy_spend(spend)
    federation.applies_privacy_budget = True
    for round_ in federation.rounds(model, use_initial_local_tensors=True):
        # Charged first, because stored local tensors carry even an unsent round into later ones.
        privacy = ledger.charge_steps(*plan_sampling(len(data), round_.settings))
        previous_spend = spend
        spend = ledger.get_spend().model_copy(update={"exhausted": privacy is None})
        summary = f"round {round_.number} of {round_.total}: "
        summary += f"epsilon {spend.epsilon:.3g} of {spend.max_epsilon:g}"
        if spend != previous_spend:
            federation.report_privacy_spend(spend)
        if privacy:
            train_privately(model, data, round_.settings, privacy, task, local_names=local_names)
            if round_.submit(samples=len(data)).accepted:
                log("info", "round.sent", f"{summary}, {federation.standing}", round=round_.number)
        elif not previous_spend.exhausted:
            message = (
                f"{summary} is spent, and this round would exceed the budget. This site skips such "
                "rounds, and still gets the final model. A higher --dp-noise-multiplier spends "
                "less in each round, and --dp-epsilon changes the budget."
            )
            log("warning", "privacy.exhausted", message, round=round_.number)
