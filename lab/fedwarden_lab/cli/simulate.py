"""`fedwarden simulate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedwarden_common.cli import JsonOption
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.settings import TrainingSettings
from fedwarden_server.cli.init import parse_column_option, parse_value_range
from fedwarden_server.settings.file import parse_assignments

# The options that a replay may change; the others were fixed when the updates were trained.
_REPLAY_OPTIONS = {"detector", "act", "watch", "settings", "attack", "attackers"}
_REPLAY_OPTIONS |= {"start", "stop", "every", "burst"}


def _create_option(panel: str, summary: str, *names: str, default: object = None) -> Any:
    shown = False if default is None else str(default)
    return typer.Option(*names, help=summary, rich_help_panel=panel, show_default=shown)


def simulate(
    context: typer.Context,
    data: Annotated[str | None, _create_option("Run", "DATA.", default="mnist-sample")] = None,
    validation: Annotated[
        str | None, _create_option("Run", "Validation DATA, or none.", default="held out of --data")
    ] = None,
    validation_size: Annotated[
        int | None, _create_option("Run", "Maximum validation examples.", default=2000)
    ] = None,
    model: Annotated[
        str | None,
        _create_option("Run", "A built-in name or file.py:function.", default="small-cnn"),
    ] = None,
    task: Annotated[
        str | None, _create_option("Data", "A built-in task or file.py:Name.", default="inferred")
    ] = None,
    balance_classes: Annotated[
        bool | None, _create_option("Data", "Compensate for class imbalance.", default="as init")
    ] = None,
    label: Annotated[str | None, _create_option("Data", "The table's column to predict.")] = None,
    column: Annotated[
        list[str] | None, _create_option("Data", "NAME=TYPE, as in init. Repeatable.")
    ] = None,
    value_range: Annotated[
        str | None, _create_option("Data", "LOW:HIGH, the values that map to 0 and 1, or none.")
    ] = None,
    clients: Annotated[
        int | None, _create_option("Run", "Clients, with attackers.", default=10)
    ] = None,
    rounds: Annotated[int | None, _create_option("Run", "Rounds to train.", default=16)] = None,
    examples: Annotated[
        int | None, _create_option("Run", "Mean examples per client.", default="all the data")
    ] = None,
    seed: Annotated[int | None, _create_option("Run", "Random seed of the run.", default=0)] = None,
    device: Annotated[str, _create_option("Run", "auto, cpu or cuda.", default="auto")] = "auto",
    epochs: Annotated[
        int | None, _create_option("Training", "Epochs per round.", default=1)
    ] = None,
    window: Annotated[
        int | None,
        _create_option("Training", "Examples per round, taken cyclically.", default="all"),
    ] = None,
    batch_size: Annotated[
        int | None, _create_option("Training", "Examples per step.", default=32)
    ] = None,
    optimizer: Annotated[
        str | None, _create_option("Training", "sgd, adam or adamw.", default="sgd")
    ] = None,
    learning_rate: Annotated[
        float | None, _create_option("Training", "Step size.", default="0.02, or 0.001 for adam")
    ] = None,
    bfloat16: Annotated[
        bool | None,
        _create_option("Training", "Mixed precision, if the hardware has it.", "--bfloat16"),
    ] = None,
    compact: Annotated[
        bool | None, _create_option("Training", "Quantize transfers.", "--compact")
    ] = None,
    split: Annotated[
        str | None, _create_option("Heterogeneity", "iid or dirichlet:ALPHA.", default="iid")
    ] = None,
    size_ratio: Annotated[
        float | None,
        _create_option("Heterogeneity", "Largest over smallest shard size.", default=1),
    ] = None,
    cameras: Annotated[
        bool | None,
        _create_option("Heterogeneity", "Give each client a feature shift.", "--cameras"),
    ] = None,
    sample: Annotated[
        float | None, _create_option("Heterogeneity", "Fraction of clients per round.", default=1)
    ] = None,
    learning_rate_ratio: Annotated[
        float | None,
        _create_option("Heterogeneity", "Largest over smallest learning rate.", default=1),
    ] = None,
    class_weighted: Annotated[
        int | None, _create_option("Heterogeneity", "Clients with a class-weighted loss.")
    ] = None,
    private: Annotated[
        int | None, _create_option("Heterogeneity", "Clients that train with DP-SGD.")
    ] = None,
    noise_multiplier: Annotated[
        float | None, _create_option("Heterogeneity", "DP-SGD's noise.", default=1)
    ] = None,
    max_grad_norm: Annotated[
        float | None, _create_option("Heterogeneity", "DP-SGD's clipping norm.", default=1)
    ] = None,
    uncovered: Annotated[
        int | None, _create_option("Heterogeneity", "Clients with inputs that validation lacks.")
    ] = None,
    attack: Annotated[
        str | None, _create_option("Attack", "NAME or NAME:ARGUMENT.", default="none")
    ] = None,
    attackers: Annotated[
        int | None, _create_option("Attack", "Number of attackers.", default="a fifth")
    ] = None,
    start: Annotated[int | None, _create_option("Attack", "Its first round.", default=1)] = None,
    stop: Annotated[int | None, _create_option("Attack", "Its last round.")] = None,
    every: Annotated[
        int | None, _create_option("Attack", "Attack once in this many rounds.")
    ] = None,
    burst: Annotated[
        int | None, _create_option("Attack", "For this many rounds each time.")
    ] = None,
    trigger: Annotated[
        str | None, _create_option("Attack", "corner, patch, blend, signal, columns or tokens.")
    ] = None,
    false_count: Annotated[
        float | None, _create_option("Attack", "Factor on the attackers' sample counts.")
    ] = None,
    false_count_attackers: Annotated[
        int | None, _create_option("Attack", "Attackers that use it.", default="all")
    ] = None,
    evade: Annotated[
        bool | None,
        _create_option("Attack", "Never raise the loss on data like validation's.", "--evade"),
    ] = None,
    oracle: Annotated[
        bool | None, _create_option("Attack", "Run the same without the attackers.", "--oracle")
    ] = None,
    detector: Annotated[
        str | None,
        _create_option("Defence", "warden, aadd1, aadd2, median or none.", default="warden"),
    ] = None,
    act: Annotated[
        bool | None,
        _create_option("Defence", "Act on findings, or only count.", "--act/--watch-only"),
    ] = None,
    watch: Annotated[
        list[str] | None,
        _create_option("Defence", "An additional watch-only detector. Repeatable."),
    ] = None,
    aggregation: Annotated[
        str | None, _create_option("Defence", "A built-in or baseline rule.", default="fedavg")
    ] = None,
    settings: Annotated[
        list[str] | None, _create_option("Defence", "TABLE.KEY=VALUE of fedwarden.toml.", "--set")
    ] = None,
    curve: Annotated[
        bool | None, _create_option("Output", "Evaluate during the run.", "--curve")
    ] = None,
    directory: Annotated[
        Path | None, _create_option("Output", "Keep the run here, for `explain`.", "-d", "--dir")
    ] = None,
    record: Annotated[Path | None, _create_option("Output", "Save every update here.")] = None,
    twin: Annotated[
        list[str] | None,
        _create_option("Output", "Also record this attack, unaggregated. Repeatable."),
    ] = None,
    replay: Annotated[
        Path | None, _create_option("Output", "Analyse a recording; no training.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate an attack on your model and data, with the coordinator's round engine."""
    # These import torch, which --help should not wait for.
    from fedwarden_common.training import select_device
    from fedwarden_lab.experiments import console
    from fedwarden_lab.simulation import recording, simulator
    from fedwarden_lab.simulation.scenario import NONE, Scenario
    from fedwarden_lab.training.trainer import DEFAULT_LEARNING_RATES

    given = {name: value for name, value in context.params.items() if value not in (None, ())}
    values = {name: value for name, value in given.items() if name in Scenario.model_fields}
    training = {name: given[name] for name in TrainingSettings.model_fields if name in given}
    if settings:
        values["settings"] = parse_assignments(settings)
    if column:
        values["columns"] = dict(map(parse_column_option, column))
    if value_range:
        values["value_range"] = parse_value_range(value_range)

    if replay:
        fixed = {*values, *training, *given.keys() & {"record", "twin"}} - _REPLAY_OPTIONS
        if fixed:
            option = min(fixed).replace("_", "-").replace("columns", "column")
            raise ConfigurationError(
                f"A replay cannot take --{option}. Record another run for that."
            )
        recorded = recording.Recording.read(replay).scenario
        scenario = recorded.replace(**{"act": True, "watch": (), "aggregation": "fedavg", **values})
    else:
        if twin and (not record or values.get("attack", NONE) != NONE or oracle):
            raise ConfigurationError(
                "--twin needs --record, in a run without --attack or --oracle."
            )
        if twin or values.get("attack", NONE) != NONE:
            values.setdefault("attackers", max(1, values.get("clients", 10) // 5))
        if optimizer in DEFAULT_LEARNING_RATES:
            training.setdefault("learning_rate", DEFAULT_LEARNING_RATES[optimizer])
        scenario = Scenario.create(**values, training=training)
        if trigger and not (twin or scenario.is_backdoor):
            raise ConfigurationError("--trigger needs a backdoor, such as `--attack backdoor`.")
        if (evade or false_count) and not (twin or scenario.attack != NONE):
            raise ConfigurationError("--evade and --false-count modify an attack. Add --attack.")

    selected_device = select_device(device)
    with console.show_progress("rounds", scenario.rounds) as advance:
        if replay:
            result = recording.replay_recording(
                replay,
                scenario,
                device=selected_device,
                output_directory=directory,
                on_round=advance,
            )
        else:
            result = simulator.simulate(
                scenario,
                device=selected_device,
                output_directory=directory,
                record=record,
                shadow_attacks=twin or (),
                on_round=advance,
            )
    console.show_result(result, as_json)
