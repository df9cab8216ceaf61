"""Teams: the rows that their seats have gathered since the last turn, as columns."""

import asyncio
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from asyncrl.errors import ConfigError
from asyncrl.rollout.checks import casts_of, one_reward
from asyncrl.rollout.masks import Flags, Masks, as_array, flattened
from asyncrl.rollout.seats.columns import FIXED, Column, Numbers, observations_for
from asyncrl.rollout.seats.late_rewards import Hold
from asyncrl.rollout.survey import Seat

ONE_TEAM = "policy"

TeamOf = Callable[[Any], str]
Cast = Callable[[list[Any]], TeamOf | None]
"""A function from the agents that start an episode to the `TeamOf` for that episode."""
Receiver = Callable[[Any], object]
"""A function that takes one seat's action, or the actions of a vector's block of seats.

It is the environment's `Driver.resume`. In a game of several agents it is `GameScript._receive`,
which calls that.
"""


class Transitions(NamedTuple):
    """The outcomes of earlier actions. The arrays have a row for each action."""

    seats: Numbers
    rewards: NDArray[np.float32]
    terminated: Flags
    truncated: Flags
    info: dict[str, NDArray[np.float64]]
    last_observations: Any
    """A row for each transition that ended an episode. Others continue in `Ready.observations`."""
    last_masks: Flags | None


class Ready(NamedTuple):
    """The seats of one team that wait for an action. The arrays have a row for each."""

    team: str
    seats: Numbers
    observations: Any
    masks: Flags | None
    first: Flags
    """Whether the seat's episode begins here."""
    info: dict[str, NDArray[np.float64]]
    completed: Transitions


class Waiting(NamedTuple):
    """Who waits for the actions of one turn."""

    team: "Team"
    seats: int
    receivers: list[Any]
    """Each is a `Receiver`, or a `Lane` if the team `has_lanes`."""
    block_sizes: list[int]
    """For vectors: how many seats each receiver has."""

    def shares_of(self, actions: Any) -> Any:
        """Split the actions by receiver. Arrays are copied, as an environment may change them."""
        if self.block_sizes:
            edges = itertools.pairwise(itertools.accumulate(self.block_sizes, initial=0))
            return [actions[start:stop] for start, stop in edges]
        if not isinstance(actions, np.ndarray) or actions.dtype == object:
            return actions
        if actions.ndim == 1 and not isinstance(self.team.spaces.action_space, spaces.Box):
            return actions.tolist()
        own = actions.copy()
        return [own[row, ...] for row in range(len(own))]


class Wanted(NamedTuple):
    """The options of `Seats` that say what a row holds."""

    masks: bool | Literal["paired"]
    info: Sequence[str]
    stack: bool
    state: bool


class _Observed:
    """A column of observations, each with its mask or None."""

    def __init__(self, seat: Seat, wanted: Wanted, reader: Masks) -> None:
        space = seat.observation_space
        if seat.state_space is not None:
            space = spaces.Tuple([space, seat.state_space])
        self._are_paired = wanted.masks == "paired"
        self._observations = observations_for(space, wanted.stack and not self._are_paired)
        self._masks: list[Any] = []
        self._reader = reader
        self._as_array: Callable[[Any], NDArray[Any]] = as_array
        if isinstance(seat.action_space, spaces.Dict | spaces.Tuple):
            self._as_array = lambda mask: flattened(mask, seat.action_space, reader.width)

    def add(self, observation: Any, mask: Any) -> None:
        try:
            self._observations.add(observation)
            self._masks.append(None if mask is None else self._as_array(mask).copy())
        except Exception as error:
            raise _cannot_copy(error) from error

    def add_block(self, batch: Any, masks: Sequence[Any] | None, members: Numbers) -> None:
        try:
            self._observations.add_block(batch, members)
            own = [None] * len(members) if masks is None else [masks[m] for m in members.tolist()]
            self._masks += [None if mask is None else self._as_array(mask).copy() for mask in own]
        except Exception as error:
            raise _cannot_copy(error) from error

    def add_own(self, batch: NDArray[Any]) -> None:
        self._observations.add_own(batch)
        self._masks += [None] * len(batch)

    def take(self, are_last: bool) -> tuple[Any, Flags | None]:
        masks, self._masks = self._masks, []
        observations = self._observations.take(len(masks))
        if self._are_paired:
            return np.fromiter(zip(observations, masks, strict=True), object, len(masks)), None
        return observations, self._reader.stack(masks, are_last)


