"""Reads the control stream in the background, so that a ban is received during training."""

import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path

from fedwarden_client.connection import Connection, ConnectionClosedError, RetryableError
from fedwarden_client.transfers import TransferManager
from fedwarden_common.capabilities import CAPABILITIES
from fedwarden_common.log import log
from fedwarden_common.proto_conversion import decode_standing
from fedwarden_common.standing import ReasonCode, Standing
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub

FINAL_RECONNECT_SECONDS = 30  # after the run has finished, the coordinator may have exited

_CONSEQUENCES = {
    Standing.TRUSTED: "its updates are aggregated",
    Standing.SUSPECT: "each update is aggregated only after analysis approves it",
    Standing.BANNED: "its updates are excluded from aggregation, but still analysed",
    Standing.DISCONNECTED: "it gets no model",
}
_REASONS = {
    ReasonCode.NEWCOMER: "it joined after the first round",
    ReasonCode.VALIDATION: "its model performed poorly on the coordinator's validation data",
    ReasonCode.GEOMETRY: "its updates are outliers in norm or direction",
    ReasonCode.UNANALYSABLE: "its model could not be analysed",
    ReasonCode.OPERATOR: "an operator decided so",
}


def _get_offer_key(offer: pb.Evaluation) -> tuple[int, str]:
    return offer.round, offer.model.digest


