"""An operator's actions. Each is recorded in the journal with its author."""

import time
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from fedwarden_common.errors import ConfigurationError, RunStateError
from fedwarden_common.formatting import format_duration, format_list
from fedwarden_common.standing import Standing
from fedwarden_server.engine.events import save_client_change
from fedwarden_server.engine.rollback import roll_back_rounds
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.integrity import verify_file
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ClientRow, RoundRow

Verb = Literal["ban", "unban", "vouch", "release", "revoke", "pause", "resume", "rollback"]
MAX_REASON_LENGTH = 1000


class Action(BaseModel):
    """An operator's request. `seconds` limits an override, and `round` is a rollback's target."""

    model_config = ConfigDict(defer_build=True)

    verb: Verb
    client: str | None = None
    reason: str = ""
    seconds: float | None = Field(None, gt=0, allow_inf_nan=False)
    round: int | None = None


def apply_action(directory: RunDirectory, journal: Journal, action: Action, by: str) -> str:
    """Commits `action` on behalf of operator `by`, and returns a description of its effect.

    The caller holds the lock of `directory`. Raises `ConfigurationError` for an invalid argument,
    and `RunStateError` or `StorageError` if the run's state does not allow the action.
    """
    if len(action.reason) > MAX_REASON_LENGTH:
        raise ConfigurationError(
            f"the reason is too long. Keep it to {MAX_REASON_LENGTH} characters."
        )
    with journal.transaction():
        round_number = journal.get_latest_round().number
        if action.verb == "rollback":
            if action.round is None:
                raise ConfigurationError("name the round to go back to.")
            message = _apply_rollback(directory, journal, action.round)
        elif action.verb in ("pause", "resume"):
            journal.notes.paused.set(action.verb == "pause")
            message = "no further round will open" if action.verb == "pause" else "rounds resume"
        else:
            message = _apply_client_action(journal, action, round_number, by)
        journal.record_event(
            "info",
            f"operator.{action.verb}",
            f"{by}: {message}" + (f" ({action.reason})" if action.reason else ""),
            round=round_number,
            client=action.client,
            by=by,
            reason=action.reason,
            seconds=action.seconds,
        )
    return message


def get_retained_round(
    directory: RunDirectory, journal: Journal, round_number: int
) -> tuple[RoundRow, str]:
    """Returns round `round_number` and the digest of its verified model.

    Raises `RunStateError` if that model is not built or pruned, `StorageError` if it is corrupted.
    """
    round_ = journal.rounds.find(round_number)
    if round_ is None or round_.vetted is None:
        latest_number = journal.get_latest_verified_round().number
        raise RunStateError(
            f"round {round_number} has no verified model. The newest is round {latest_number}."
        )
    if not directory.get_model_path(round_.vetted).exists():
        raise RunStateError(
            f"the model of round {round_number} is no longer kept. Choose a later round, and raise "
            "run.keep_models to keep more."
        )
    verify_file(directory.get_model_path(round_.vetted), round_.vetted)
    return round_, round_.vetted


def get_retraction_warning(directory: RunDirectory, journal: Journal, round_number: int) -> str:
    """Returns a warning if a later ban retracted updates in that round's model, else nothing."""
    retracted = journal.participations.get_retracted_later(
        round_number - directory.settings.run.keep_updates, round_number
    )
    if not retracted:
        return ""
    names = format_list(sorted({update.client for update in retracted}))
    return (
        f"The model of round {round_number} holds updates of {names} that were retracted later; "
        f"that of round {retracted[0].round - 1} does not"
    )


def expire_overrides(journal: Journal, now: float) -> None:
    """Removes the operators' overrides that have expired at Unix time `now`."""
    with journal.transaction():
        round_number = journal.get_latest_round().number
        for client in journal.clients.get_expired_overrides(now):
            after = _remove_override(client)
            message = f"the override for {client.name} has expired; the policy applies again"
            journal.record_event(
                "info", "operator.expired", message, round=round_number, client=client.name
            )
            save_client_change(
                journal, client, after, round_number, "the operator's override has expired"
            )


def _remove_override(client: ClientRow) -> ClientRow:
    return client.replace(override=None, override_reason="", override_until=None)


def _apply_client_action(journal: Journal, action: Action, round_number: int, by: str) -> str:
    before = journal.get_client(action.client or "")
    name, reason = before.name, action.reason or f"decided by {by}"
    expires_at = action.seconds and time.time() + action.seconds
    duration = (
        f"for {format_duration(action.seconds)}"
        if action.seconds
        else "until an operator lifts that"
    )

    def set_override(client: ClientRow, standing: Standing) -> ClientRow:
        return client.replace(override=standing, override_reason=reason, override_until=expires_at)

    if action.verb == "revoke":
        journal.invitations.delete_by_name(name)
        after, message = before.replace(key_id=None, revoked=True), f"the key of {name} is revoked"
    elif before.role == "operator":
        raise ConfigurationError(f"{name} is an operator, and has no standing. Use `revoke`.")
    elif action.verb == "ban":
        # A banned client gets the model, so a ban must not loosen a disconnection.
        is_disconnected = (before.override or before.policy_standing) is Standing.DISCONNECTED
        standing = Standing.DISCONNECTED if is_disconnected else Standing.BANNED
        after, message = set_override(before, standing), f"{name} is {standing} {duration}"
    elif before.revoked:
        raise RunStateError(f"the key of {name} is revoked. Invite it again first.")
    elif action.verb == "release":
        after = _remove_override(before)
        message = f"{name} is back under the policy, which holds it {after.standing}"
    elif action.verb == "vouch" or expires_at:
        after = before.with_clean_record() if action.verb == "unban" else before
        after, message = set_override(after, Standing.TRUSTED), f"{name} is trusted {duration}"
    else:
        after = _remove_override(before).with_clean_record()
        message = f"{name} is trusted with a clean record; the policy judges it afresh"
    save_client_change(journal, before, after, round_number, reason, by)
    return message


def _apply_rollback(directory: RunDirectory, journal: Journal, round_number: int) -> str:
    source, _ = get_retained_round(directory, journal, round_number)
    numbers = " and ".join(map(str, roll_back_rounds(directory, journal, source)))
    message = f"round {numbers} now ends on the model of round {round_number}, and uses no updates"
    return ". ".join(
        filter(None, [message, get_retraction_warning(directory, journal, round_number)])
    )