class Team:
    """The seats that share spaces and a turn. Scripts add rows, and `Seats` takes them.

    For each step, a script calls `complete` with the outcome. It then calls `offer` with the next
    observation, or `end` if the episode is over.
    """

    def __init__(self, name: str, spaces: Seat, wanted: Wanted) -> None:
        self.name = name
        self.spaces = spaces
        masks = Masks(spaces.action_space)
        self.wants_masks = bool(wanted.masks and masks.width)
        is_array = isinstance(spaces.observation_space, FIXED) and wanted.masks != "paired"
        self.has_plain_rows = is_array and wanted.stack and not wanted.info
        self.cast = casts_of(spaces.observation_space)
        self.has_lanes = False
        """Whether its environments are stepped together, by `step_lanes`."""
        self._keys = wanted.info
        self._offered = Column(np.intp)
        self._first = Column(bool)
        self._offered_info = [Column(np.float64) for _ in wanted.info]
        self._completed = Column(np.intp)
        self._rewards = Column(np.float32)
        self._terminated = Column(bool)
        self._truncated = Column(bool)
        self._completed_info = [Column(np.float64) for _ in wanted.info]
        self._current = _Observed(spaces, wanted, masks)
        self._last = _Observed(spaces, wanted, masks)
        self.free_seats: list[int] = []
        """The seats that agents have left. A seat's number always stays with its team."""
        self.playing: set[int] = set()
        """The seats of a game's agents that have joined the team, and not left."""
        self.most_playing = 0
        self.receivers: list[Receiver] = []
        self._block_sizes: list[int] = []

    def offer(
        self, seat: int, first: bool, observation: Any, mask: Any, info: Any, receiver: Receiver
    ) -> None:
        self._current.add(observation, mask)
        self._offered.add(seat)
        self._first.add(first)
        if self._keys:
            self._add_info(self._offered_info, info)
        self.receivers.append(receiver)

    def complete(
        self, seat: int, reward: float, terminated: bool, truncated: bool, info: Any
    ) -> None:
        self._completed.add(seat)
        self._rewards.add(reward)
        self._terminated.add(terminated)
        self._truncated.add(truncated)
        if self._keys:
            self._add_info(self._completed_info, info)

    def end(self, observation: Any, mask: Any) -> None:
        self._last.add(observation, mask)

    def add_ordinary_steps(
        self, seats: list[int], rewards: list[float], batch: Any, receivers: list[Any]
    ) -> None:
        """`complete` and `offer` at once, for plain rows in the middle of their episodes."""
        self._completed.add_list(seats)
        self._offered.add_list(seats)
        self._rewards.add_list(rewards)
        for flags in (self._terminated, self._truncated, self._first):
            flags.add_bytes(bytes(len(seats)))
        self._current.add_own(batch)
        self.receivers += receivers

    # The same for a vector. `members` picks from its arrays, which have a row for each member.

    def offer_block(
        self,
        members: Numbers,
        seats: Numbers,
        first: Flags,
        batch: Any,
        masks: Sequence[Any] | None,
        info: list[NDArray[np.float64]],
        receiver: Receiver,
    ) -> None:
        self._current.add_block(batch, masks, members)
        columns = self._offered, self._first, *self._offered_info
        for column, values in zip(columns, (seats, first, *info), strict=True):
            column.add_block(values, members)
        self.receivers.append(receiver)
        self._block_sizes.append(len(members))

    def complete_block(self, members: Numbers, *fields: NDArray[Any]) -> None:
        """`fields` are the seats, the rewards, both kinds of end flag, and the info's values."""
        columns = self._completed, self._rewards, self._terminated, self._truncated
        for column, values in zip((*columns, *self._completed_info), fields, strict=True):
            column.add_block(values, members)

    def end_block(self, members: Numbers, batch: Any, masks: Sequence[Any] | None) -> None:
        self._last.add_block(batch, masks, members)

    def read_block(self, info: Any, count: int) -> list[NDArray[np.float64]]:
        """The wanted values of a vector's info, with NaN for members that have given none."""
        if not self._keys:
            return []
        given = info if isinstance(info, Mapping) else {}
        everyone = np.ones(count, bool)
        return [
            np.where(given.get(f"_{key}", everyone), np.ravel(given.get(key, math.nan)), math.nan)
            for key in self._keys
        ]

    # The agent's side

    def has_rows(self) -> bool:
        return bool(self.receivers or len(self._completed))

    def take(self) -> tuple[Ready, Waiting]:
        """Remove the rows. Returns them, and who waits for their actions."""
        transitions = Transitions(
            self._completed.take(),
            self._rewards.take(),
            self._terminated.take(),
            self._truncated.take(),
            self._take_info(self._completed_info),
            *self._last.take(are_last=True),
        )
        ready = Ready(
            self.name,
            self._offered.take(),
            *self._current.take(are_last=False),
            self._first.take(),
            self._take_info(self._offered_info),
            transitions,
        )
        waiting = Waiting(self, len(ready.seats), self.receivers, self._block_sizes)
        self.receivers = []
        self._block_sizes = []
        return ready, waiting

    def _add_info(self, columns: list[Column], info: Any) -> None:
        for column, value in zip(columns, self._read(info), strict=True):
            column.add(value)

    def _take_info(self, columns: list[Column]) -> dict[str, NDArray[np.float64]]:
        return dict(zip(self._keys, map(Column.take, columns), strict=True)) if columns else {}

    def wanted_of(self, info: Any) -> dict[str, float]:
        return dict(zip(self._keys, self._read(info), strict=True))

    def _read(self, info: Any) -> list[float]:
        given = info if isinstance(info, Mapping) else {}
        try:
            return [
                math.nan if (value := given.get(key)) is None else one_reward(value)
                for key in self._keys
            ]
        except ValueError:
            values = {key: given.get(key) for key in self._keys}
            raise ConfigError(
                f"each of these in info must be one number: {values!r:.200}"
            ) from None


