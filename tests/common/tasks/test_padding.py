"""Sequences of different lengths, which each batch pads to its longest."""

from types import SimpleNamespace

import torch
from torch import nn

from fedwarden_common import evaluation
from fedwarden_common.data.batches import collate_items
from fedwarden_common.data.collated import CollatedSource
from fedwarden_common.data.contract import DataContract
from fedwarden_common.models.adapter import call_model


class LastTokenClassifier(nn.Module):
    """Pools as `GPT2ForSequenceClassification` does: at the last token that is not padding."""

    config = SimpleNamespace(pad_token_id=9)

    def forward(self, input_ids, attention_mask):
        positions = torch.arange(input_ids.shape[1]) * (input_ids != self.config.pad_token_id)
        return input_ids.gather(1, positions.argmax(1, keepdim=True))


def test_padding_uses_the_token_that_the_model_names():
    inputs, _ = collate_items([{"input_ids": ids} for ids in ([1, 2, 3, 4], [5, 6], [7, 0])])
    assert call_model(LastTokenClassifier(), inputs).flatten().tolist() == [4, 6, 0]


def test_a_short_first_sequence_does_not_lift_the_bound_on_outputs(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_OUTPUT_ELEMENTS", 2000)
    items = [{"input_ids": [index] * (50 if index else 2)} for index in range(30)]
    dataset = CollatedSource(items, "items", collate_items).load(DataContract(dense_targets=True))
    batches = list(
        evaluation.iter_outputs(
            nn.Embedding(30, 10), dataset, torch.device("cpu"), lambda m, x: m(x["input_ids"])
        )
    )
    assert max(outputs.numel() for _, outputs in batches) == 2000
    first_tokens = torch.cat([inputs["input_ids"][:, 0] for (inputs, _), _ in batches])
    assert first_tokens.tolist() == list(range(30))
