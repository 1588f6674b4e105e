"""`fedwarden init`."""

import math
import re
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fedwarden_common.addresses import reject_wildcard_hosts
from fedwarden_common.cli import DirectoryOption, JsonOption, print_json
from fedwarden_common.data.contract import format_names
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.formatting import add_directory_option, format_list
from fedwarden_common.user_code import parse_function_spec
from fedwarden_server.settings.file import apply_overrides, parse_assignments, parse_settings
from fedwarden_server.settings.schema import DEFAULT_DETECTOR, DEFAULT_PORT
from fedwarden_server.storage.directory import Manifest, RunDirectory


def init(
    model: Annotated[str, typer.Option(metavar="MODEL", help="Built-in, or file.py:function.")],
    validation: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Clean data on which to validate clients' models."),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            "--task",
            metavar="TASK",
            help="classification, binary, multilabel, regression, segmentation, causal-lm or "
            "file.py:Name. Inferred from the validation data and the model by default.",
        ),
    ] = None,
    balance_classes: Annotated[
        bool | None,
        typer.Option(help="Compensate for class imbalance. Default: binary and imbalanced data."),
    ] = None,
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name or address for clients. Repeatable."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(help=f"The first of three ports. Default: {DEFAULT_PORT}.")
    ] = None,
    clients_from: Annotated[
        Path | None,
        typer.Option(metavar="RUN_DIR", help="Share the clients and the address of that run."),
    ] = None,
    lift_bans: Annotated[
        bool, typer.Option("--lift-bans", help="With --clients-from: carry no ban over.")
    ] = False,
    rounds: Annotated[int | None, typer.Option(help="How many rounds to run.")] = None,
    min_clients: Annotated[int | None, typer.Option(help="Clients needed for round 1.")] = None,
    detector: Annotated[
        str, typer.Option(metavar="warden|aadd1|aadd2|median|none|PLUGIN")
    ] = DEFAULT_DETECTOR,
    weights: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A safetensors file to start from."),
    ] = None,
    classes: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Class names in output order.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The table's column to predict, or several: A,B,C."),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=TYPE",
            help="number, category, category:A,B,C, identifier or ignored. Repeatable.",
        ),
    ] = None,
    value_range: Annotated[
        str | None,
        typer.Option(metavar="LOW:HIGH|none", help="The stored values that map to 0 and 1."),
    ] = None,
    input_shape: Annotated[
        str | None, typer.Option(metavar="3x64x64", help="The shape of one input.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="TABLE.KEY=VALUE", help="Any other setting. Repeatable."),
    ] = None,
    root: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Write fedwarden.toml, the certificate authority and the first model."""
    directory = RunDirectory(root)
    directory.require_no_run()
    option_values: dict[str, dict[str, Any]] = {
        "run": {"model": model, "rounds": rounds, "min_clients": min_clients},
        "defence": {"detector": _make_spec_relative(root, detector)},
        "network": {"hosts": host, "port": port},
    }
    values = {
        table: {key: value for key, value in options.items() if value is not None}
        for table, options in option_values.items()
    }
    values["run"] |= get_code_settings(root, model, task)
    values = apply_overrides(values, parse_assignments(assignments or []))
    source = link_settings(values, clients_from, lift_bans=lift_bans)
    settings = parse_settings(values, "init")
    reject_wildcard_hosts(settings.network.hosts, "--host" if host else "network.hosts")
    shape = _parse_shape(input_shape) if input_shape else None
    columns = dict(map(parse_column_option, column or []))
    parsed_range = parse_value_range(value_range) if value_range else None

    from fedwarden_server.admin.prepare_run import prepare_run  # slow, because it imports torch

    class_names = [name.strip() for name in classes.split(",")] if classes else None
    prepare_run(
        root,
        settings,
        model,
        validation,
        weights,
        class_names,
        label,
        shape,
        columns=columns,
        value_range=parsed_range,
        task_spec=task,
        balance_classes=balance_classes,
        clients_from=source,
        lift_bans=lift_bans,
    )
    manifest = directory.manifest
    parameter_count = sum(spec.size for spec in manifest.layout.parameters)
    if as_json:
        manifest_fields = manifest.model_dump(
            mode="json",
            include={"run_id", "contract", "validation_examples", "fit_examples", "metrics"},
        )
        print_json(
            {"directory": str(root.resolve()), "parameters": parameter_count, **manifest_fields}
        )
        return
    print(f"model       {model}, {parameter_count:,} trained parameters")
    if local_names := manifest.layout.local_names:
        print(f"local       {len(local_names)} tensors: {format_names(local_names)}")
    print(f"data        {manifest.contract.format_summary()}")
    print(f"task        {_format_task(manifest, task)}")
    print(f"validation  {_format_validation(manifest)}")
    port = settings.network.port
    print(f"address     {', '.join(settings.network.hosts)}, ports {port} and {port + 1}")
    print(f"settings    {directory.settings_file}")
    next_steps = "`fedwarden invite NAME...`, then `fedwarden serve`"
    if source:
        print(f"run id      {manifest.run_id}")
        print(f"clients     {_format_clients(directory)}")
        next_steps = "`fedwarden serve`, once no other run of these clients is served"
    print(add_directory_option(f"\nNext: {next_steps}.", root))


def link_settings(
    tables: dict[str, dict[str, Any]], clients_from: Path | None, *, lift_bans: bool
) -> RunDirectory | None:
    """Gives `tables` the network settings of the run in `clients_from`, and returns that run.

    Raises `ConfigurationError` if there is no such run, or if `tables` names another port.
    """
    if clients_from is None:
        if lift_bans:
            raise ConfigurationError("--lift-bans applies only with --clients-from. Remove it.")
        return None
    from fedwarden_server.admin.shared_access import inherit_network

    source = RunDirectory(clients_from)
    tables["network"] = inherit_network(source, tables.get("network"))
    return source


def _format_clients(directory: RunDirectory) -> str:
    with closing(directory.open_journal()) as journal:
        clients = [client for client in journal.get_clients_by_name().values() if client.key_id]
    banned_names = [client.name for client in clients if client.override]
    bans = f"; still banned: {format_list(banned_names)}" if banned_names else ""
    return f"{len(clients)} enrolled{bans}"


def _format_validation(manifest: Manifest) -> str:
    count, fit_count = manifest.validation_examples, manifest.fit_examples
    if not count:
        return (
            "0 examples, so no metrics, no fitted weights and no test of the loss: clipping "
            "bounds an attack, but wrong labels and backdoors go undetected"
        )
    split = f": {fit_count:,} fit the aggregation weights, {count - fit_count:,} score the models"
    return f"{count:,} examples{split if fit_count else ''}"


def _format_task(manifest: Manifest, task_spec: str | None) -> str:
    contract = manifest.contract
    if not contract.task:
        return "inferred by each client from its own data; --task fixes it"
    parts = [task_spec or f"{contract.task} (inferred)"]
    if contract.task == "binary" and contract.classes:
        parts.append(f"positive class {contract.classes[contract.positive_class]!r}")
    if contract.balance_classes:
        parts.append("classes balanced in training")
    if manifest.metrics:
        parts.append(f"primary metric {manifest.metrics[0].name}")
    return "; ".join(parts)


def get_code_settings(root: Path, model: str, task: str | None) -> dict[str, str]:
    """Returns the `[run]` settings that record `model` and a custom `task` for a run in `root`."""
    values = {"model": _make_spec_relative(root, model)}
    if task and parse_function_spec(task):
        values["task"] = _make_spec_relative(root, task)
    return values


def _make_spec_relative(root: Path, text: str) -> str:
    """Makes a user's file inside `root` relative to it, so that the directory can be moved."""
    if not (spec := parse_function_spec(text)):
        return text
    path = Path(spec.file).expanduser().resolve()
    is_inside = path.is_relative_to(root.resolve())
    return str(spec._replace(file=str(path.relative_to(root.resolve()) if is_inside else path)))


def parse_column_option(text: str) -> tuple[str, str]:
    # Both a column's name and a category may contain "=".
    if not (match := re.fullmatch(r"(.+?)=(\w+(?::.*)?)", text)):
        raise ConfigurationError(f"--column {text!r} is not NAME=TYPE, as in ward=category.")
    return match[1], match[2]


def parse_value_range(text: str) -> tuple[float, float] | Literal["none"]:
    if text == "none":
        return "none"
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ConfigurationError(f"--value-range {text!r} is not LOW:HIGH, as in 0:4095, or none.")
    return low, high


def _parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}([x,][1-9][0-9]{0,8})*", text):
        raise ConfigurationError(f"--input-shape {text!r} is not a shape such as 3x64x64.")
    return tuple(map(int, re.split("[x,]", text)))
