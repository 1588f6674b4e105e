"""`fedwarden export`."""

import itertools
import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from safetensors import safe_open

from fedwarden_common.cli import DirectoryOption, JsonOption, print_json
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.files import replace_atomically
from fedwarden_common.formatting import add_directory_option
from fedwarden_common.log import escape_control_characters
from fedwarden_common.metrics import format_headline
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.queries.dispatch import MAX_ROUND_NUMBER


def export(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE.safetensors]",
            dir_okay=False,
            help="Default: model.safetensors or, if that exists, model-2.safetensors and so on.",
        ),
    ] = None,
    round_number: Annotated[
        int | None,
        typer.Option("--round", min=0, max=MAX_ROUND_NUMBER, help="An earlier retained round."),
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="The round with the best primary metric.")
    ] = False,
    root: DirectoryOption = Path(),
    as_json: JsonOption = False,
) -> None:
    """Save the newest model that passed analysis. Load it with `safetensors.torch.load_file`.

    If that model is far worse than the best one, or the run stopped early, save the best one.
    """
    file = file or _choose_unused_path()
    if file.suffix != ".safetensors":
        raise ConfigurationError(
            f"the model is saved as safetensors: name it {file.stem}.safetensors."
        )
    backend = open_backend(root)
    with replace_atomically(file) as temporary_path:
        backend.export_model(round_number, temporary_path, best=best)
        with safe_open(temporary_path, framework="np") as model_file:
            metadata = model_file.metadata()
        if best and "metrics" not in metadata:
            raise ConfigurationError("the coordinator is too old for --best. Upgrade it.")
    exported_round, metrics = int(metadata["round"]), json.loads(metadata.get("metrics", "{}"))
    if warning := metadata.get("caution"):
        print(f"warning: {warning}.", file=sys.stderr)
    if exported_round == 0 and round_number is None:
        print("warning: this is the initial model, which no client has trained.", file=sys.stderr)
    if reason := metadata.get("selection"):
        advice = add_directory_option("`fedwarden export --round ROUND` saves another round", root)
        print(f"note: {escape_control_characters(reason)}. {advice}.", file=sys.stderr)
    if as_json:
        print_json({"file": str(file), "round": exported_round, "metrics": metrics})
        return
    headline = escape_control_characters(
        format_headline(metrics, metadata.get("primary_metric", ""))
    )
    print(f"saved the model of round {exported_round} as {file}" + (headline and f" ({headline})"))


def _choose_unused_path() -> Path:
    """Returns a default path that overwrites nothing, such as the initial weights."""
    stems = itertools.chain(["model"], (f"model-{count}" for count in itertools.count(2)))
    return next(path for stem in stems if not (path := Path(f"{stem}.safetensors")).exists())
