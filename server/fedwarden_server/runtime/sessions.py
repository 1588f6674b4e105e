"""Tracks, in memory only, which clients are connected and which are likely to reconnect."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from fedwarden_common.log import log

# A restart replaces a session once. Two machines that share a key replace it repeatedly.
CLONE_REPLACEMENT_COUNT = 3
CLONE_WINDOW_SECONDS = 120


@dataclass(eq=False)
class Session:
    """One control stream. `instance` identifies the client's process."""

    client: str
    instance: str
    change_event: asyncio.Event = field(default_factory=asyncio.Event)
    replaced: bool = False


class SessionRegistry:
    """The clients' sessions. A client has `reconnect_seconds` to return; `now` is monotonic."""

    def __init__(self, reconnect_seconds: float) -> None:
        self._reconnect_seconds = reconnect_seconds
        self.by_client: dict[str, Session] = {}
        self.last_new_client_at = 0.0
        self.downloaded_digests: dict[str, str] = {}  # of each client's last download
        self.departed: set[str] = set()  # clients that called Leave
        self._last_seen_at: dict[str, float] = {}
        self._instances: dict[str, str] = {}
        self._unresponsive: set[str] = set()  # missed a round, with no response or restart since
        self._replacement_times: dict[str, list[float]] = {}

    def expect_reconnects(self, clients: Iterable[str], now: float) -> None:
        """Treats `clients` as if they had disconnected at `now`, for a coordinator restart."""
        self._last_seen_at.update(dict.fromkeys(clients, now))

    def open_session(self, client: str, instance: str, now: float) -> Session:
        """Returns a new session of `client`, which replaces its previous one."""
        if previous := self.by_client.get(client):
            previous.replaced = True
            previous.change_event.set()
            if previous.instance != instance and client not in self.departed:
                self._record_replacement(client, now)
        if client not in self._instances:
            self.last_new_client_at = now
        if self._instances.get(client) != instance:
            self._instances[client] = instance
            self.record_activity(client)
        self.departed.discard(client)
        self.by_client[client] = Session(client, instance)
        return self.by_client[client]

    def close_session(self, session: Session, now: float) -> None:
        """Removes `session`. The cause may be a network failure, so its client may reconnect."""
        if not session.replaced:
            del self.by_client[session.client]
            self._last_seen_at[session.client] = now

    def notify_sessions(self, client: str | None) -> None:
        """Wakes the control stream of `client`, or all of them if `client` is None."""
        if client is None:
            for session in self.by_client.values():
                session.change_event.set()
        elif client in self.by_client:
            self.by_client[client].change_event.set()

    def record_download(self, client: str, digest: str, now: float) -> bool:
        """Records download progress. Returns whether the last download of `client` was `digest`."""
        is_retry = self.downloaded_digests.get(client) == digest
        self.downloaded_digests[client], self._last_seen_at[client] = digest, now
        return is_retry

    def record_activity(self, client: str) -> None:
        """Records that `client` responded to a round, or restarted."""
        self._unresponsive.discard(client)
        if client in self.by_client:
            self.departed.discard(client)  # the Leave call came from its previous process

    def record_missed_round(self, clients: Iterable[str]) -> None:
        """Marks `clients` as unresponsive until their next activity."""
        self._unresponsive.update(clients)

    def is_reachable(self, client: str, now: float) -> bool:
        """Returns whether `client` is connected, or is within its time to reconnect."""
        if client in self.departed:
            return False
        last_seen_at = self._last_seen_at.get(client, float("-inf"))
        return now < last_seen_at + self._reconnect_seconds or client in self.by_client

    def is_absent(self, client: str, now: float) -> bool:
        """Returns whether `client` is unresponsive or unreachable. No round waits for it."""
        return client in self._unresponsive or not self.is_reachable(client, now)

    def get_available_clients(self, now: float) -> set[str]:
        """Returns the names of the clients that a round may select."""
        offline = self._last_seen_at.keys() - self.by_client.keys()
        return self.by_client.keys() | {name for name in offline if not self.is_absent(name, now)}

    def _record_replacement(self, client: str, now: float) -> None:
        window_start = now - CLONE_WINDOW_SECONDS
        recent = [t for t in self._replacement_times.get(client, []) if t > window_start]
        self._replacement_times[client] = [*recent[-CLONE_REPLACEMENT_COUNT:], now]
        if len(recent) + 1 == CLONE_REPLACEMENT_COUNT:
            log(
                "warning",
                "client.cloned",
                f"two machines keep replacing each other's connection as {client}, as when a disk "
                "image is cloned after enrolment. Invite each machine under its own name.",
                client=client,
            )
