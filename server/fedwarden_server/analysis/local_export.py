"""Computes the local tensors of an export in a child process, which keeps torch and the model's
code out of the coordinator."""

import subprocess
import sys
from pathlib import Path

from fedwarden_common.errors import FedwardenError, ModelError
from fedwarden_server.storage.directory import RunDirectory


def write_local_tensors(directory: RunDirectory, weights: Path, path: Path) -> None:
    """Write to `path` the local tensors that the run in `directory` scores `weights` with.

    Raises `ModelError` if the child process fails.
    """
    command = [sys.executable, "-P", "-m", __name__, *map(str, (directory.root, weights, path))]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise ModelError(f"cannot calibrate the local tensors for the export: {cause}")


if __name__ == "__main__":
    from fedwarden_server.analysis.evaluator import Evaluator

    root, weights_path, output_path = (Path(argument).resolve() for argument in sys.argv[1:])
    try:
        Evaluator(RunDirectory(root)).save_local_tensors(weights_path, output_path)
    except FedwardenError as error:
        sys.exit(str(error))
