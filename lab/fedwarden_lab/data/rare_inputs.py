"""A rare but natural kind of input: the tail of the data's first principal component."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedwarden_common.errors import ConfigurationError
from fedwarden_lab.data.examples import TensorExamples
from fedwarden_lab.data.splits import DataSplits

RARE_FRACTION = 0.05


class RareInputs:
    """The region with RARE_FRACTION of `sample`. Raises `ConfigurationError` for token IDs."""

    def __init__(self, sample: TensorExamples) -> None:
        if not sample.main_input.is_floating_point() or len(sample) < 2:
            raise ConfigurationError(
                "it needs images or numbers, and examples without the backdoor's target. "
                "Choose another attack."
            )
        x = sample.main_input.flatten(1)
        component = torch.linalg.svd(x - x.mean(0), full_matrices=False).Vh[0]
        self._direction = component * component[component.abs().argmax()].sign()
        self._threshold = (x @ self._direction).quantile(1 - RARE_FRACTION)

    def select_rows(self, examples: TensorExamples) -> Tensor:
        """Return whether each of `examples` is in the region."""
        return torch.gt(examples.main_input.flatten(1) @ self._direction, self._threshold)

    def withhold_from(self, splits: DataSplits) -> tuple[DataSplits, TensorExamples]:
        """Return `splits` without the region in its pool and validation data, and the pool's
        examples in the region."""
        chunks = splits.iter_chunks(splits.pool)
        is_rare = np.concatenate([self.select_rows(chunk).numpy() for chunk in chunks])
        validation = splits.validation
        validation = validation.take(~self.select_rows(validation)) if validation else None
        remaining = replace(splits, pool=splits.pool[~is_rare], validation=validation)
        return remaining, splits.read(splits.pool[is_rare])
