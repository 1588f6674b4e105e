"""The interface of an experiment tracker."""

from typing import Protocol

from fedwarden_server.tracking.series import MetricBatch


class Tracker(Protocol):
    """A destination for metrics. Its methods run on a thread of its own, and may raise anything.

    Attributes:
        name: The name of its library, and of the extra that installs that.
    """

    name: str

    def resume(self, position: str) -> bool:
        """Prepares to write after `position`, the last stored result of `write_batch`.

        Returns False if the destination lacks what was written up to there, and starts empty.
        """

    def write_batch(self, batch: MetricBatch) -> str:
        """Stores `batch`, and returns the new position. A repeat after `resume` is no duplicate."""

    def finish_run(self) -> None:
        """Marks the run as finished."""
