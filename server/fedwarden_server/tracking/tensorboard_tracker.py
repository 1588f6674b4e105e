"""Appends metrics to a TensorBoard event file. The position is that file's size."""

import os
from pathlib import Path

from fedwarden_server.tracking.series import MetricBatch
from fedwarden_server.tracking.tracker import Tracker


class TensorBoardTracker(Tracker):
    """Writes one event file to the subdirectory `run_name` of `log_directory`."""

    name = "tensorboard"

    def __init__(self, log_directory: Path, run_name: str) -> None:
        self._path = log_directory / run_name / "events.out.tfevents.fedwarden"

    def resume(self, position: str) -> bool:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        size = int(position or 0)
        is_complete = self._path.stat().st_size >= size
        # Removes what a crash left after `position`, and the rounds that a restore has undone.
        os.truncate(self._path, size if is_complete else 0)
        return is_complete

    def write_batch(self, batch: MetricBatch) -> str:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=batch.time, step=batch.round)
        for key, value in batch.values.items():
            event.summary.value.add(tag=key, simple_value=value)
        with self._path.open("r+b") as file:
            writer = RecordWriter(file)
            if not file.seek(0, os.SEEK_END):
                # Without this version, a reader discards events when a late report lowers the step.
                header = Event(wall_time=batch.time, file_version="brain.Event:2")
                writer.write(header.SerializeToString())
            writer.write(event.SerializeToString())
            return str(file.tell())

    def finish_run(self) -> None:
        """Does nothing, because an event file has no status."""
