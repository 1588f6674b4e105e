"""The plug-in interface of aggregation rules."""

from abc import ABC, abstractmethod

import numpy as np

from fedwarden_server.aggregation.cohort import Cohort, ParameterDelta
from fedwarden_server.plugins import Plugin, report_plugin_errors


class Aggregator(Plugin, ABC):
    """Base class of aggregation rules: a deterministic function of a cohort and `options`."""

    kind = "rule"
    entry_point_group = "fedwarden.rules"

    @abstractmethod
    def aggregate_updates(self, cohort: Cohort) -> ParameterDelta:
        """Yields (block, aggregated delta) for each block of `cohort.iter_stacked_deltas()`."""


def run_aggregator(name: str, aggregator: Aggregator, cohort: Cohort) -> ParameterDelta:
    """Yields the result of `aggregator` on `cohort`, and raises `PluginError` if it is invalid."""
    next_indices = {spec.name: 0 for spec in cohort.layout.parameters}
    with report_plugin_errors(f"the rule {name}", type(aggregator)):
        for block, result in aggregator.aggregate_updates(cohort):
            if block.start != next_indices[block.name]:
                raise ValueError(f"it yielded a block of {block.name} twice or out of order")
            values, size = np.asarray(result, np.float64), block.stop - block.start
            if values.shape != (size,):
                raise ValueError(
                    f"its delta of {block.name} has shape {values.shape}, not {(size,)}"
                )
            if not (np.abs(values) <= np.finfo(np.float32).max).all():
                raise ValueError(f"its delta of {block.name} is not finite")
            next_indices[block.name] = block.stop
            yield block, values
        for spec in cohort.layout.parameters:
            if next_indices[spec.name] != spec.size:
                raise ValueError(f"it yielded no delta for all or part of {spec.name}")
