"""The clients' standings as an operator sees them, in `status`, `explain` and the dashboard."""

from collections.abc import Iterable

from fedwarden_common.standing import EXCLUDED_STANDINGS, Standing
from fedwarden_server.queries.results import ClientStanding
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ClientRow


def get_client_standings(journal: Journal, clients: Iterable[ClientRow]) -> list[ClientStanding]:
    """Returns the standing of each of `clients`, with its ban and its retractions."""
    retractions, bans = journal.reports.get_retractions(), journal.reports.get_latest_bans()

    def create_standing(client: ClientRow) -> ClientStanding:
        ban = bans.get(client.name) if client.standing in EXCLUDED_STANDINGS else None
        ban_round, ban_time = ban or (None, None)
        return ClientStanding(
            name=client.name,
            standing=client.standing,
            reason=client.reason,
            is_enrolled=client.key_id is not None,
            is_overridden=bool(client.override or client.revoked),
            override_until=client.override_until,
            recovery_condition=_format_recovery_condition(client),
            evidence=client.policy_memory.get("evidence"),
            ban_threshold=client.policy_memory.get("ban_at"),
            is_invited=client.standing is Standing.TRUSTED and not client.has_joined,
            ban_round=ban_round,
            ban_time=ban_time,
            retracted_rounds=retractions.get((client.name, "retracted"), []),
            reinstated_rounds=retractions.get((client.name, "reinstated"), []),
        )

    return list(map(create_standing, clients))


def _format_recovery_condition(client: ClientRow) -> str:
    name = client.name
    if client.revoked:
        return f"`fedwarden invite {name}` lets it join with a new key."
    if client.override:
        effect = f"hands it back to the policy, which holds it {client.policy_standing}"
        unban_hint = f" `fedwarden unban {name}` also clears its record."
        is_excluded = client.standing in EXCLUDED_STANDINGS
        return f"`fedwarden release {name}` {effect}.{unban_hint if is_excluded else ''}"
    if client.standing is Standing.TRUSTED:
        return ""
    condition = f"What restores trust: {client.policy_outlook}. " if client.policy_outlook else ""
    return (
        f"{condition}`fedwarden unban {name}` clears its record now, and `fedwarden vouch {name}` "
        "trusts it whatever is found."
    )
