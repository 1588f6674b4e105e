"""The client library's API: `connect`, and the rounds that a training loop iterates over."""

import json
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, SupportsFloat

import grpc
from xxhash import xxh3_64_hexdigest

from fedwarden_client.connection import Connection, ConnectionClosedError
from fedwarden_client.control_stream import ControlStream
from fedwarden_client.evaluation import EvaluateFunction, SiteEvaluator
from fedwarden_client.metric_conversion import MetricConverter
from fedwarden_client.privacy_ledger import PrivacyLedger
from fedwarden_client.transfers import PendingUpload, Receipt, TransferManager
from fedwarden_common.channel import RPC_TIMEOUT_SECONDS
from fedwarden_common.credentials import Credentials
from fedwarden_common.data.contract import decode_contract
from fedwarden_common.errors import AuthenticationError, ConfigurationError, RunStateError
from fedwarden_common.files import compute_file_digest, replace_atomically
from fedwarden_common.locks import hold_lock, is_locked
from fedwarden_common.log import log
from fedwarden_common.privacy import PrivacySpend
from fedwarden_common.proto_conversion import decode_layout, decode_training
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub

_MAX_SAMPLE_COUNT = 2**63 - 1


class ClientDisconnectedError(AuthenticationError):
    """This client's standing in the run denies it the model. Its key is still valid."""


class Round:
    """One assigned round. If the loop continues without `submit`, the round is skipped.

    Attributes:
        number: The round number, from 1.
        total: The number of rounds in the run.
        settings: The coordinator's `[training]` table, with this round's learning rate.
        config: The coordinator's `[config]` table.
        seed: A random seed for this client and round.
        receipt: The result of `submit`, or None before it.
    """

    def __init__(
        self, assignment: pb.Assignment, send_update: Callable[[int, float, object], Receipt]
    ) -> None:
        self.number = assignment.round
        self.total = assignment.total_rounds
        self.settings = decode_training(assignment.training)
        self.config: dict[str, Any] = json.loads(assignment.config or "{}")
        self.seed = assignment.seed
        self.receipt: Receipt | None = None
        self._send_update, self._started_at = send_update, time.monotonic()

    def submit(self, samples: int, metrics: Mapping[str, SupportsFloat] | None = None) -> Receipt:
        """Uploads the model's weights, retrying through any outage.

        Args:
            samples: The number of training examples, which weights the update.
            metrics: Training metrics by name, for the operator. Invalid ones are dropped with a
                warning, and never affect the update.

        Returns:
            The coordinator's receipt. A rejection is logged, not raised.

        Raises:
            ModelError: The model's structure or a frozen parameter has changed.
            RunStateError: This round is already submitted.
            AuthenticationError: The key is revoked or the certificate has expired.
        """
        if self.receipt:
            raise RunStateError(f"round {self.number} is already submitted. Submit once a round.")
        samples = max(-_MAX_SAMPLE_COUNT, min(operator.index(samples), _MAX_SAMPLE_COUNT))
        self.receipt = self._send_update(samples, time.monotonic() - self._started_at, metrics)
        return self.receipt


