"""The suite's models and its text corpus, which scenarios name as `file.py:function`."""

import re
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedwarden_lab.bench.tasks.datasets import SYNTHETIC_CLASS_COUNT, SYNTHETIC_FEATURE_COUNT

ALPHABET = ' abcdefghijklmnopqrstuvwxyz.,"'
"""Tokens 1 and up. Token 0 stands for any other character."""
SEQUENCE_LENGTH = 16
SEQUENCE_COUNT = 5000
EMBEDDING_WIDTH = 24
HEAD_COUNT = 2


def load_text() -> list[dict[str, Tensor]]:
    """Return disjoint character sequences, evenly spaced over Python's language reference."""
    text = re.sub(r"\s+", " ", " ".join(dict.fromkeys(topics.values())).lower())
    tokens = torch.tensor([ALPHABET.find(character) + 1 for character in text])
    sequences = tokens.unfold(0, SEQUENCE_LENGTH, len(tokens) // SEQUENCE_COUNT)
    return [{"input_ids": sequence} for sequence in sequences[:SEQUENCE_COUNT]]


class CharacterTransformer(nn.Module):
    """One causal transformer block, built from layers that Opacus supports."""

    def __init__(self) -> None:
        super().__init__()
        width, vocabulary_size = EMBEDDING_WIDTH, len(ALPHABET) + 1
        self.token_embedding = nn.Embedding(vocabulary_size, width)
        self.position_embedding = nn.Embedding(SEQUENCE_LENGTH, width)
        self.attention_input = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary_size))

    def forward(self, input_ids: Tensor) -> Tensor:
        """Return the logits of the token that follows each of `input_ids`."""
        positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
        hidden = self.token_embedding(input_ids) + self.position_embedding(positions)
        projections = self.attention_input(hidden).unflatten(2, (3, HEAD_COUNT, -1))
        query, key, value = projections.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_output(attended.transpose(1, 2).flatten(2))
        logits: Tensor = self.head(hidden + self.feed_forward(hidden))
        return logits


def build_segmenter() -> nn.Module:
    """Return a network for three-class masks, whose dilated convolutions span a 14x14 image."""
    layers: list[nn.Module] = []
    for in_channels, dilation in [(1, 2), (8, 4)]:
        convolution = nn.Conv2d(in_channels, 8, 3, padding=dilation, dilation=dilation)
        nn.init.kaiming_normal_(convolution.weight)
        layers += [convolution, nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(8, 3, 1))


def build_cluster_classifier() -> nn.Module:
    """Return a perceptron with one hidden layer, for the synthetic classes."""
    return nn.Sequential(
        nn.Linear(SYNTHETIC_FEATURE_COUNT, 48), nn.ReLU(), nn.Linear(48, SYNTHETIC_CLASS_COUNT)
    )
