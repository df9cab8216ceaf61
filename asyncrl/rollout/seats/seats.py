"""Many environments as one stream of arrays, whatever their kind is and wherever they run."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from typing import Any, Literal, Self

from asyncrl.concurrency.tasks import running
from asyncrl.errors import ConfigError
from asyncrl.rollout.actor import Actor, environment_of
from asyncrl.rollout.seats.drivers import Driver
from asyncrl.rollout.seats.lanes import step_lanes
from asyncrl.rollout.seats.late_rewards import Hold
from asyncrl.rollout.seats.teams import (
    Cast,
    Ready,
    Receiver,
    Seating,
    Team,
    TeamOf,
    Waiting,
    Wanted,
)
from asyncrl.rollout.survey import Seat


class Seats:
    """Plays the actors' environments. A *seat* is one agent of one environment.

    Enter it with `async with`. Each turn of `async for` then gives the seats of one team that are
    ready, and `act` takes their actions. Seats that become ready meanwhile are in a later turn.
    """

    def __init__(
        self,
        actors: Sequence[Actor],
        *,
        team_of: TeamOf | None = None,
        cast: Cast | None = None,
        masks: bool | Literal["paired"] = True,
        info: Sequence[str] = (),
        stack: bool = True,
        state: bool = False,
        once: bool = False,
    ) -> None:
        if not actors:
            raise ValueError("Seats needs at least one actor")
        if isinstance(info, str):
            raise TypeError(f"info takes a list of keys, such as [{info!r}]")
        self._envs = [environment_of(actor) for actor in actors]
        self._tally = self._envs[0].tally
        table = self._envs[0].config.env
        members = table.vector
        if once and members:
            raise ConfigError("Seats(once=True) plays single environments; remove env.vector")
        wanted = Wanted(masks, tuple(info), stack, state)
        hold = Hold(math.inf if once else table.late_reward_steps)  # One episode does end.
        self._seating = Seating(team_of, cast, wanted, once, hold)
        self._least_count = len(actors) * (members or 1)
        self._drivers = [Driver(env, n, self._seating) for n, env in enumerate(self._envs)]
        self._stacks = stack
        self._playing = 0
        self._open_turns: list[Waiting] = []
        self._exit = contextlib.AsyncExitStack()

    @property
    def count(self) -> int:
        """The number of seats, with those of agents that have left and wait for late rewards."""
        return max(self._least_count, self._seating.seats)

    @property
    def agents(self) -> int:
        """The most agents that have played at once in each team, summed over the teams."""
        teams = self._seating.teams.values()
        return max(self._least_count, sum(team.most_playing for team in teams))

    def spaces(self, team: str) -> Seat:
        """The spaces of a team that has had a turn."""
        return self._seating.teams[team].spaces

    async def __aenter__(self) -> Self:
        for env in self._envs:
            env.is_strict = self._stacks
        self._playing = len(self._drivers)
        await self._exit.enter_async_context(running(*map(self._run, self._drivers)))
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._exit.__aexit__(*error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Ready:
        return self._turn_of(await self._await_a_team())

    async def all_turns(self) -> list[Ready]:
        """Wait until no step is under way, and give a turn for each team that is ready then."""
        await self._await_a_team()
        while any(driver.pending is not None for driver in self._drivers):
            await self._woken()
        return [self._turn_of(team) for team in self._ready_teams()]

    def act(self, actions: Any) -> None:
        """One action for each seat of the oldest open turn, as its environment takes it."""
        count = self._open_turns[0].seats if self._open_turns else 0
        if len(actions) != count:
            raise ValueError(f"{count} seats are ready, and got {len(actions)} actions")
        if not count:
            return
        waiting = self._open_turns.pop(0)
        shares = waiting.shares_of(actions)
        if waiting.team.has_lanes:
            step_lanes(waiting.team, waiting.receivers, shares)
        else:
            resume: Receiver
            for resume, share in zip(waiting.receivers, shares, strict=True):
                resume(share)  # `Driver.resume`

    async def _await_a_team(self) -> Team:
        if self._open_turns:
            raise RuntimeError("the seats that were ready still wait: call seats.act(actions)")
        if self._tally.resumed:
            await self._tally.resumed.wait()
        await asyncio.sleep(0)  # Inline environments and an inline model may await nothing else.
        while not (teams := self._ready_teams()):
            if self._playing:
                await self._woken()
            elif self._seating.once:
                raise StopAsyncIteration
            else:
                raise RuntimeError("Seats plays only inside `async with`")
        return teams[0]

    def _turn_of(self, team: Team) -> Ready:
        teams = self._seating.teams
        teams[team.name] = teams.pop(team.name)  # The others come first next time.
        ready, waiting = team.take()
        if waiting.seats:
            self._open_turns.append(waiting)
        return ready

    def _ready_teams(self) -> list[Team]:
        """The teams with a ready seat. With `once`, the last turns may have only transitions."""
        if self._seating.error:
            raise self._seating.error
        teams = self._seating.teams.values()
        return [team for team in teams if team.receivers or (not self._playing and team.has_rows())]

    async def _woken(self) -> None:
        self._seating.woken.clear()
        await self._seating.woken.wait()

    async def _run(self, driver: Driver) -> None:
        await driver.run()
        self._playing -= 1
        self._seating.wake()
