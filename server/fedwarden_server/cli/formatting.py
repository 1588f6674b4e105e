"""Formats the results of `status` and `explain` as lines of text."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedwarden_common.formatting import (
    add_directory_option,
    format_duration,
    format_list,
    format_ranges,
)
from fedwarden_common.log import escape_control_characters
from fedwarden_common.metrics import format_headline, format_metric, list_headline_metrics
from fedwarden_common.standing import Standing
from fedwarden_server.cli.site_formatting import (
    format_client_metrics,
    format_privacy_spends,
    format_site_summaries,
)
from fedwarden_server.cli.tables import format_table
from fedwarden_server.queries.results import (
    ClientHistory,
    ClientRound,
    ClientStanding,
    ClientStatus,
    FindingDetails,
    RunStatus,
)

MAX_CLIENT_ROWS = 25
MAX_SIGNAL_ROWS = 4
MAX_CLASS_ROWS = 5  # the classes whose accuracy is furthest below the peers' median
_STANDING_ORDER = (Standing.BANNED, Standing.DISCONNECTED, Standing.SUSPECT, Standing.TRUSTED)


def format_status(status: RunStatus, root: Path, *, show_all: bool) -> Iterator[str]:
    """Yields the lines of `fedwarden status`, whose suggested commands name `root`.

    Lists at most `MAX_CLIENT_ROWS` clients unless `show_all` is set.
    """
    clients = status.clients
    summary = [
        ("Round", f"{status.round} of {status.planned_round_count}, {_format_run_state(status)}"),
        *_format_model_rows(status),
        ("Defence", status.defence),
        ("Clients", _format_client_counts(status) if clients else "none: `fedwarden invite NAME`"),
        *(("Warning", alert.message) for alert in status.alerts),
    ]
    yield from format_table([(label, add_directory_option(text, root)) for label, text in summary])
    if not clients:
        return
    listed_clients = sorted(clients, key=_get_sort_key)[: None if show_all else MAX_CLIENT_ROWS]
    yield ""
    yield from format_table(
        [_format_client_row(client, status.is_running) for client in listed_clients],
        ("CLIENT", "STANDING", "LINK", "SCORE", "LIMIT", "REASON"),
    )
    if omitted_count := len(clients) - len(listed_clients):
        yield f"and {omitted_count} more: --all lists them"
    yield from format_site_summaries(status, None if show_all else MAX_CLIENT_ROWS)
    yield from format_privacy_spends(status, None if show_all else MAX_CLIENT_ROWS)
    if listed_clients[0].standing is not Standing.TRUSTED:
        name = escape_control_characters(listed_clients[0].name)
        yield add_directory_option(f"\n`fedwarden explain {name}` shows the evidence.", root)


def _format_client_counts(status: RunStatus) -> str:
    counts = [*status.standing_counts.items(), ("invited", status.invited_count)]
    text = ", ".join(f"{count} {label}" for label, count in counts if count)
    if status.is_running:
        text += f"; {status.connected_count} connected"
    if offline_names := [client.name for client in status.clients if client.is_offline]:
        text += f"; offline: {format_list(offline_names)}"
    return text


def _format_model_rows(status: RunStatus) -> Iterator[tuple[str, str]]:
    completed, primary, best = status.last_completed, status.primary_metric, status.best
    metrics = completed.metrics
    parts = [f"verified at round {completed.round}", format_headline(metrics, primary)]
    yield "Model", f"{status.model}: {', '.join(filter(None, parts))}"
    headline_names = list_headline_metrics(metrics, primary)
    if others := [
        format_metric(*item) for item in metrics.items() if item[0] not in headline_names
    ]:
        yield "Metrics", ", ".join(others)
    if best and best.metrics != metrics:
        headline = format_headline(best.metrics, primary)
        yield "Best", f"round {best.round}: {headline}. `fedwarden export --best` saves it."


def _get_sort_key(client: ClientStatus) -> tuple[int, bool, bool, bool, float]:
    """Sorts by standing; then overridden, offline and joined clients first; then by score ratio."""
    return (
        _STANDING_ORDER.index(client.standing),
        not client.is_overridden,
        not client.is_offline,
        client.is_invited,
        -client.score_ratio,
    )


def _format_run_state(status: RunStatus) -> str:
    if status.is_finished:
        state = "complete (stopped early)" if status.is_stopped_early else "complete"
        return f"{state}. {status.export_advice}"
    if not status.is_running:
        return f"{'paused and ' * status.is_paused}not running. `fedwarden serve` runs it."
    if not status.is_responsive:
        return "not responding: the coordinator is frozen, overloaded or still starting."
    return f"{'paused' if status.is_paused else 'running'}: {status.wait_reason}".removesuffix(": ")


def _format_client_row(client: ClientStatus, is_running: bool) -> tuple[str, ...]:
    connection = ("online" if client.is_connected else "offline") if is_running else "-"
    return (
        client.name,
        client.standing_label,
        connection if client.is_enrolled else "no key",
        _format_number(client.score),
        _format_number(client.threshold),
        _format_reason(client),
    )


def _format_reason(client: ClientStanding) -> str:
    if not client.is_overridden:
        return client.reason
    if not client.override_until:
        return f"by an operator: {client.reason}"
    remaining = format_duration(max(0, round(client.override_until - time.time())))
    return f"by an operator, {remaining} more: {client.reason}"


def _format_ban_time(client: ClientStanding) -> str:
    if client.ban_time is None:
        return ""
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(client.ban_time))
    return timestamp if client.ban_round is None else f"round {client.ban_round}, {timestamp}"


def format_client_history(history: ClientHistory, root: Path) -> Iterator[str]:
    """Yields the lines of `fedwarden explain`, whose suggested commands name `root`."""
    summary = [
        ("Client", history.name),
        ("Standing", history.standing_label),
        ("Since", _format_ban_time(history)),
        ("Why", _format_reason(history)),
    ]
    if history.evidence is not None and history.ban_threshold:
        summary.append(("Evidence", f"{history.evidence:.3g}, ban at {history.ban_threshold:.3g}"))
    if rounds := history.retracted_rounds:
        summary.append(("Retracted", f"its updates of round {format_list(format_ranges(rounds))}"))
    if rounds := history.reinstated_rounds:
        updates = f"its retracted updates of round {format_list(format_ranges(rounds))}"
        summary.append(("Reinstated", f"a rollback put {updates} back into the model"))
    summary.append(("Next", add_directory_option(history.recovery_condition, root)))
    yield from format_table([(label, text) for label, text in summary if text])
    yield ""
    if history.rounds:
        scores = ("SCORE", "LIMIT", "PEERS' MEDIAN", "PEERS' TOP")
        header = ("ROUND", "STANDING", "UPDATE", "WEIGHT", *scores, "OUTCOME", "FINDING")
        yield from format_table([_format_round_row(row) for row in history.rounds], header)
    else:
        yield "No round has selected it yet."
    if history.default_finding:
        yield from _format_finding(history.default_finding, history.classes or ())
    yield from format_client_metrics(history)
    if history.recent_events:
        yield ""
        yield from format_table(
            [(_format_number(event.round, "d"), event.message) for event in history.recent_events],
            ("ROUND", "EVENT"),
        )


def _format_round_row(row: ClientRound) -> tuple[str, ...]:
    peer_scores = (row.peers.median, row.peers.highest) if row.peers else (None, None)
    return (
        str(row.round),
        row.standing or "-",
        row.update_status,
        *map(_format_number, (row.weight, row.score, row.threshold, *peer_scores)),
        row.outcome or "-",
        row.reason,
    )


def _format_finding(finding: FindingDetails, classes: Sequence[str]) -> Iterator[str]:
    if finding.signals:
        signals = sorted(finding.signals.items(), key=lambda signal: -signal[1])
        yield ""
        yield from format_table(
            [(name, _format_number(value)) for name, value in signals[:MAX_SIGNAL_ROWS]],
            (f"SIGNAL IN ROUND {finding.round}", "STRENGTH"),
        )
    accuracies = [
        (name, accuracy, peer_accuracy)
        for name, accuracy, peer_accuracy in zip(
            classes, finding.class_accuracy or (), finding.peer_accuracy or (), strict=False
        )
        if accuracy is not None and peer_accuracy is not None
    ]
    if accuracies:
        accuracies.sort(key=lambda row: row[1] - row[2])
        yield ""
        yield from format_table(
            [
                (name, f"{accuracy:.0%}", f"{peer_accuracy:.0%}")
                for name, accuracy, peer_accuracy in accuracies[:MAX_CLASS_ROWS]
            ],
            (f"CLASS IN ROUND {finding.round}", "ACCURACY", "PEERS' MEDIAN"),
        )


def _format_number(value: float | None, format_spec: str = ".3g") -> str:
    return "-" if value is None else format(value, format_spec)