class ControlStream:
    """Tracks the latest directive on `connection`, and downloads the final model.

    It leaves the run when that finishes. With `will_evaluate`, it waits for `end_evaluations`.
    """

    def __init__(
        self, connection: Connection, transfers: TransferManager, will_evaluate: bool
    ) -> None:
        self._connection, self._transfers = connection, transfers
        self._hello = pb.Hello(instance=secrets.token_hex(8), capabilities=CAPABILITIES)
        self.will_evaluate = will_evaluate
        self._taken_offers: set[tuple[int, str]] = set()  # by round and digest
        self._connected_at = 0.0  # when the stream was last known to be open
        self._condition = threading.Condition()
        self._directive: pb.Directive | None = None
        self._error: Exception | None = None
        self._standing: Standing | None = None
        self._responded_rounds: dict[str, int] = {}  # the latest, by coordinator instance
        self.final_model: Path | None = None
        self._thread = threading.Thread(
            target=self._run_stream, name="fedwarden-control", daemon=True
        )
        self._thread.start()

    def _wait_for_directive(self, predicate: Callable[[pb.Directive], bool]) -> pb.Directive:
        """Blocks until the current directive satisfies `predicate` or finishes the run."""
        with self._condition:
            while True:
                directive = self._directive
                if directive and directive.finished:
                    return directive
                if self._error:
                    raise self._error
                if directive and predicate(directive):
                    return directive
                self._condition.wait()

    def wait_for_work(self) -> pb.Assignment | pb.Evaluation | None:
        """Returns the next assignment or evaluation, each once, or None if the run has finished.

        A restored coordinator reuses round numbers, so they are compared only within one
        coordinator instance. Raises the error that ended the stream, if any.
        """
        directive = self._wait_for_directive(
            lambda d: self._has_new_assignment(d) or self._find_new_offer(d) is not None
        )
        if offer := self._find_new_offer(directive):
            self._taken_offers &= set(map(_get_offer_key, directive.evaluations))
            self._taken_offers.add(_get_offer_key(offer))
            return offer
        self.mark_responded(directive.coordinator_instance, directive.assignment.round)
        return None if directive.finished else directive.assignment

    @property
    def is_finished(self) -> bool:
        """Whether the run has finished, and any final model is downloaded."""
        directive = self._directive
        return bool(directive and directive.finished)

    @property
    def final_offer(self) -> pb.Evaluation | None:
        """The offer to evaluate the final model, or None if there is none."""
        directive = self._directive
        has_offer = directive and directive.HasField("final_evaluation")
        return directive.final_evaluation if directive and has_offer else None

    def end_evaluations(self) -> None:
        """Leaves the run if it has finished, and otherwise lets the stream leave when it does."""
        with self._condition:
            self.will_evaluate, is_finished = False, self.is_finished
        if is_finished:
            self._leave_run()

    def _leave_run(self) -> None:
        self._connection.send_leave()
        self._connection.stopped.set()

    def _has_new_assignment(self, directive: pb.Directive) -> bool:
        responded_round = self._responded_rounds.get(directive.coordinator_instance, 0)
        return directive.assignment.round > responded_round

    def _find_new_offer(self, directive: pb.Directive) -> pb.Evaluation | None:
        if not self.will_evaluate:
            return None
        deferred_digest = ""
        if self._has_new_assignment(directive):
            if not self._responded_rounds:
                return None  # a restarted client may have an upload to resume
            deferred_digest = directive.assignment.model.digest  # it is evaluated after the upload
        excluded = self._taken_offers | {_get_offer_key(directive.final_evaluation)}
        for offer in directive.evaluations:
            if _get_offer_key(offer) not in excluded and offer.model.digest != deferred_digest:
                return offer
        return None

    def mark_responded(self, coordinator_instance: str, round_number: int) -> None:
        """Ignores later assignments of `coordinator_instance` up to `round_number`."""
        previous = self._responded_rounds.get(coordinator_instance, 0)
        self._responded_rounds[coordinator_instance] = max(previous, round_number)

    @property
    def standing(self) -> Standing:
        """The client's standing. The first read blocks until a directive arrives."""
        if self._standing is None:
            self._wait_for_directive(lambda _: True)
        assert self._standing
        return self._standing

    def join_thread(self) -> None:
        """Waits for the background thread, which exits when the connection is closed."""
        self._thread.join()

    def _run_stream(self) -> None:
        try:
            self._connection.call_with_retry(self._read_directives)
        except Exception as error:
            with self._condition:
                is_closed = isinstance(error, ConnectionClosedError)
                self._error = RuntimeError("the connection is closed") if is_closed else error
                self._condition.notify_all()

    def _read_directives(self, stub: FederationStub) -> None:
        """Returns when the run finishes. Raises `RetryableError` if the stream ends earlier."""
        if self.is_finished and time.monotonic() > self._connected_at + FINAL_RECONNECT_SECONDS:
            self._connection.stopped.set()
            return
        stream, is_connected = stub.Watch(self._hello), False
        try:
            for directive in stream:
                is_connected = True
                self._connection.record_success()
                if self.is_finished:  # that is final, even if a restart has extended the run
                    continue
                self._update_standing(*decode_standing(directive))
                # Downloaded on this thread, because the coordinator does not wait for training.
                if directive.HasField("final_model"):
                    self.final_model = self._transfers.download(directive.final_model, "final")
                    if not self.final_model:
                        continue
                with self._condition:
                    # An open stream keeps the coordinator waiting for the final evaluation.
                    if is_leaving := directive.finished and not self.will_evaluate:
                        self._leave_run()
                    self._directive = directive
                    self._connection.is_run_finished = directive.finished
                    self._condition.notify_all()
                if is_leaving:
                    return
        finally:
            stream.cancel()
            if is_connected:
                self._connected_at = time.monotonic()
            with self._condition:  # the next coordinator instance may assign another round
                if self._directive and not self._directive.finished:
                    self._directive = None
        raise RetryableError("the control stream ended")

    def _update_standing(self, standing: Standing, reason: ReasonCode) -> None:
        previous, self._standing = self._standing, standing
        if standing is (previous or Standing.TRUSTED):
            return
        name = self._connection.credentials.identity.name
        is_unbanned = previous is Standing.BANNED and standing is not Standing.DISCONNECTED
        explanation = f", because {_REASONS[reason]}" if reason in _REASONS else ""
        log(
            "warning",  # visible in a program that has not configured logging
            "standing.changed",
            f"{name} is {'unbanned and ' if is_unbanned else ''}now {standing}{explanation}: "
            f"{_CONSEQUENCES[standing]}",
            standing=standing,
            ground=reason,
        )
