"""The `setup` service of docker-compose.yml. It runs before each start, and is idempotent.

It creates the run if there is none, and writes a token and a shard of the sample data to each
client's inbox. It has no network, and does not mount the volumes that hold clients' keys.
"""

import argparse
import os
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.errors import FedwardenError
from fedwarden_common.files import write_private_file
from fedwarden_server.admin.prepare_run import prepare_run
from fedwarden_server.identity.invitations import create_invitations
from fedwarden_server.settings.file import (
    apply_overrides,
    format_settings,
    parse_assignments,
    parse_settings,
)
from fedwarden_server.storage.directory import RunDirectory

MODEL, DATA = "small-cnn", "mnist-sample"
INBOXES = Path("/inboxes")
SHARD_SIZE = 2000
TOKEN_LIFETIME_SECONDS = 86400


def configure_run(root: Path, client_count: int, assignments: list[str]) -> None:
    """Creates or updates the run in `root`, for `client_count` clients and with `assignments`."""
    directory = RunDirectory(root)
    values = directory.settings.model_dump(exclude={"format"}) if directory.exists else {}
    defaults = [f"run.model={MODEL}", f"run.min_clients={client_count}"]
    overrides = parse_assignments([*defaults, *assignments])
    settings = parse_settings(apply_overrides(values, overrides), "setup")
    if directory.exists:
        write_private_file(directory.settings_file, format_settings(settings).encode())
    else:
        prepare_run(root, settings, settings.run.model, DATA, None, None, None, None)


def issue_tokens(directory: RunDirectory, inboxes: Path, names: list[str]) -> None:
    """Writes a token to `inboxes` for each client in `names` that has no valid one.

    Replacing expired tokens lets a stack restart after its certificates have expired. A revoked
    client gets none.
    """
    with closing(directory.open_journal()) as journal:
        for name in names:
            file = inboxes / name / "token"
            current = journal.invitations.find_unexpired(name, time.time())
            if (current and file.exists()) or (
                (client := journal.clients.find(name)) and client.revoked
            ):
                continue
            (token,) = create_invitations(
                directory, journal, [name], "client", TOKEN_LIFETIME_SECONDS, "setup"
            )
            write_private_file(file, token.encode())


def write_shards(names: list[str], poisoners: list[str]) -> None:
    """Writes a data shard for each client in `names`. Those of `poisoners` label each 4 as 9."""
    x, y = (tensor.numpy() for tensor in to_tensors(load(DATA, describe(DATA))))
    for index, name in enumerate(names):
        # With many clients the indices wrap around, and shards overlap.
        indices = (index * SHARD_SIZE + np.arange(SHARD_SIZE)) % len(x)
        labels = np.where(y[indices] == 4, 9, y[indices]) if name in poisoners else y[indices]
        temporary_path = INBOXES / name / "temporary.npz"
        np.savez(temporary_path, x=(x[indices] * 255).round().astype(np.uint8), y=labels)
        temporary_path.replace(temporary_path.with_name("data.npz"))


def main() -> None:
    """Parses the command line and provisions the run, the tokens and the shards."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--client", action="append", required=True)
    parser.add_argument("--poisoner", action="append", default=[], help="It labels each 4 as 9.")
    parser.add_argument("--set", action="append", default=[], metavar="TABLE.KEY=VALUE")
    options, root = parser.parse_args(), Path(os.environ["FEDWARDEN_DIR"])
    configure_run(root, len(options.client), options.set)
    issue_tokens(RunDirectory(root), INBOXES, options.client)
    write_shards(options.client, options.poisoner)
    poisoners = ", ".join(options.poisoner) or "nobody"
    print(f"{len(options.client)} clients have a token and data; {poisoners} labels each 4 as 9")
    port = os.environ.get("FEDWARDEN_WEB_PORT") or 7402
    print(f"on the host, the dashboard will be at http://127.0.0.1:{port}/")


if __name__ == "__main__":
    try:
        main()
    except FedwardenError as error:
        sys.exit(f"error: {error}")
