"""The report of `fedwarden doctor`, and the checks that apply to any directory."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedwarden_common.errors import FedwardenError
from fedwarden_common.layout import TensorSpec
from fedwarden_common.tensors import get_numpy_dtype

CheckResult = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class DiagnosticCheck:
    """The result of checking one `subject`, such as "address" or "clock"."""

    subject: str
    result: CheckResult
    detail: str  # the finding and, unless the result is "ok", the fix


class DiagnosticReport:
    """The results of the checks, in the order in which they ran."""

    def __init__(self) -> None:
        self.checks: list[DiagnosticCheck] = []

    @property
    def is_healthy(self) -> bool:
        """Whether no check has failed."""
        return all(check.result != "failed" for check in self.checks)

    def add(self, subject: str, detail: str, result: CheckResult = "ok") -> None:
        """Records `result` for `subject`, with `detail` as its message."""
        self.checks.append(DiagnosticCheck(subject, result, detail))

    @contextmanager
    def catch_errors(self, subject: str, result_on_error: CheckResult = "failed") -> Iterator[None]:
        """Records a `FedwardenError` or `OSError` in the block as the result for `subject`."""
        try:
            yield
        except FedwardenError as error:
            self.add(subject, str(error), result_on_error)
        except OSError as error:
            fix = "Check that it exists, and run this as the user who owns it."
            self.add(
                subject, f"cannot read {error.filename}: {error.strerror}. {fix}", result_on_error
            )

    def check_key_is_private(self, path: Path) -> None:
        """Records whether only the owner can access the key file at `path`."""
        if os.name == "posix" and path.stat().st_mode & 0o077:
            self.add("key", f"others have access to {path}. Run `chmod 600 {path}`.", "failed")
        else:
            self.add("key", f"only its owner can read {path}")

    def check_disk_space(self, directory: Path, required_bytes: int) -> None:
        """Records whether `directory` is writable and has `required_bytes` free."""
        free_bytes = shutil.disk_usage(directory).free
        usage = f"{free_bytes / 1e6:,.0f} MB free in {directory}"
        usage += f"; the run needs {required_bytes / 1e6:,.0f} MB"
        if not os.access(directory, os.W_OK):
            self.add("disk", f"cannot write to {directory}. Run as the user who owns it.", "failed")
        elif free_bytes < required_bytes:
            self.add("disk", f"{usage}. Free some space.", "warning")
        else:
            self.add("disk", usage)


def count_tensor_bytes(specs: Iterable[TensorSpec]) -> int:
    """Returns the total stored size of the tensors in `specs`."""
    return sum(spec.size * get_numpy_dtype(spec.dtype).itemsize for spec in specs)
