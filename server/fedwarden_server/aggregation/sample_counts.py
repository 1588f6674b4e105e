"""Limits what a client gains by its sample count, which is only a claim.

Every limit is a multiple of the median claim. A minority cannot move the median outside the range
of the honest claims, and no other statistic of the claims has that property.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import Self

MAX_WEIGHT_FACTOR = 3
MAX_NORM_FACTOR = 2
IMPLAUSIBLE_FACTOR = 1000  # a claim this far above the median counts as the median


@dataclass(frozen=True)
class SampleCounts:
    """One round's claims."""

    claims: Mapping[str, int]  # by client
    reference_count: int
    confirmed: Mapping[str, int]  # by the operator; a claim up to this count is not limited

    @classmethod
    def from_claims(
        cls, claims: Mapping[str, int], trusted: Collection[str], confirmed: Mapping[str, int]
    ) -> Self:
        """Only the `trusted` clients set the reference count, unless there is none."""
        return cls(claims, median_low(claims[name] for name in trusted or claims), confirmed)

    def get_weights(self) -> dict[str, float]:
        """Returns weights that sum to 1. Among three or more, no unconfirmed one exceeds 1/2."""
        counts = {name: self._limit_count(name, MAX_WEIGHT_FACTOR) for name in self.claims}
        if len(counts) > 2:
            total = sum(counts.values())
            counts = {
                name: min(count, max(total - count, self.confirmed.get(name, 0)))
                for name, count in counts.items()
            }
        total = sum(counts.values())
        return {name: count / total for name, count in counts.items()}

    def get_effective_count(self, name: str) -> int:
        """Returns the count that norm clipping and the detectors assume for client `name`."""
        return self._limit_count(name, MAX_NORM_FACTOR)

    def get_norm_factor(self, name: str) -> float:
        """Returns the multiplier of the clip bound: more examples mean more optimizer steps."""
        return max(1, self.get_effective_count(name) / self.reference_count)

    def get_limited_clients(self) -> list[str]:
        """Returns the clients whose weight is capped below their claim."""
        claims = self.claims.items()
        return [n for n, claim in claims if self._limit_count(n, MAX_WEIGHT_FACTOR) < claim]

    def _limit_count(self, name: str, factor: int) -> int:
        claim, reference = self.claims[name], self.reference_count
        limit = reference if claim > IMPLAUSIBLE_FACTOR * reference else factor * reference
        return min(claim, max(limit, self.confirmed.get(name, 0)))


def compute_trained_count(sample_counts: Iterable[int], epochs: int) -> int:
    """Returns the examples that the median client trains on in a round of `epochs`."""
    return median_low([*sample_counts] or [0]) * epochs
