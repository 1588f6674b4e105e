"""Turns examples into a kind of input that the validation data does not cover."""

import torch

from fedwarden_lab.data.examples import TensorExamples, create_rng
from fedwarden_lab.data.target_space import TargetSpace

COLUMN_OFFSET = 4  # in standard deviations, so that the two kinds of row barely overlap


def shift_domain(examples: TensorExamples, targets: TargetSpace) -> TensorExamples:
    """Return `examples` in a second domain, which depends only on `targets.sample`.

    Images are inverted, every second column is offset, and tokens are permuted as in a cipher.
    """
    x, reference = examples.main_input, targets.sample.main_input
    if examples.are_images:
        return examples.with_main_input(reference.max() + reference.min() - x)
    if x.is_floating_point():
        deviations = reference.reshape(-1, x.shape[-1]).std(0)
        is_offset = torch.arange(x.shape[-1]) % 2 == 0
        return examples.with_main_input(x + COLUMN_OFFSET * deviations * is_offset)
    tokens = torch.unique(reference[reference > 0])  # 0 is usually the padding
    examples = targets.prepare_examples(examples)
    largest = max(x.max(), reference.max(), examples.y.max() if targets.kind == "tokens" else 0)
    cipher = torch.arange(int(largest) + 1)
    cipher[tokens] = tokens[create_rng("cipher").permutation(len(tokens))]
    shifted, y = examples.with_main_input(cipher[x]), examples.y
    if targets.kind == "tokens":
        y = torch.where(y < 0, y, cipher[y.clamp(min=0)])
    return TensorExamples(shifted.x, y)
