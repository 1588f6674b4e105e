"""Opens rounds and selects their clients. Everything here runs in the caller's transaction."""

import time
from collections.abc import Collection, Mapping

from fedwarden_common.formatting import format_list
from fedwarden_common.standing import ReasonCode, Standing
from fedwarden_server.defence import Defence
from fedwarden_server.engine.events import save_client_change
from fedwarden_server.engine.phases import create_round
from fedwarden_server.engine.scheduling import select_cohort
from fedwarden_server.quality.early_stopping import get_round_limit
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ClientRow, ParticipationRow, RoundRow


class RoundOpener:
    """Selects cohorts by the settings of `directory`. `defence` sets a late joiner's standing."""

    def __init__(self, directory: RunDirectory, journal: Journal, defence: Defence) -> None:
        self._directory, self._journal, self._defence = directory, journal, defence
        self._run = directory.settings.run

    def open_round(
        self, available: Collection[str], clients: Mapping[str, ClientRow]
    ) -> RoundRow | None:
        """Returns the next round, or None if it is not due or no trusted client is `available`."""
        journal = self._journal
        previous = journal.get_latest_round()
        number = previous.number + 1
        round_limit = get_round_limit(self._directory, journal)
        if not previous.model or number > round_limit or journal.notes.paused.get():
            return None
        standings = self._register_available(available, clients, number)
        if Standing.TRUSTED not in standings.values():
            return None
        cohort = select_cohort(standings, number, self._run)
        round_ = create_round(number, previous.model, time.time())
        journal.rounds.put(round_)
        journal.participations.put(*(ParticipationRow(round=number, client=n) for n in cohort))
        message = f"round {number} selects {format_list(cohort)}"
        journal.record_event("debug", "round.opened", message, round=number)
        return round_

    def expand_cohort(self, available: Collection[str], clients: Mapping[str, ClientRow]) -> None:
        """Adds to the latest round every `available` client that is not disconnected."""
        participations, number = (
            self._journal.participations,
            self._journal.get_latest_round().number,
        )
        selected = {row.client for row in participations.get_by_round(number)}
        for name, standing in self._register_available(available, clients, number).items():
            if name not in selected and standing is not Standing.DISCONNECTED:
                participations.put(ParticipationRow(round=number, client=name, drawn=False))

    def _register_available(
        self, available: Collection[str], clients: Mapping[str, ClientRow], round_number: int
    ) -> dict[str, Standing]:
        """Stores who is `available` and each newcomer's first standing. Returns all standings."""
        standings, newcomer_standing = {}, self._defence.policy.newcomer_standing
        for name in sorted(available):
            client = before = clients[name]
            if client.first_round is None:
                client = client.replace(first_round=round_number)
                if round_number > 1 and newcomer_standing is not Standing.TRUSTED:
                    client = client.replace(
                        policy_standing=newcomer_standing,
                        policy_ground=ReasonCode.NEWCOMER,
                        policy_reason="it joined after the first round",
                    )
                save_client_change(
                    self._journal, before, client, round_number, client.policy_reason
                )
            standings[name] = client.standing
        # A restarted coordinator waits for all of these, including those that were not selected.
        if list(standings) != self._journal.notes.available_clients.get():
            self._journal.notes.available_clients.set(list(standings))
        return standings
