"""What a server reports of itself. `client.stats()` gives these as plain dicts.

Counts and seconds are totals since the server started, so a rate takes two readings.
"""

import msgspec


class KeyStats(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    versions: list[int]
    """The versions that are loaded: the newest, and any that a pin or a batch holds."""
    max_batch: int
    """For a while after a batch has run out of memory, this is lower than the bound value."""
    min_batch: int
    max_wait: float | None
    inline: bool = False
    """Whether batches run on the server's loop.

    If so, `loop_seconds` has `forward_seconds` in it.
    """
    device: str = ""
    """Where its batches run. Empty before the first, and for a model without `passes`."""
    paths: dict[str, int]
    """How many batches ran eager, compiled or captured."""
    rows: int
    batches: int
    forward_seconds: float
    wait_seconds: float
    """The time that rows waited for their batch, summed over the rows."""
    waiting_rows: int
    busy_seconds_now: float = 0.0
    """How long the oldest running forward pass has run, or 0.0 if there is none.

    A batch that was given up counts too, until a later batch has ended.
    """
    pasts: int = 0
    """How many tickets are alive, if the key has a `History`."""
    past_bytes: int = 0
    """The size of the entries that those reach."""
    max_past_bytes: int = 0


class QueueStats(msgspec.Struct, frozen=True, kw_only=True):
    size: int
    reserved: int
    """Items that were handed out, and are not yet confirmed."""
    held: int
    """Room that open slots and taken items use."""
    capacity: int
    waiting_puts: int
    waiting_gets: int


class ReplayStats(msgspec.Struct, frozen=True, kw_only=True):
    size: int
    capacity: int
    bytes: int
    inserts: int
    samples: int
    waiting_adds: int
    waiting_samples: int


class JobsStats(msgspec.Struct, frozen=True, kw_only=True):
    waiting: int
    leased: int


class StoreStats(msgspec.Struct, frozen=True, kw_only=True):
    keys: int
    bytes: int


class ServerStats(msgspec.Struct, frozen=True, kw_only=True):
    address: str
    seconds: float
    loop_seconds: float
    """The time in which the server's loop computed, or waited for a core."""
    clients: int
    keys: dict[str, KeyStats]
    queues: dict[str, QueueStats]
    replays: dict[str, ReplayStats]
    jobs: dict[str, JobsStats]
    store: StoreStats
