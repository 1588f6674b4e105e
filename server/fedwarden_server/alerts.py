"""Conditions that need an operator. The log, `status`, dashboard and metrics all report them."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from fedwarden_common.formatting import format_list
from fedwarden_common.metrics import format_metric_value, get_metric_label
from fedwarden_server.quality.degradation import compute_degradation
from fedwarden_server.quality.ranking import find_best_round
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import (
    ParticipationRow,
    get_sample_counts,
)

# A degradation is reported after two rounds, or at once if it is this multiple of the tolerance.
SUDDEN_DEGRADATION = 3
MAX_COMPARED_ROUNDS = 50
MAX_WEIGHT_SHORTFALL = 0.2  # between clients' fraction of the claimed examples and of the weight
RESERVE_BYTES = 500_000_000
RESERVE_ROUNDS = 3
AUTHORITY_WARNING_SECONDS = 90 * 86400

ALERT_EVENTS = (
    "model.declining",
    "update.unchanged",
    "update.weight_limited",
    "round.no_quorum",
    "analysis.behind",
    "certificate.expiring",
    "disk.filling",
)


class Alert(NamedTuple):
    """A condition that currently applies. `event` is one of `ALERT_EVENTS`."""

    event: str
    message: str


def get_training_alerts(directory: RunDirectory, journal: Journal) -> list[Alert]:
    """Returns the alerts that follow from the newest finished rounds."""
    round_number = journal.rounds.get_latest_done().number
    accepted = journal.participations.get_accepted(round_number)
    alerts = (
        check_model_quality(directory, journal),
        _check_unchanged_updates(accepted),
        _check_limited_weights(
            [update for update in accepted if update.cleared], directory.settings
        ),
    )
    return [alert for alert in alerts if alert]


def _check_unchanged_updates(accepted: Sequence[ParticipationRow]) -> Alert | None:
    if not (names := [u.client for u in accepted if u.norm == 0 and u.was_trusted]):
        return None
    return Alert(
        "update.unchanged",
        f"{format_list(names)} sent the parameters back unchanged. Check that each client's loop "
        "trains in every round, and that its optimizer holds the parameters of the same model.",
    )


def _check_limited_weights(used: Sequence[ParticipationRow], settings: Settings) -> Alert | None:
    if not used:
        return None
    counts = get_sample_counts(used, settings.defence.sample_counts)
    names = counts.get_limited_clients()
    claimed = sum(counts.claims[name] for name in names) / sum(counts.claims.values())
    weights = counts.get_weights()
    weight = sum(weights[name] for name in names)
    if claimed - weight < MAX_WEIGHT_SHORTFALL:
        return None
    return Alert(
        "update.weight_limited",
        f"the claims of {format_list(names)} are {claimed:.0%} of all examples, but unconfirmed "
        f"claims are limited, and give {weight:.0%} of the weight. If they are true, list them in "
        "defence.sample_counts and restart the coordinator: the model then converges faster.",
    )


def check_model_quality(directory: RunDirectory, journal: Journal) -> Alert | None:
    """Returns an alert if the primary metric is far worse than in the best recent round."""
    spec, rounds = directory.primary_metric, journal.rounds.get_recent_done(2)
    newest, rollback = rounds[-1], journal.rounds.find_latest_rollback()
    first = newest.number - MAX_COMPARED_ROUNDS + 1
    if rollback and rollback.number >= first:
        first = rollback.restored_from or 0  # the operator has chosen it over the earlier rounds
    best = find_best_round(directory, journal, first=first)
    if best is None or newest.restored_from is not None:
        return None
    values = [round_.metrics.get(spec.name) for round_ in rounds]
    best_value = best.metrics[spec.name]
    previous, current = (compute_degradation(spec, best_value, value) for value in values)
    if min(previous, current) < 1 and current < SUDDEN_DEGRADATION:
        return None
    before, after = (format_metric_value(spec.name, value) for value in (best_value, values[-1]))
    return Alert(
        "model.declining",
        f"{get_metric_label(spec.name)} {'fell' if spec.higher_is_better else 'rose'} from "
        f"{before} in round {best.number} to {after} in round {newest.number}. `fedwarden status` "
        f"ranks the clients, and `fedwarden rollback {best.number}` goes back.",
    )


def check_disk_space(free_bytes: int, model_bytes: int, client_count: int) -> Alert | None:
    """Returns an alert if `free_bytes` is below the reserve plus the writes of a few rounds."""
    round_bytes = model_bytes * (client_count + 2)
    if free_bytes >= RESERVE_BYTES + RESERVE_ROUNDS * round_bytes:
        return None
    return Alert(
        "disk.filling",
        f"the disk has {free_bytes / 1e6:,.0f} MB free, and a round writes "
        f"{round_bytes / 1e6:,.1f} MB. Free some space, or lower run.keep_updates and "
        "run.keep_models.",
    )


def check_certificate_expiry(
    expiries: Mapping[str, float], lifetime: float, authority_expiry: float, now: float
) -> Alert | None:
    """Returns an alert if the authority or a certificate in `expiries` (Unix times) expires soon.

    A client renews with two thirds of `lifetime` left, so a quarter means that it cannot renew.
    """
    if authority_expiry - now < AUTHORITY_WARNING_SECONDS:
        message = (
            f"the run's certificate authority expires on {_format_time(authority_expiry)}. "
            "Before then, export the model, and run "
            "`fedwarden init -d NEW_DIR --model MODEL --weights FILE`."
        )
    elif names := sorted(name for name, expiry in expiries.items() if expiry - now < lifetime / 4):
        first_expiry = min(expiries[name] for name in names)
        message = (
            f"no certificate was renewed for {format_list(names)}, and the first "
            f"{'expires' if first_expiry > now else 'expired'} on {_format_time(first_expiry)}. "
            "Connect them before that, `fedwarden invite NAME` them again after it, or "
            "`fedwarden revoke NAME` them."
        )
    else:
        return None
    return Alert("certificate.expiring", message)


def _format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).astimezone().strftime("%Y-%m-%d %H:%M %Z")
