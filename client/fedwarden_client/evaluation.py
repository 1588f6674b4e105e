"""Runs the user's `evaluate` function on verified models, and reports its results."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import SupportsFloat

from fedwarden_client.bindings.base import ModelBinding
from fedwarden_client.connection import Connection, ConnectionClosedError
from fedwarden_client.metric_conversion import MetricConverter
from fedwarden_common.channel import RPC_TIMEOUT_SECONDS
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.log import log
from fedwarden_common.site_metrics import MAX_SAMPLE_COUNT
from fedwarden_proto.v1 import federation_pb2 as pb

type EvaluateFunction[M] = Callable[[M], tuple[int, Mapping[str, SupportsFloat]]]


class SiteEvaluator[M]:
    """Calls `evaluate` on `model`, and sends each result over `connection`."""

    def __init__(
        self,
        connection: Connection,
        converter: MetricConverter,
        model: M,
        binding: ModelBinding,
        evaluate: EvaluateFunction[M],
    ) -> None:
        self._connection, self._converter = connection, converter
        self._model, self._binding, self._evaluate = model, binding, evaluate

    def evaluate_model(self, offer: pb.Evaluation) -> None:
        """Adds the bias of `offer` to the model, which holds `offer.model`, and reports its scores.

        Raises what `evaluate` raises, and `ConfigurationError` if its result is not a pair.
        """
        if name := offer.output_bias_tensor:
            self._binding.add_bias(name, offer.output_bias)
        sample_count, values = self._call_evaluate()
        if not 1 <= sample_count <= MAX_SAMPLE_COUNT:
            self._converter.warn_once("an evaluation", f"its sample count is {sample_count}")
            return
        if not (metrics := self._converter.convert_metrics(values)):
            return
        report = pb.EvaluationReport(
            round=offer.round, digest=offer.model.digest, samples=int(sample_count), metrics=metrics
        )
        summary = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        message = f"the verified model of round {offer.round} on local data: {summary}"
        log("info", "evaluation.done", message, round=offer.round, metrics=metrics)
        rejection = "the run is over"
        with suppress(ConnectionClosedError):
            rejection = self._connection.call_with_retry(
                lambda stub: stub.Report(report, timeout=RPC_TIMEOUT_SECONDS)
            ).rejection
        if rejection:
            message = f"round {offer.round}: the evaluation was not recorded: {rejection}"
            log("warning", "evaluation.refused", message, round=offer.round)

    def _call_evaluate(self) -> tuple[float, object]:
        with self._binding.enter_evaluation_mode():
            result: object = self._evaluate(self._model)
        match result:
            case (SupportsFloat() as sample_count, metrics):
                return float(sample_count), metrics
        raise ConfigurationError(
            f"`evaluate` returned a {type(result).__name__}. Return the number of examples and a "
            'dict of metrics, as in `return len(test_set), {"accuracy": 0.9}`.'
        )
