"""The analysis worker: reads settings and then jobs from stdin, and writes JSON Lines to stdout."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from pydantic import TypeAdapter

from fedwarden_common.errors import FedwardenError
from fedwarden_server.allocator import reuse_freed_memory
from fedwarden_server.analysis.job_runner import JobRunner
from fedwarden_server.analysis.jobs import FitJob, Job, WorkerMessage
from fedwarden_server.settings.schema import Settings
from fedwarden_server.storage.directory import RunDirectory


class _ForwardingHandler(logging.Handler):
    """Sends each record to the coordinator, which writes it in the format of its log."""

    def __init__(self, send_message: Callable[[WorkerMessage], None]) -> None:
        super().__init__()
        self._send_message = send_message

    def emit(self, record: logging.LogRecord) -> None:
        entry = record.levelname, vars(record).get("event", "notice"), record.getMessage()
        self._send_message(WorkerMessage(log_entry=entry))


def _read_until_eof(lines: SimpleQueue[str]) -> None:
    for line in sys.stdin:
        if line.endswith("\n"):  # a partial line means that the coordinator died
            lines.put(line)
    os._exit(0)  # EOF: the coordinator has exited, so abandon the current job


def main(root: Path) -> None:
    """Serve jobs for the run directory `root` until stdin is closed."""
    reuse_freed_memory()
    output = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # the user's model may print
    lines: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_read_until_eof, args=(lines,), daemon=True).start()

    def send_message(message: WorkerMessage) -> None:
        try:
            print(message.model_dump_json(), file=output, flush=True)
        except BrokenPipeError:
            os._exit(0)  # the coordinator has exited

    logger = logging.getLogger("fedwarden")
    logger.handlers, logger.propagate = [_ForwardingHandler(send_message)], False
    logger.setLevel(logging.INFO)
    directory = RunDirectory(root)
    directory.settings = Settings.model_validate_json(lines.get())
    job_adapter = TypeAdapter[Job | FitJob](Job | FitJob)
    try:
        runner = JobRunner(
            directory, lambda client: send_message(WorkerMessage(current_client=client))
        )
        while True:
            job = job_adapter.validate_json(lines.get())
            result = runner.fit_step(job) if isinstance(job, FitJob) else runner.run(job)
            send_message(WorkerMessage(result=result))
    except FedwardenError as error:
        send_message(WorkerMessage(error=str(error)))
        os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
