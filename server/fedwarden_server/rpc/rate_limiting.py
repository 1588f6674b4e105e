"""Token buckets, for calls and for the log lines that a peer can trigger."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from fedwarden_common.log import log
from fedwarden_server.runtime.limits import RateLimit

LOG_RATE = RateLimit(16, 1 / 60)  # per event name and client


@dataclass(slots=True)
class TokenBucket:
    """A token bucket that refills with the seconds of `clock` and with rounds."""

    rate: RateLimit
    clock: Callable[[], float] = time.monotonic
    _consumed: float = float("-inf")  # tokens spent or overflowed, on the scale of `earned`

    def try_acquire(self, round_number: int = 0) -> bool:
        """Takes a token during round `round_number`. Returns False if the bucket is empty."""
        earned = self.clock() * self.rate.per_second + round_number * self.rate.per_round
        self._consumed = max(self._consumed, earned - self.rate.burst)
        if earned - self._consumed < 1 - 1e-6:
            return False
        self._consumed += 1
        return True


def create_buckets(rate: RateLimit) -> defaultdict[object, TokenBucket]:
    """Returns a mapping that creates a full bucket with `rate` for each new key."""
    return defaultdict(lambda: TokenBucket(rate))


_log_buckets = create_buckets(LOG_RATE)
_suppressed_counts: defaultdict[object, int] = defaultdict(int)


def log_rate_limited(level: str, event: str, message: str, /, **fields: object) -> None:
    """Like `log`, but limited to `LOG_RATE`, so that a peer cannot fill the disk."""
    key = (event, fields.get("client"))
    if not _log_buckets[key].try_acquire():
        _suppressed_counts[key] += 1
        return
    if count := _suppressed_counts.pop(key, 0):
        message += f" ({count} similar messages suppressed)"
    log(level, event, message, **fields)
