"""`fedwarden report`."""

from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import DirectoryOption, JsonOption, print_json
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.files import write_private_file
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.queries.dispatch import MAX_ROUND_NUMBER, Query
from fedwarden_server.queries.results import RunReport
from fedwarden_server.web import rendering


def report(
    file: Annotated[Path, typer.Argument(metavar="FILE.html", dir_okay=False)],
    round_number: Annotated[
        int | None,
        typer.Option("--round", min=1, max=MAX_ROUND_NUMBER, help="End the round matrix here."),
    ] = None,
    root: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Write the dashboard as one self-contained file. It holds scores: keep it from clients."""
    if file.suffix.lower() not in (".html", ".htm"):
        raise ConfigurationError(f"a report is a web page: name it {file.stem}.html.")
    result = open_backend(root).run_query(Query(topic="report", round=round_number))
    run_report = RunReport.model_validate(result)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_private_file(file, rendering.render_report(run_report).encode())
    rounds = [column.round for column in run_report.matrix] or [0]
    if as_json:
        print_json({"file": str(file), "first_round": rounds[0], "last_round": rounds[-1]})
    elif rounds[0] > 1:
        print(
            f"wrote {file}. Its matrix has rounds {rounds[0]} to {rounds[-1]}; --round moves that."
        )
    else:
        print(f"wrote {file}")
