"""One client's findings, compared with those of its peers."""

from collections.abc import Iterable
from statistics import median

from fedwarden_server.queries.results import ClientHistory, ClientRound, FindingDetails, PeerScores
from fedwarden_server.queries.round_matrix import get_displayed_detector
from fedwarden_server.queries.site_metrics import get_client_evaluations, get_client_training
from fedwarden_server.queries.standings import get_client_standings
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal import Journal
from fedwarden_server.storage.rows import ClientRow, FindingRow

_MAX_PEER_COUNT = 31  # enough for a median of each class's accuracy
_MAX_EVENT_COUNT = 10


def get_client_history(
    directory: RunDirectory, journal: Journal, client: ClientRow, last_round: int, round_count: int
) -> ClientHistory:
    """Returns the history of `client` over its last `round_count` rounds up to `last_round`."""
    detector, name = get_displayed_detector(directory.settings), client.name
    rounds = [
        ClientRound(
            round=record.round,
            standing=record.standing,
            update_status=record.fate,
            retracted_in=record.retracted_in,
            score=record.score,
            threshold=record.threshold,
            is_flagged=bool(record.flagged),
            reason=record.reason,
            peers=_get_peer_scores(journal, detector, record.round, name),
            weight=record.weight,
            sample_weight=record.sample_weight,
            outcome=record.outcome,
        )
        for record in journal.reports.get_client_rounds(name, detector, last_round, round_count)
    ]
    finding = journal.findings.find_latest(name, detector, last_round, flagged_only=True)
    finding = finding or journal.findings.find_latest(name, detector, last_round)
    return ClientHistory(
        **vars(get_client_standings(journal, [client])[0]),
        detector=detector,
        rounds=rounds,
        classes=directory.manifest.contract.classes,
        default_finding=get_finding_details(journal, [finding])[0] if finding else None,
        recent_events=journal.events.get_client_history(name, _MAX_EVENT_COUNT),
        evaluations=get_client_evaluations(journal, client, last_round, round_count),
        training=get_client_training(journal, client, last_round, round_count),
    )


def get_finding_details(journal: Journal, findings: Iterable[FindingRow]) -> list[FindingDetails]:
    """Returns the details of each of `findings`, which all come from one detector."""
    peer_accuracy_by_round: dict[int, list[float | None]] = {}
    details = []
    for finding in findings:
        accuracy = finding.details.get("class_accuracy")
        if accuracy and finding.round not in peer_accuracy_by_round:
            peer_accuracy_by_round[finding.round] = _get_peer_accuracy(journal, finding)
        weight, sample_weight = journal.reports.get_weights(finding.client, finding.round)
        details.append(
            FindingDetails(
                is_flagged=finding.flagged,
                threshold=finding.threshold,
                reason=finding.reason,
                round=finding.round,
                client=finding.client,
                signals=finding.details.get("signals"),
                class_accuracy=accuracy,
                peer_accuracy=peer_accuracy_by_round[finding.round] if accuracy else None,
                weight=weight,
                sample_weight=sample_weight,
            )
        )
    return details


def _get_peer_scores(
    journal: Journal, detector: str, round_number: int, name: str
) -> PeerScores | None:
    scores = journal.findings.get_peer_scores(round_number, detector, name)
    return PeerScores(median=median(scores), highest=max(scores)) if scores else None


def _get_peer_accuracy(journal: Journal, finding: FindingRow) -> list[float | None]:
    by_peer = journal.findings.get_class_accuracies(
        finding.round, finding.detector, _MAX_PEER_COUNT
    )
    by_class = (
        [accuracy for accuracy in accuracies if accuracy is not None]
        for accuracies in zip(*by_peer, strict=True)
    )
    return [median(accuracies) if accuracies else None for accuracies in by_class]