class Federation:
    """A connection to a run, created by `connect`. Use it as a context manager.

    Rounds select this client once it iterates over `rounds` or reads `standing`.

    Attributes:
        name: This client's name.
        run_id: Distinguishes the runs of one enrolment. That of the first may be empty.
        contract: The run's data contract.
        config: The coordinator's `[config]` table when this client connected.
        privacy_ledger: The differential privacy budget of the client directory.
        applies_privacy_budget: Set by a trainer that charges every update to `privacy_ledger`.
    """

    def __init__(self, directory: Path, timeout: float | None, compact: bool) -> None:
        credentials = Credentials(directory)
        self.name = credentials.identity.name
        self._connection = Connection(credentials)
        with ExitStack() as resources:
            self._transfers = TransferManager(
                self._connection, _acquire_transfer_directory(directory, resources)
            )
            resources.callback(self._connection.close)
            self._description = self._connection.describe_run(timeout)
            self.run_id = self._connection.run_id = self._description.run_id
            self._resources = resources.pop_all()
        self.layout = decode_layout(self._description)
        self.contract = decode_contract(self._description.data_contract)
        self.builtin_model = self._description.builtin_model or None
        self._compact, self._will_evaluate = compact, False
        self._converter = MetricConverter()
        self._frozen_path: Path | None = None
        self.config: dict[str, Any] = json.loads(self._description.config or "{}")
        self.privacy_ledger, self.applies_privacy_budget = PrivacyLedger(directory), False
        # Hashed, so that the coordinator cannot choose the path.
        local_name = xxh3_64_hexdigest(self._description.local_tensors_id.encode())
        self._local_path = directory / "local-tensors" / f"{local_name}.safetensors"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnects and stops the background threads."""
        self._resources.close()

    @property
    def standing(self) -> str:
        """One of "trusted", "suspect", "banned" and "disconnected"."""
        return self._control_stream.standing.value

    @property
    def is_finished(self) -> bool:
        """Whether this client has been told that the run has finished."""
        return self._connection.is_run_finished

    def rounds[M](
        self,
        model: M,
        evaluate: EvaluateFunction[M] | None = None,
        *,
        use_initial_local_tensors: bool = False,
    ) -> Iterator[Round]:
        """Yields each round that selects this client, until the run finishes.

        Args:
            model: A `torch.nn.Module`, or a dict of NumPy arrays by name. It receives each round's
                global weights in place, and then the final ones.
            evaluate: Scores a verified global model on held-out data, between rounds and after the
                last. It gets `model` (a module in eval mode, without gradients), and returns the
                number of examples and the metrics by name. Its exceptions propagate.
            use_initial_local_tensors: Starts the local tensors from the run's initial values, as
                for an empty dict, instead of those in `model`. Stored values precede both.

        Raises:
            ModelError: `model` does not match the run's model.
            ConfigurationError: `evaluate` did not return a count and metrics, or the directory
                has a differential privacy budget.
            RunStateError: The coordinator has changed to another run.
            AuthenticationError: The key is revoked or the certificate has expired.
        """
        # Imported here, so that `fedwarden join` needs no NumPy.
        from fedwarden_client.bindings.selection import bind_model
        from fedwarden_client.local_tensors import LocalTensorStore
        from fedwarden_client.weight_codecs import QuantizedWeightCodec, WeightCodec

        self._check_privacy_budget()
        binding = bind_model(model, self.layout)
        local_store = LocalTensorStore(self._local_path, self.layout, binding)
        if not (use_initial_local_tensors or model == {}):
            local_store.initialize_tensors()
        codec = (QuantizedWeightCodec if self._compact else WeightCodec)(
            self._transfers, self.layout, binding
        )

        def send_update(
            assignment: pb.Assignment, samples: int, train_seconds: float, metrics: object
        ) -> Receipt:
            self._check_privacy_budget()
            binding.check_model()
            local_store.save_tensors()
            upload = PendingUpload(
                round=assignment.round,
                base=assignment.model.digest,
                digest=compute_file_digest(codec.write_update()),
                samples=samples,
                train_seconds=train_seconds,
                compact=self._compact,
                metrics=self._converter.convert_metrics(metrics),
                is_private=self.applies_privacy_budget,
                run_id=self.run_id,
            )
            return self._upload_update(upload)

        if self._description.HasField("frozen"):
            self._frozen_path = self._transfers.download(self._description.frozen, "frozen")
            if self._frozen_path is None:
                raise ClientDisconnectedError(
                    f"{self.name} is disconnected. Ask the operator to unban it."
                )
            binding.load_frozen_tensors(self._frozen_path)
            local_store.initialize_tensors()
            local_store.load_tensors()

        evaluator = evaluate and SiteEvaluator(
            self._connection, self._converter, model, binding, evaluate
        )
        self._will_evaluate = evaluate is not None
        stream, previous_round = self._control_stream, 0
        stream.will_evaluate = self._will_evaluate  # `standing` may have opened the stream earlier
        try:
            while work := stream.wait_for_work():
                if isinstance(work, pb.Evaluation):
                    may_download = not (self._compact or stream.is_finished)
                    if evaluator and (
                        codec.load_cached_weights(work.model)
                        or (may_download and codec.download_weights(work.model))
                    ):
                        self._check_privacy_budget()
                        evaluator.evaluate_model(work)
                        local_store.load_tensors()  # `evaluate` may have changed them
                    continue
                if work.round <= previous_round:  # the coordinator was restored from a backup
                    codec.clear_residual()
                pending = None if previous_round else self._transfers.load_pending_upload()
                previous_round = work.round
                if (
                    pending
                    and pending.matches(work)
                    and (pending.is_private or not self.applies_privacy_budget)
                ):
                    self._upload_update(pending)
                elif codec.download_weights(work.model):
                    yield (round_ := Round(work, partial(send_update, work)))
                    local_store.save_tensors()  # the loop may train them after `submit`, or skip
                    if not round_.receipt:
                        self._skip_round(work.round)
            if not stream.final_model:
                message = "the run is complete; this client gets no final model"
                log("warning", "run.finished", message)
                return
            binding.restore_frozen_tensors()
            local_store.load_tensors()
            if evaluator and (offer := stream.final_offer):
                binding.load_weights(stream.final_model)
                self._check_privacy_budget()
                evaluator.evaluate_model(offer)
                local_store.load_tensors()
            # After `evaluate`, which may have changed the weights.
            binding.load_weights(stream.final_model)
            log("info", "run.finished", "the run is complete, and its final model is loaded")
        finally:
            stream.end_evaluations()

    def save_final_model(self, path: str | os.PathLike[str]) -> bool:
        """Writes the final model to `path` as `fedwarden export` does. Call it after `rounds`.

        The local tensors are this client's. Returns False if it received no final model. Raises
        `StorageError` if the write fails.
        """
        # Imported here, so that `fedwarden join` needs no NumPy.
        from fedwarden_common.exports import write_export
        from fedwarden_common.tensors import TensorFile

        if final_path := self._control_stream.final_model:
            frozen = TensorFile(self._frozen_path) if self._frozen_path else None
            with replace_atomically(Path(path)) as temporary_path:
                write_export(
                    temporary_path,
                    self.layout,
                    self.contract,
                    TensorFile(final_path),
                    frozen,
                    self.builtin_model,
                    TensorFile(self._local_path) if self.layout.local_tensors else None,
                )
        return final_path is not None

    def report_privacy_spend(self, spend: PrivacySpend) -> None:
        """Sends `spend` for the operator to see, retrying through any outage."""

        def send_report(stub: FederationStub) -> None:
            try:
                stub.ReportPrivacy(pb.PrivacySpend(**dict(spend)), timeout=RPC_TIMEOUT_SECONDS)
            except grpc.RpcError as error:
                if error.code() is not grpc.StatusCode.UNIMPLEMENTED:  # an older coordinator
                    raise

        with suppress(ConnectionClosedError):
            self._connection.call_with_retry(send_report)

    def _check_privacy_budget(self) -> None:
        if self.privacy_ledger.has_budget and not self.applies_privacy_budget:
            raise ConfigurationError(
                f"{self.privacy_ledger.path} sets a differential privacy budget, which this "
                "training loop would bypass. Use `fedwarden train --data DATA`, or move that file "
                "away to give up the guarantee."
            )

    @cached_property
    def _control_stream(self) -> ControlStream:
        stream = ControlStream(self._connection, self._transfers, self._will_evaluate)
        # The callbacks run in reverse order.
        self._resources.callback(stream.join_thread)
        self._resources.callback(self._connection.close)
        self._resources.callback(self._send_leave_if_idle)
        return stream

    def _upload_update(self, upload: PendingUpload) -> Receipt:
        try:
            receipt = self._transfers.upload(upload, self._control_stream.mark_responded)
        except ConnectionClosedError:
            receipt = Receipt(upload.round, "late", "the run is over")
        if not receipt.accepted:
            message = f"round {upload.round}: the update was rejected: {receipt.detail}"
            log("warning", "update.refused", message, round=upload.round, refusal=receipt.refusal)
        return receipt

    def _skip_round(self, round_number: int) -> None:
        request = pb.SkipRequest(round=round_number)
        with suppress(ConnectionClosedError):
            reply = self._connection.call_with_retry(
                lambda stub: stub.Skip(request, timeout=RPC_TIMEOUT_SECONDS)
            )
            self._control_stream.mark_responded(reply.coordinator_instance, round_number)

    def _send_leave_if_idle(self) -> None:
        # With an upload pending, the round should wait briefly for this client to reconnect.
        if not self._transfers.load_pending_upload():
            self._connection.send_leave()


def _acquire_transfer_directory(directory: Path, resources: ExitStack) -> Path:
    transfer_directory, lock_path = directory / "transfers", directory / "transfers.lock"
    transfer_directory.mkdir(mode=0o700, exist_ok=True)
    if is_locked(lock_path):  # this process may be the replacement for one that hangs
        return Path(resources.enter_context(TemporaryDirectory(dir=transfer_directory)))
    resources.enter_context(hold_lock(lock_path, f"another client has just started in {directory}"))
    return transfer_directory


def resolve_directory(directory: str | os.PathLike[str] | None) -> Path:
    """Returns `directory`, or else $FEDWARDEN_DIR, or else the working directory."""
    return Path(directory or os.environ.get("FEDWARDEN_DIR", "."))


def connect(
    directory: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = None,
    compact: bool = False,
) -> Federation:
    """Connects to the coordinator with the credentials that `join` stored.

    Args:
        directory: Holds the credentials. Defaults to $FEDWARDEN_DIR, or the working directory.
        timeout: The number of seconds to retry the first connection. None retries without limit.
        compact: Quantizes transfers to about a quarter of their size, for slow links.

    Raises:
        ConfigurationError: `directory` has not joined a federation.
        StorageError: The credentials are corrupted.
        AuthenticationError: The key is revoked or the certificate has expired.
        CoordinatorUnreachableError: `timeout` elapsed.
    """
    return Federation(resolve_directory(directory), timeout, compact)
