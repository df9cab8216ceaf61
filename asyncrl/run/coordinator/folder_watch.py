"""Keeping a run's folder usable: when a resume is refused, and when the folder vanishes."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

from asyncrl.errors import RunError
from asyncrl.log import log
from asyncrl.run.claim import Claim
from asyncrl.run.coordinator.stopping import Stopping
from asyncrl.run.folder import SUMMARY

_CHECK_SECONDS = 0.5
_OLD_SUMMARY = f".{SUMMARY}.before"


class FolderWatch:
    """`is_under_way` says whether the run has made progress with this config."""

    def __init__(self, claim: Claim, stopping: Stopping, is_under_way: Callable[[], bool]) -> None:
        self._claim = claim
        self._folder = claim.folder
        self._stopping = stopping
        self._is_under_way = is_under_way
        self._is_resume = False

    def start(self, is_resume: bool) -> None:
        self._is_resume = is_resume
        with contextlib.suppress(FileNotFoundError):  # A summary says that the run is over.
            (self._folder / SUMMARY).replace(self._folder / _OLD_SUMMARY)

    async def keep_checking(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if not self._claim.is_whole():
                self._stopping.stop_in_a_hurry("failure")
            elif self._is_under_way():
                with contextlib.suppress(OSError):  # The next checkpoint tries again, and says so.
                    self._claim.adopt_config()

    def prepare_last_checkpoint(self) -> RunError | None:
        """Raises if no checkpoint may be taken.

        Returns an error to raise after it, if there is one.
        """
        if self._claim.is_taken():
            raise RunError(
                f"{self._folder} was removed while this run went on, and another run has the "
                "name now; this one has stopped without a checkpoint"
            )
        if not self._claim.is_whole():
            return self._remake()
        has_begun = self._claim.is_adopted or self._is_under_way()
        if self._is_resume and self._stopping.cause == "failure" and not has_begun:
            with contextlib.suppress(FileNotFoundError):
                (self._folder / _OLD_SUMMARY).replace(self._folder / SUMMARY)
            raise RunError("the resume failed as it began, and the run is as it was")
        (self._folder / _OLD_SUMMARY).unlink(missing_ok=True)
        return None

    def _remake(self) -> RunError:
        # A role may have failed over it first, and then that error is the one that is shown.
        log.error("the run's folder was removed or emptied", folder=str(self._folder))
        try:
            self._claim.remake()
        except OSError as error:
            raise RunError(f"cannot make {self._folder} again: {error.strerror}") from None
        return RunError(f"{self._folder} was lost, and has a new checkpoint; go on with --resume")
