"""The options of `fedwarden predict`."""

from pathlib import Path
from typing import Annotated

import typer

from fedwarden_common.cli import require_torch
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.log import configure_logging
from fedwarden_common.user_code import parse_function_spec


def predict(
    export: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL.safetensors",
            exists=True,
            dir_okay=False,
            help="From `export`, or a client's final-model.safetensors.",
        ),
    ],
    data: Annotated[
        str,
        typer.Option(
            "--data",
            metavar="DATA",
            help="A .csv, a .parquet, an .npz, images or file.py:function. Labels are ignored.",
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Required if the export names no built-in."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="The run's task, if it is custom.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", dir_okay=False, help="Default: stdout.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy this column of the table too. Repeatable."),
    ] = None,
    prevalence: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="The positive class's frequency. Converts balanced scores to probabilities.",
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
) -> None:
    """Write a trained model's predictions for DATA as CSV, one row per example, in order."""
    configure_logging()
    if prevalence is not None and not 0 < prevalence < 1:
        raise ConfigurationError(f"--prevalence {prevalence:g} is not a fraction such as 0.06.")
    specs = [spec for spec in (data, model, task) if spec]
    files = [(parse_function_spec(spec) or (spec,))[0] for spec in specs]
    input_paths = [export, *(Path(file).expanduser() for file in files)]

    require_torch("`predict`")
    # These are slow, because they import torch.
    from fedwarden_common.prediction.output import open_output
    from fedwarden_common.prediction.predictor import Predictor

    with open_output(output, input_paths) as writer:
        predictor = Predictor(export, model, task, device, prevalence)
        for columns in predictor.iter_rows(data, keep or ()):
            writer.write_columns(columns)
