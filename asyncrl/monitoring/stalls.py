"""Finding a server's hung models, and logging the stalls of a server or its run."""

import asyncio
from collections.abc import Mapping
from typing import NoReturn, TypeAlias

import msgspec

from asyncrl.config.schema import ServerTable
from asyncrl.log import log
from asyncrl.monitoring.records import Reading, Stall
from asyncrl.protocol.stats import KeyStats, ServerStats
from asyncrl.server.server import Server

Stalls: TypeAlias = dict[str, Stall]
"""Stalls, by the name of what has stalled."""

CHECK_SECONDS = 1.0
IF_NORMAL = "If that is normal, raise server.stall_seconds."


def hung_models(keys: Mapping[str, KeyStats], seconds: float) -> Stalls:
    return {
        f"the model {name!r}": Stall(
            f"The model {name!r} has been on one batch for {key.busy_seconds_now:.0f} s, "
            f"and {key.waiting_rows:,} more rows wait. {IF_NORMAL}",
            is_stuck=True,
        )
        for name, key in keys.items()
        if key.busy_seconds_now > seconds
    }


def stalls_of(reading: Reading, seconds: float = ServerTable.stall_seconds) -> list[Stall]:
    """The stalls in a reading. `seconds` is the threshold for a server that has no run."""
    return reading.run.stalls if reading.run else list(hung_models(reading.keys, seconds).values())


class StallLog:
    """Logs each stall when it begins, and when it ends."""

    def __init__(self) -> None:
        self.current: Stalls = {}

    def update(self, stalls: Stalls) -> None:
        for subject, stall in stalls.items():
            if subject not in self.current:
                log.warning("stalled", cause=stall.text)
        for subject in self.current:
            if subject not in stalls:
                log.info("no longer stalled", what=subject)
        self.current = stalls


async def keep_watching_models(server: Server, seconds: float) -> NoReturn:
    stalls = StallLog()
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        stalls.update(hung_models(msgspec.convert(server.stats(), ServerStats).keys, seconds))
