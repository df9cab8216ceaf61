"""Many environments as one stream of arrays, whatever their kind is and wherever they run."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

from asyncrl.concurrency.tasks import running
from asyncrl.errors import ConfigError
from asyncrl.rollout.actor import Actor, environment_of
from asyncrl.rollout.drivers import Driver
from asyncrl.rollout.survey import Seat
from asyncrl.rollout.teams import Ready, Seating, Team, Wanted


class Seats:
    """Plays the actors' environments. A *seat* is one agent of one environment.

    Enter it with `async with`. Each turn of `async for` then gives the seats of one team that are
    ready, and `act` takes their actions. All that becomes ready meanwhile makes the next turn.
    """

    def __init__(
        self,
        actors: Sequence[Actor],
        *,
        team_of: Callable[[Any], str] | None = None,
        masks: bool = True,
        info: Sequence[str] = (),
        stack: bool = True,
        once: bool = False,
    ) -> None:
        if not actors:
            raise ValueError("Seats needs at least one actor")
        if isinstance(info, str):
            raise TypeError(f"info takes a list of keys, such as [{info!r}]")
        self._envs = [environment_of(actor) for actor in actors]
        self._tally = self._envs[0].tally
        members = self._envs[0].config.env.vector
        if once and members:
            raise ConfigError("Seats(once=True) plays single environments; remove env.vector")
        self._seating = Seating(team_of, Wanted(masks, tuple(info), stack), once)
        self._least_count = len(actors) * (members or 1)
        self._drivers = [Driver(env, n, self._seating) for n, env in enumerate(self._envs)]
        self._playing = 0
        self._waiting = 0
        """How many seats of this turn have had no action yet."""
        self._hand_out: Callable[[Any], None]
        self._exit = contextlib.AsyncExitStack()

    @property
    def count(self) -> int:
        """Every seat's number is below it. It grows when more agents play at once than before."""
        return max(self._least_count, self._seating.seats)

    def spaces(self, team: str) -> Seat:
        """Those of a team that has been ready."""
        return self._seating.teams[team].spaces

    async def __aenter__(self) -> Self:
        for env in self._envs:
            env.is_strict = True
        self._playing = len(self._drivers)
        await self._exit.enter_async_context(running(*map(self._keep, self._drivers)))
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._exit.__aexit__(*error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Ready:
        if self._waiting:
            raise RuntimeError("the seats that were ready still wait: call seats.act(actions)")
        if self._tally.resumed:
            await self._tally.resumed.wait()
        await asyncio.sleep(0)  # Inline environments and an inline model may await nothing else.
        while (team := self._next_team()) is None:
            await self._woken()
        teams = self._seating.teams
        teams[team.name] = teams.pop(team.name)  # The others come first next time.
        ready, self._hand_out = team.take()
        self._waiting = len(ready.seats)
        return ready

    def act(self, actions: Any) -> None:
        """One action for each seat that was ready, as its environment takes it."""
        if len(actions) != self._waiting:
            raise ValueError(f"{self._waiting} seats are ready, and got {len(actions)} actions")
        if self._waiting:
            self._waiting = 0
            self._hand_out(actions)

    async def wait_for_all(self) -> None:
        """Until no step is under way, so that the next turns have the outcome of every action."""
        while any(driver.pending is not None for driver in self._drivers):
            await self._woken()

    def _next_team(self) -> Team | None:
        if self._seating.error:
            raise self._seating.error
        for team in self._seating.teams.values():
            if team.receivers or (not self._playing and team.has_rows()):
                return team
        if self._playing:
            return None
        if self._seating.once:
            raise StopAsyncIteration
        raise RuntimeError("Seats plays only inside `async with`")

    async def _woken(self) -> None:
        self._seating.woken.clear()
        await self._seating.woken.wait()

    async def _keep(self, driver: Driver) -> None:
        await driver.keep()
        self._playing -= 1
        self._seating.wake()
