"""What a key's network sees of its seats, and the `Conventions` that decide it.

The conventions say how spaces are read, and so what the weights mean. Actors take them from the
server, since a worker may have been given another config than the run's own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.spaces.candidates import (
    CandidateObservations,
    Candidates,
    check_choices,
    check_valued,
)
from asyncrl.agents.spaces.observations import (
    ColumnAt,
    Features,
    Observations,
    Reader,
    has_key,
    without,
)
from asyncrl.agents.spaces.readers import Leaves, Packed

_FUNCTION = "conventions"
STATE = "state"
"""In `critic_only`, it stands for a PettingZoo game's `state()`."""


class Conventions(NamedTuple):
    channel_axis: str
    scale_wide_actions: bool
    candidates: str | None = None
    elapsed: str | None = None
    critic_only: Sequence[str] = ()
    past_opponents: float = 0.0
    reading: str = "features"
    """"features" for a built-in network. A user's gets "leaves", or "packed" if it collates."""
    state_size: int = 0
    """The length of the memory's state."""
    needs_game_state: bool = False
    context_steps: int = 0
    """For a memory on a `History`: how many steps before an unroll the learner needs."""

    @classmethod
    def of(cls, config: asyncrl.Config, **of_the_network: Any) -> "Conventions":
        names = "candidates", "elapsed", "critic_only", "past_opponents"
        settings = {name: value for name, value in vars(config.settings).items() if name in names}
        env = config.env
        return cls(env.channel_axis, env.scale_wide_actions, **settings, **of_the_network)

    def masks_option(self, masks: bool) -> bool | Literal["paired"]:
        """For `Seats`. A mask of candidates has a length of its own, which `Seats` cannot stack."""
        return "paired" if masks and self.candidates else masks

    def seats(
        self, actors: list[asyncrl.Actor], masks: bool, info: Sequence[str] = (), **options: Any
    ) -> asyncrl.Seats:
        """Seats whose observations a `View` reads."""
        return asyncrl.Seats(
            actors,
            masks=self.masks_option(masks),
            info=[*info, self.elapsed] if self.elapsed else info,
            stack=self.reading != "packed",
            state=self.needs_game_state,
            **options,
        )

    def elapsed_in(self, steps: asyncrl.Steps) -> NDArray[np.float32] | None:
        """The time that each step took. Nothing follows a terminated step, so it may give none."""
        if not self.elapsed:
            return None
        times = np.where(steps.terminated, 0, steps.info[self.elapsed])
        if wrong := times[~(times >= 0)].tolist():
            found = "is missing or NaN" if np.isnan(wrong[0]) else f"is {wrong[0]:g}"
            raise asyncrl.ConfigError(
                f"settings.elapsed needs the time that each step took, and info[{self.elapsed!r}] "
                f"{found}"
            )
        return times.astype(np.float32)


def expose_conventions(server: asyncrl.Server, conventions: Conventions) -> None:
    async def give() -> Conventions:
        return conventions

    server.expose(_FUNCTION, give)


async def servers_conventions(client: asyncrl.Client) -> Conventions:
    return Conventions(*await client.call(_FUNCTION))


def actors_seat(seat: asyncrl.Seat, critic_only: Sequence[str]) -> asyncrl.Seat:
    """The seat without what only the critic sees."""
    hidden = _hidden_keys(seat, critic_only)
    if not hidden:
        return dataclasses.replace(seat, state_space=None)
    space = without(seat.observation_space, hidden)
    if not space.spaces:
        raise asyncrl.ConfigError("settings.critic_only leaves the actor nothing to observe")
    observations = [{key: one[key] for key in space} for one in seat.observations]
    return dataclasses.replace(
        seat, observation_space=space, observations=observations, state_space=None
    )


def critics_space(seat: asyncrl.Seat, critic_only: Sequence[str]) -> spaces.Dict | None:
    """What only the critic sees."""
    parts = {key: seat.observation_space[key] for key in _hidden_keys(seat, critic_only)}
    if seat.state_space is not None:
        parts[STATE] = seat.state_space
    return spaces.Dict(parts) if parts else None


def _hidden_keys(seat: asyncrl.Seat, critic_only: Sequence[str]) -> list[str]:
    keys = [key for key in critic_only if key != STATE or seat.state_space is None]
    for key in keys:
        if not has_key(seat.observation_space, key):
            raise asyncrl.ConfigError(
                f"settings.critic_only names {key!r}, which is no key of the observation space "
                f"{seat.observation_space}"
            )
    return keys


class View(Reader):
    """Reads the observations of `Conventions.seats`.

    The features are the actor's columns, then the flags of any candidates, and then the critic's
    own columns. A model call gets none of the last.
    """

    def __init__(self, seat: asyncrl.Seat, conventions: Conventions, masks: bool) -> None:
        seen = actors_seat(seat, conventions.critic_only)
        key = conventions.candidates
        self._candidates = Candidates(seen, key) if key else None
        self._actor = reader_for(seen.observation_space, conventions, self._candidates)
        hidden = critics_space(seat, conventions.critic_only)
        self._critic = None if hidden is None else Observations(hidden, conventions.channel_axis)
        self.has_met_a_mask = False
        """Whether a mask of candidates has come. Those are among the features."""
        # `Seats` pairs an observation with the game's state, and then that pair with its mask.
        self._has_mask = conventions.masks_option(masks) == "paired"
        unmasked: tuple[int, ...] = (0,) if self._has_mask else ()
        self._own_path, self._state_path = unmasked, None
        if seat.state_space is not None:
            self._own_path, self._state_path = (*unmasked, 0), (*unmasked, 1)

    def read(self, column_at: ColumnAt) -> Features:
        def own_at(path: tuple[Any, ...]) -> Any:
            return column_at(self._own_path + path)

        def hidden_at(path: tuple[Any, ...]) -> Any:
            if self._state_path and path[0] == STATE:
                return column_at(self._state_path + path[1:])
            return own_at(path)

        features = self._actor.read(own_at if self._own_path else column_at)
        if self._candidates:
            counts = list(map(self._candidates.count, own_at((self._candidates.key,))))
            masks = column_at((1,)) if self._has_mask else [None] * len(counts)
            self.has_met_a_mask |= any(mask is not None for mask in masks)
            features = *features, self._candidates.flags(counts, masks)
        return (*features, *self._critic.read(hidden_at)) if self._critic else features

    def for_call(self, features: Features) -> Features:
        """The columns from which the model chooses actions."""
        features = self._without_the_critics(features)
        if self._candidates:
            check_choices(features[-1])
        return features

    def check_ends(self, steps: asyncrl.Steps) -> None:
        """Check the observations that a learner will bootstrap from."""
        if self._candidates:
            *_, flags = self._without_the_critics(steps.last_observations)
            last_steps = steps.lengths.cumsum() - 1
            check_valued(flags[~steps.terminated[last_steps]])

    def _without_the_critics(self, features: Features) -> Features:
        return features[: -self._critic.columns] if self._critic else features


def reader_for(space: Any, conventions: Conventions, candidates: Candidates | None) -> Reader:
    if conventions.reading == "packed":
        return Packed(space, only_its_keys=bool(conventions.critic_only))
    if conventions.reading == "leaves":
        return Leaves(space)
    if candidates:
        return CandidateObservations(candidates, space, conventions.channel_axis)
    return Observations(space, conventions.channel_axis)
