"""A run's metrics as TensorBoard events."""

import contextlib
import io
import os
import time
from pathlib import Path
from typing import Any

from asyncrl.monitoring.records import Line


class EventsFile:
    """Writes TensorBoard's records directly. The usual writers import torch, and start a thread."""

    def __init__(self, folder: Path) -> None:
        # Not at the top, since workers import this module; nor later, when it would stall calls.
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._kinds: Any = event_pb2
        self._writer = RecordWriter
        self._path = folder / "tensorboard" / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        self._whole_bytes = 0
        """The file's size up to its last whole record.

        TensorBoard reads nothing past a cut record.
        """

    def write(self, figures: Line) -> None:
        kinds = self._kinds
        now = time.time()
        step = figures["env_steps"]
        # An evaluation belongs to the step of the weights that it judged.
        judged_at = figures.get("eval_env_steps", step)
        by_step = {at: kinds.Event(wall_time=now, step=at) for at in (step, judged_at)}
        for name, value in figures.items():
            if isinstance(value, int | float):
                event = by_step[judged_at if name.startswith("eval_") else step]
                event.summary.value.add(tag=name, simple_value=value)
        events = list(by_step.values())
        if not self._whole_bytes or not os.path.exists(self._path):
            # START makes TensorBoard drop what an earlier start wrote past its checkpoint.
            start = kinds.SessionLog(status=kinds.SessionLog.START)
            events[:0] = [
                kinds.Event(wall_time=now, file_version="brain.Event:2"),
                kinds.Event(wall_time=now, step=step, session_log=start),
            ]
        records = io.BytesIO()
        for event in events:
            self._writer(records).write(event.SerializeToString())
        with contextlib.suppress(OSError):  # metrics.jsonl has the same figures, and complains.
            self._append(records.getvalue())

    def _append(self, records: bytes) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            start = min(self._whole_bytes, file.tell())  # Someone may have deleted it, for room.
            file.truncate(start)
            file.write(records)
        self._whole_bytes = start + len(records)
