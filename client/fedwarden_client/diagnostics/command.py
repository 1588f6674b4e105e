"""`fedwarden doctor`."""

from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from fedwarden_client.cli import (
    DATA_HELP,
    EvalDataOption,
    HostsOption,
    ModelOption,
    TaskOption,
    TokenFileOption,
    TokenOption,
    read_token,
)
from fedwarden_client.diagnostics.connection import check_credentials, check_token
from fedwarden_common.cli import DirectoryOption, JsonOption, print_json, require_torch
from fedwarden_common.credentials import Credentials
from fedwarden_common.diagnostics import DiagnosticReport
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.formatting import add_directory_option
from fedwarden_common.log import configure_logging, escape_control_characters

# Loaded by name, as subcommands are, because a client's installation may omit the server.
_COORDINATOR_CHECKS_MODULE = "fedwarden_server.cli.diagnostics"
_RESULT_COLORS = {"ok": "green", "warning": "yellow", "failed": "red"}


def doctor(
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", envvar="FEDWARDEN_DATA", help=DATA_HELP)
    ] = None,
    eval_data: EvalDataOption = None,
    model: ModelOption = None,
    task: TaskOption = None,
    token: TokenOption = None,
    token_file: TokenFileOption = None,
    hosts: HostsOption = None,
    directory: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Diagnose configuration and network faults, and suggest fixes. Exits 1 if a check fails.

    Run it in a client's, an operator's or the coordinator's directory. It takes the options of
    `train`, changes nothing, and does not redeem the token.
    """
    configure_logging()
    report = DiagnosticReport()
    with report.catch_errors("directory"):
        if (directory / "fedwarden.toml").exists():
            import_module(_COORDINATOR_CHECKS_MODULE).diagnose_run(report, directory, hosts or [])
        if Credentials.exist_in(directory):
            _check_enrolled_directory(
                report, Credentials(directory), hosts or [], model, data, eval_data, task
            )
        elif (token := read_token(token, token_file)) is not None:
            check_token(report, token, hosts or [])
        elif not report.checks:
            raise ConfigurationError(
                f"{directory.resolve()} holds neither a run nor a key. Name the right directory "
                "with -d or, before joining, pass the token with --join."
            )
    _print_report(report, directory, as_json)
    raise typer.Exit(0 if report.is_healthy else 1)


def _check_enrolled_directory(
    report: DiagnosticReport,
    credentials: Credentials,
    hosts: list[str],
    model: str | None,
    data: str | None,
    eval_data: str | None,
    task: str | None,
) -> None:
    description = check_credentials(report, credentials, hosts)
    if credentials.identity.role != "client":
        return
    if not (model or data or eval_data):
        report.add(
            "model, data", "not checked. Pass the --data and --model that `train` gets.", "skipped"
        )
    elif description is None:
        report.add("model, data", "not checked, because that needs the coordinator.", "skipped")
    else:
        require_torch("checking --model and --data")
        from fedwarden_client.diagnostics.workload import check_workload  # slow: it imports torch

        check_workload(report, credentials.directory, description, model, data, eval_data, task)


def _print_report(report: DiagnosticReport, directory: Path, as_json: bool) -> None:
    checks = [
        replace(check, detail=add_directory_option(check.detail, directory))
        for check in report.checks
    ]
    if as_json:
        print_json({"healthy": report.is_healthy, "checks": [*map(asdict, checks)]})
        return
    for check in checks:
        result = typer.style(f"{check.result:<8}", fg=_RESULT_COLORS.get(check.result))
        typer.echo(f"{result} {check.subject:<12} {escape_control_characters(check.detail)}")