class Seating:
    """What the environments of one `Seats` share."""

    def __init__(
        self, team_of: TeamOf | None, cast: Cast | None, wanted: Wanted, once: bool, hold: Hold
    ) -> None:
        self.team_of = team_of
        self.cast = cast
        self.once = once
        self.teams: dict[str, Team] = {}
        self.seats = 0
        """How many seat numbers have been given out."""
        self.hold = hold
        self.error: ConfigError | None = None
        self.woken = asyncio.Event()
        self.wake = self.woken.set
        self.wanted = wanted

    def usual_team(self, agent: Any) -> str:
        return self.team_of(agent) if self.team_of else ONE_TEAM

    def team_for(self, agent: Any, spaces: Seat, name: str | None = None) -> Team:
        name = self.usual_team(agent) if name is None else name
        if name not in self.teams:
            self.teams[name] = Team(name, spaces, self.wanted)
        team = self.teams[name]
        if agent is not None and (difference := spaces.difference_from(team.spaces)):
            raise ConfigError(
                f"of the agents of the team {name!r}, {agent!r} {difference}; give it a team of "
                "its own, which for ppo is a key in settings.policies"
            )
        return team

    def seat_in(self, team: Team) -> int:
        if team.free_seats:
            seat = team.free_seats.pop()
        else:
            seat = self.seats
            self.seats += 1
        team.playing.add(seat)
        team.most_playing = max(team.most_playing, len(team.playing))
        return seat


def _cannot_copy(error: Exception) -> ConfigError:
    if isinstance(error, ConfigError):
        return ConfigError(str(error))
    return ConfigError(f"an observation or its action mask cannot be copied: {error}")
