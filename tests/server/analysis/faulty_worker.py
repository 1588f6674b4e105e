"""An analysis worker that injects the fault named by its first argument."""

import os
import signal
import sys
import time
from pathlib import Path

from fedwarden_common.log import log
from fedwarden_common.tensors import TensorFile
from fedwarden_server.analysis import worker
from fedwarden_server.analysis.job_runner import JobRunner

SENTINEL = 777
fault, root = sys.argv[1], Path(sys.argv[-1])
original_run = JobRunner.run


def run_with_fault(self, job):
    updates = [u for u in getattr(job, "updates", ()) if u.client not in job.unanalysable_clients]
    faulty_updates = [
        u for u in updates if TensorFile(u.weights).read_tensor("bias")[0] == SENTINEL
    ]
    if fault == "dies in shared work" and faulty_updates:
        raise ArithmeticError
    if fault == "cannot evaluate" and job.kind == "evaluation":
        raise ArithmeticError
    for index, update in enumerate(updates):
        self._on_progress(update.client)
        if update in faulty_updates:
            log("info", "analysis.test", f"about to fail at {update.client}")
        if fault == "hangs" and update in faulty_updates:
            time.sleep(3600)
        if (fault == "dies" and update in faulty_updates) or (
            fault == "runs out of memory" and index > 1
        ):
            os.kill(os.getpid(), signal.SIGKILL)
    self._on_progress(None)
    return original_run(self, job)


JobRunner.run = run_with_fault
worker.main(root)
