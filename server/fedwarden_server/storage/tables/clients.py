"""Queries on identities and their invitations."""

from fedwarden_server.storage.database import SqlTable
from fedwarden_server.storage.rows import ClientRow, InvitationRow


class ClientTable(SqlTable[ClientRow]):
    """Clients and operators, sorted by name."""

    def find(self, name: str) -> ClientRow | None:
        """Returns the identity with exactly this `name`, or None."""
        return self.select_first("name = ?", name)

    def find_ignoring_case(self, name: str) -> ClientRow | None:
        """Returns the identity whose name equals `name` except for case, or None."""
        return self.select_first("name = ? COLLATE NOCASE", name)

    def get_expired_overrides(self, now: float) -> list[ClientRow]:
        """Returns the clients whose operator override has expired at Unix time `now`."""
        return self.select("override_until <= ?", now)

    def get_expired_standings(self, round_number: int) -> list[ClientRow]:
        """Returns the clients whose policy standing ends with round `round_number` or earlier."""
        return self.select("policy_until_round <= ?", round_number)


class InvitationTable(SqlTable[InvitationRow]):
    """Invitations, at most one for each name."""

    def find_by_secret_hash(self, secret_hash: str) -> InvitationRow | None:
        """Returns the invitation with this `secret_hash`, or None."""
        return self.select_first("secret_hash = ?", secret_hash)

    def find_unexpired(self, name: str, now: float) -> InvitationRow | None:
        """Returns the invitation for `name` if it is still valid at Unix time `now`."""
        return self.select_first("name = ? AND expires_at > ?", name, now)

    def get_pending_expiries(self) -> dict[str, float]:
        """Returns the expiry (Unix time) of the unredeemed token of each client without a key."""
        return dict(
            self._database.execute(
                "SELECT name, expires_at FROM invitations i JOIN clients c USING (name) "
                "WHERE i.key_id IS NULL AND c.key_id IS NULL AND c.role = 'client' ORDER BY name"
            )
        )

    def delete_by_name(self, name: str) -> None:
        """Deletes the invitation for `name`, if there is one."""
        self._delete_rows("name = ?", name)
