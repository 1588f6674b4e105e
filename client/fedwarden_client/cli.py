"""`fedwarden join` and `fedwarden train`."""

import math
import os
import re
import signal
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from fedwarden_client import enrolment
from fedwarden_client.federation import Federation, connect
from fedwarden_client.following import follow_runs
from fedwarden_client.privacy_ledger import PrivacyLedger
from fedwarden_common.cli import DirectoryOption, JsonOption, print_json, require_torch
from fedwarden_common.credentials import Credentials
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.log import LogFormat, LogFormatOption, VerboseOption, configure_logging, log

_TOKEN_HELP = "From the operator's `invite`. $FEDWARDEN_TOKEN keeps it out of the process list."
DATA_HELP = "Built-in, a directory, an .npz, a .csv or file.py:function."

TokenOption = Annotated[
    str | None, typer.Option("--join", metavar="TOKEN", envvar="FEDWARDEN_TOKEN", help=_TOKEN_HELP)
]
TokenFileOption = Annotated[
    typer.FileText | None,
    typer.Option(
        encoding="utf-8-sig",
        errors="replace",
        envvar="FEDWARDEN_TOKEN_FILE",
        help="Reads the token from a file.",
    ),
]
HostsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--host",
        metavar="NAME",
        envvar="FEDWARDEN_HOST",
        help="Another name or address of the coordinator, to try first.",
    ),
]
TaskOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:NAME", envvar="FEDWARDEN_TASK", help="The run's task, if it is custom."
    ),
]
EvalDataOption = Annotated[
    str | None,
    typer.Option(
        "--eval-data",
        metavar="DATA",
        envvar="FEDWARDEN_EVAL_DATA",
        help="Held-out data, or its test split. The operator sees the model's metrics on it.",
    ),
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        envvar="FEDWARDEN_MODEL",
        help="Required if the run's model is not built in.",
    ),
]


def _create_privacy_option(name: str, help_text: str) -> Any:
    return typer.Option(
        envvar=f"FEDWARDEN_DP_{name}", help=help_text, rich_help_panel="Differential privacy"
    )


def read_token(token: str | None, file: typer.FileText | None) -> str | None:
    """Returns `token` if it is given, or else the content of `file`, or else None."""
    return token if token is not None or file is None else file.read(1 << 16)


