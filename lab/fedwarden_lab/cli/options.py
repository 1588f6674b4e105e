"""The options that `bench defence`, `bench tasks` and the `paper` commands share."""

from pathlib import Path
from typing import Annotated

import typer

OutputDirectoryOption = Annotated[
    Path, typer.Option("-d", "--dir", help="Output directory. Reuse it to resume.")
]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
JobsOption = Annotated[
    int, typer.Option(min=0, help="Concurrent runs; 0 means one per core, or four on a GPU.")
]
ReportOnlyOption = Annotated[
    bool, typer.Option("--report-only", help="Report the completed runs without running any.")
]
