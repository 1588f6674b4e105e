"""The round loop of `fedwarden train --flower-app`."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh32_intdigest

from fedwarden_client.federation import Federation, Round
from fedwarden_client.flower.process import FlowerProcess
from fedwarden_client.flower.worker import Arrays, Header
from fedwarden_common.errors import ModelError
from fedwarden_common.layout import Layout, TensorRole
from fedwarden_common.log import log


def build_flower_config(
    round_: Round | None, initial_config: Mapping[str, Any], *, allows_lists: bool
) -> dict[str, Any]:
    """Returns the `config` of a train or evaluate call, given this client's latest `round_`.

    `initial_config` is the `[config]` table before the first round. Without `allows_lists`, as for
    a `NumPyClient`, a list becomes JSON text.
    """
    number = round_.number if round_ else 0
    # Flower's strategies send the first spelling, and its `NumPyClient` tutorials the second.
    config: dict[str, Any] = {"server-round": number, "server_round": number}
    if round_ and (mu := round_.settings.proximal_mu):
        config |= {"proximal-mu": mu, "proximal_mu": mu}
    return config | dict(_flatten_table(round_.config if round_ else initial_config, allows_lists))


def _flatten_table(
    table: Mapping[str, Any], allows_lists: bool, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, allows_lists, f"{prefix}{key}.")
        elif isinstance(value, list):
            item_types = set(map(type, value))  # a ConfigRecord takes scalars of one type
            is_supported = allows_lists and len(item_types) <= 1 and not item_types & {list, dict}
            yield prefix + key, value if is_supported else json.dumps(value)
        else:
            yield prefix + key, value


def train_with_app(federation: Federation, app: FlowerProcess) -> None:
    """Calls `app` in each round of `federation`, and for each verified model, until the run ends.

    Raises `ModelError` if the app's arrays do not match the run's model, and `ConfigurationError`
    if the app fails.
    """
    layout = federation.layout
    if app.uses_client_fn:
        _require_no_ties(layout)
    arrays: Arrays = {}
    round_: Round | None = None

    def call_app(message_type: str) -> tuple[Header, Arrays]:
        request = {
            "type": message_type,
            "round": round_.number if round_ else 0,
            "node_id": xxh32_intdigest(federation.name.encode()),
            "config": build_flower_config(
                round_, federation.config, allows_lists=not app.uses_client_fn
            ),
        }
        # Flower's arrays have no bfloat16.
        inputs = {
            name: arrays[name].astype(np.float32) if spec.dtype == "BF16" else arrays[name]
            for spec in layout.tensors
            for name in (spec.name, *spec.aliases)
        }
        return app.call_app(request, inputs)

    def evaluate(_arrays: Arrays) -> tuple[int, Mapping[str, float]]:
        reply, _ = call_app("evaluate")
        return reply["samples"], reply["metrics"]

    log("info", "client.ready", f"{federation.name} trains with the Flower app {app.spec}")
    for round_ in federation.rounds(arrays, evaluate if app.can_evaluate else None):
        started_at = time.monotonic()
        reply, outputs = call_app("train")
        arrays.update(name_outputs(outputs, layout))
        if round_.submit(round(reply["samples"]), reply["metrics"]).accepted:
            message = f"round {round_.number} of {round_.total}: {federation.standing}"
            message += f" ({time.monotonic() - started_at:.1f} s)"
            log("info", "round.sent", message, round=round_.number)


def name_outputs(outputs: Arrays, layout: Layout) -> Arrays:
    """Returns an app's `outputs` under the names of `layout`. A list is matched by position.

    Raises `ModelError` if a tensor that the run exchanges is missing.
    """
    names = [spec.name for spec in layout.tensors]
    if list(outputs) == [*map(str, range(len(outputs)))] and outputs.keys() != set(names):
        _require_no_ties(layout)
        if len(outputs) != len(names):
            raise ModelError(
                f"the Flower app returned {len(outputs)} arrays, but the run's model has "
                f"{len(names)}. Return one for each entry of `state_dict()`, in its order."
            )
        return dict(zip(names, outputs.values(), strict=True))
    for spec in layout.tensors:
        if spec.name not in outputs and spec.role is not TensorRole.FROZEN:
            raise ModelError(
                f"the Flower app's reply lacks {spec.name!r}, which the run's model has. Give "
                "`init` the model that the app trains."
            )
    return outputs


def _require_no_ties(layout: Layout) -> None:
    # The layout does not record the position of an alias in `state_dict()`.
    if spec := next((spec for spec in layout.tensors if spec.aliases), None):
        raise ModelError(
            f"the run's model ties {spec.aliases[0]!r} to {spec.name!r}, so its tensors cannot be "
            "matched by position. Use a ClientApp that exchanges `ArrayRecord(model.state_dict())`."
        )