def join(
    token: Annotated[str | None, typer.Argument(envvar="FEDWARDEN_TOKEN", help=_TOKEN_HELP)] = None,
    token_file: TokenFileOption = None,
    hosts: HostsOption = None,
    directory: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Generate a key on this machine, and get its certificate from the coordinator.

    Once joined, --host without a token records a new name or address of the coordinator.
    """
    configure_logging(directory=directory)
    if (token := read_token(token, token_file)) is not None:
        enrolment.join(token, directory, hosts=hosts or ())
    elif hosts:
        Credentials(directory).prefer_hosts(hosts)
    else:
        raise ConfigurationError("pass the token that `invite` printed: `fedwarden join TOKEN`.")
    credentials = Credentials(directory)
    name, known_hosts = credentials.identity.name, credentials.coordinator_config.hosts
    if as_json:
        print_json({"name": name, "directory": str(directory.resolve()), "hosts": known_hosts})
    else:
        print(
            f"joined as {name} at {', '.join(known_hosts)}; the key stays in {directory.resolve()}"
        )


def train(
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", envvar="FEDWARDEN_DATA", help=DATA_HELP)
    ] = None,
    eval_data: EvalDataOption = None,
    token: TokenOption = None,
    token_file: TokenFileOption = None,
    hosts: HostsOption = None,
    model: ModelOption = None,
    task: TaskOption = None,
    flower_app: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:APP",
            envvar="FEDWARDEN_FLOWER_APP",
            help="Train with a Flower ClientApp, NumPyClient or client_fn, in place of --data.",
        ),
    ] = None,
    flower_python: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            envvar="FEDWARDEN_FLOWER_PYTHON",
            help="The interpreter of the Flower app's environment. Default: this one.",
        ),
    ] = None,
    node_config: Annotated[
        str | None,
        typer.Option(
            metavar="'KEY=VALUE ...'",
            envvar="FEDWARDEN_NODE_CONFIG",
            help="The Flower app's context.node_config, as for flower-supernode.",
        ),
    ] = None,
    dp_epsilon: Annotated[
        float | None,
        _create_privacy_option(
            "EPSILON", "Train with DP-SGD, within this budget for all runs. The directory keeps it."
        ),
    ] = None,
    dp_delta: Annotated[
        float | None, _create_privacy_option("DELTA", "The budget's delta. Default: 1e-5.")
    ] = None,
    dp_noise_multiplier: Annotated[
        float | None,
        _create_privacy_option("NOISE_MULTIPLIER", "Noise relative to the clip norm. Default: 1."),
    ] = None,
    dp_max_grad_norm: Annotated[
        float | None,
        _create_privacy_option(
            "MAX_GRAD_NORM", "The clip norm of each example's gradient. Default: 1."
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    threads: Annotated[
        int | None, typer.Option(min=1, envvar="FEDWARDEN_THREADS", help="Limits CPU threads.")
    ] = None,
    workers: Annotated[int, typer.Option(min=0, help="Processes that prefetch batches.")] = 0,
    compact: Annotated[
        bool,
        typer.Option(
            "--compact",
            envvar="FEDWARDEN_COMPACT",
            help="Send and receive a quarter of the bytes, for slow links.",
        ),
    ] = False,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow", envvar="FEDWARDEN_FOLLOW", help="Stay for each later run, until stopped."
        ),
    ] = False,
    directory: DirectoryOption = Path(),
    log_format: LogFormatOption = LogFormat.TEXT,
    verbose: VerboseOption = False,
) -> None:
    """Train on local data until the run ends. Run it again to resume."""
    configure_logging(log_format, verbose=verbose, directory=directory.resolve())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if threads:
        os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
    privacy_options = {
        "epsilon": dp_epsilon,
        "delta": dp_delta,
        "noise_multiplier": dp_noise_multiplier,
        "max_grad_norm": dp_max_grad_norm,
    }
    budget = {name: value for name, value in privacy_options.items() if value is not None}
    with ExitStack() as resources:
        app = None
        if flower_app:
            _reject_options(
                {"--data": data, "--eval-data": eval_data, "--model": model, "--task": task}
                | {"--device": device != "auto", "--workers": workers}
                | {f"--dp-{name.replace('_', '-')}": True for name in budget},
                "configures the built-in trainer, which --flower-app replaces. Remove it",
            )
            from fedwarden_client.flower.process import start_app

            # Before the token is redeemed, so that a faulty app fails without a coordinator.
            app = resources.enter_context(start_app(flower_app, flower_python, node_config))
        elif data:
            flower_options = {"--flower-python": flower_python, "--node-config": node_config}
            _reject_options(flower_options, "applies only with --flower-app. Remove it")
            require_torch("`train --data`")
        else:
            raise ConfigurationError("pass --data DATA, or --flower-app MODULE:APP.")
        if budget:
            PrivacyLedger(directory).set_budget(budget)
        if (token := read_token(token, token_file)) is not None:
            _join_or_resume(token, directory, hosts or [])
        Credentials(directory).prefer_hosts(hosts or ())

        def train_run(federation: Federation) -> None:
            nonlocal app
            if flower_app:
                from fedwarden_client.flower.trainer import train_with_app

                with resources.pop_all() as run_resources:
                    # A new process for each run, so that no state of the app reaches the next.
                    run_app = app or run_resources.enter_context(
                        start_app(flower_app, flower_python, node_config)
                    )
                    app = None
                    train_with_app(federation, run_app)
            elif data:
                # Imported late, because torch reads the thread limit on import.
                from fedwarden_client.trainer import select_run_code, train_until_done

                run_model, run_task = (
                    select_run_code(federation, model, task) if follow else (model, task)
                )
                train_until_done(federation, run_model, data, eval_data, run_task, device, workers)
            _save_final_model(federation, directory, keeps_copy=follow)

        if follow:
            follow_runs(train_run, directory, compact=compact)
        else:
            with connect(directory, compact=compact) as federation:
                train_run(federation)


def _save_final_model(federation: Federation, directory: Path, *, keeps_copy: bool) -> None:
    files = [directory / "final-model.safetensors"]
    if keeps_copy:
        # Filtered, so that the coordinator cannot choose the path.
        name = re.sub("[^0-9a-f]", "", federation.run_id)[:32] or "first"
        files.append(directory / "final-models" / f"{name}.safetensors")
    for file in files:
        if federation.save_final_model(file):
            log("info", "model.saved", f"saved the final model as {file}")


def _reject_options(options: Mapping[str, object], reason: str) -> None:
    if names := [name for name, value in options.items() if value]:
        raise ConfigurationError(f"{names[0]} {reason}.")


def _join_or_resume(token: str, directory: Path, hosts: list[str]) -> None:
    """Joins, or keeps the existing key: a service restarts with its original, used token."""
    try:
        enrolment.join(token, directory, hosts=hosts, timeout=math.inf)
    except enrolment.TokenRejectedError:
        if not Credentials.exist_in(directory):
            raise
        log("info", "token.ignored", "the token was rejected, so the existing key stays in use")
