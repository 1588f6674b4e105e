"""Next-token prediction."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from fedwarden_common.data.batches import IGNORE_INDEX, Inputs, list_tensors
from fedwarden_common.data.contract import TaskName
from fedwarden_common.tasks.base import Predictions, Task
from fedwarden_common.tasks.classification import average_positions

_CHUNK_ELEMENTS = 1 << 17


def get_token_ids(inputs: Inputs) -> Tensor:
    """Returns the `input_ids` of `inputs`, or else its first tensor."""
    if isinstance(inputs, dict) and "input_ids" in inputs:
        return inputs["input_ids"]
    return list_tensors(inputs)[0]


def repeats_tokens(targets: Tensor, token_ids: Tensor) -> bool:
    """Returns whether `targets` equal `token_ids` wherever they are not ignored."""
    return targets.shape == token_ids.shape and bool(((targets == token_ids) | (targets < 0)).all())


class CausalLanguageModelTask(Task):
    """Cross-entropy of each next token, from logits of shape [N, positions, vocabulary].

    Targets are the next tokens, or a copy of the inputs as in Hugging Face's `labels`, or absent.
    """

    name: ClassVar[TaskName] = "causal-lm"
    primary_metric = "perplexity"
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss", "perplexity")

    def prepare_targets(self, inputs: Inputs, targets: Tensor) -> Tensor:
        token_ids = get_token_ids(inputs).to(targets.device)
        targets = (targets if targets.numel() else token_ids).long()
        mask = inputs.get("attention_mask") if isinstance(inputs, dict) else None
        is_padding = torch.zeros_like(targets, dtype=torch.bool) if mask is None else mask == 0
        targets = targets.masked_fill(is_padding.to(targets.device), IGNORE_INDEX)
        if repeats_tokens(targets, token_ids):
            targets = functional.pad(targets[:, 1:], (0, 1), value=IGNORE_INDEX)
        # With padding on the left, the last padding position would predict the first token.
        return targets.masked_fill(is_padding.to(targets.device), IGNORE_INDEX)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return average_positions(_compute_token_losses(outputs, targets), targets)

    def summarize_batch(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        predictions = outputs.numpy(force=True).argmax(-1)  # vectorized, unlike torch's
        totals = [
            _compute_token_losses(outputs, targets).double().sum(),
            (torch.from_numpy(predictions) == targets).sum(),
            (targets != IGNORE_INDEX).sum(),
        ]
        return (torch.stack(totals)[None],)

    def compute_metrics(self, *summaries: Tensor) -> Mapping[str, float]:
        loss, correct_count, token_count = summaries[0].sum(0)
        return {
            "perplexity": (loss / token_count).exp().item(),
            "token_accuracy": (correct_count / token_count).item(),
        }

    def compute_predictions(self, inputs: Inputs, outputs: Tensor) -> Predictions:
        targets = self.prepare_targets(inputs, torch.empty(len(outputs), 0))
        token_counts = (targets != IGNORE_INDEX).sum(1)
        losses = _compute_token_losses(outputs, targets).double().sum(1) / token_counts
        return {"perplexity": losses.exp(), "token_count": token_counts}


def _compute_token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    rows, row_targets = logits.flatten(0, 1), targets.flatten()
    if logits.requires_grad or not logits.is_cpu:
        return functional.cross_entropy(rows, row_targets, reduction="none").view(targets.shape)
    # In chunks, so that the log-probabilities stay in the cache instead of on fresh pages.
    row_count = max(1, _CHUNK_ELEMENTS // rows.shape[1])
    chunks = zip(torch.split(rows, row_count), torch.split(row_targets, row_count), strict=True)
    losses = [functional.cross_entropy(x, y, reduction="none") for x, y in chunks]
    return torch.cat(losses).view(targets.shape)
