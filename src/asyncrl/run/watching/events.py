"""A run's metrics as TensorBoard events."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class EventsFile:
    """tensorboardX's records, without its writer, which would start a thread and a queue."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "tensorboard" / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        self._records: Any = None

    def write(self, figures: Mapping[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=figures["env_steps"])
        for name, value in figures.items():
            if isinstance(value, int | float):
                event.summary.value.add(tag=name, simple_value=value)
        events = [event]
        with contextlib.suppress(OSError):  # metrics.jsonl has the same figures, and complains.
            if self._records is None:
                self._path.parent.mkdir(exist_ok=True)
                # RecordWriter would take a folder named like "s3:" for a bucket; ours is absolute.
                self._records = RecordWriter(str(self._path))
                # START makes TensorBoard drop what an earlier start wrote past its checkpoint.
                start = Event(step=event.step, session_log=SessionLog(status=SessionLog.START))
                events = [Event(wall_time=time.time(), file_version="brain.Event:2"), start, event]
            for one in events:
                self._records.write(one.SerializeToString())
            self._records.flush()

    def close(self) -> None:
        if self._records:
            with contextlib.suppress(OSError):
                self._records.close()
