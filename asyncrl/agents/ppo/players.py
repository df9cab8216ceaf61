"""Choosing the actions of one team: for a key that learns, and for its earlier versions."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.ppo.unrolls import Contexts, Unroll
from asyncrl.agents.spaces.actions import Actions
from asyncrl.agents.spaces.observations import Features
from asyncrl.agents.spaces.views import Conventions, View

_MOST_PINS = 2


class Drawn(NamedTuple):
    """Sampled actions, with a row for each seat that acted."""

    actions: NDArray[Any]
    log_probabilities: NDArray[np.float32]
    versions: NDArray[np.int64]
    states: NDArray[np.float32] | None
    """The memory before the step."""
    lives: NDArray[np.float64] | None = None
    seats: NDArray[np.intp] | None = None
    first: NDArray[np.bool] | None = None
    """Whether the step began its episode. This and `seats` are only for `Contexts`."""


@dataclass
class Player:
    """Acts for the seats of one team, and keeps their memory. Call `see`, and then `choose`."""

    policy: asyncrl.ModelHandle
    spaces: asyncrl.Seat
    settings: Settings
    conventions: Conventions

    def __post_init__(self) -> None:
        self._play = self.policy.method("play").stamped  # `Network.play`, on the server
        self._view = View(self.spaces, self.conventions, self.settings.masks)
        self._actions = Actions(self.spaces.action_space, self.conventions.scale_wide_actions)
        self._states = np.zeros((0, self.conventions.state_size), np.float32)
        self._pasts: dict[int, asyncrl.Past] = {}
        """Each seat's memory is a state, or with a transformer a past on the server."""

    def see(self, ready: asyncrl.Ready) -> None:
        self._ready = ready
        self._features = self._view(ready.observations)

    async def choose(self, seat_count: int) -> Any:
        """Ask the model for the ready seats' actions, and return them in the environments' form."""
        drawn = await self._draw(self._play, self._ready, self._features, seat_count)
        return self._actions.for_envs(drawn.actions)

    async def _draw(
        self, play: asyncrl.ModelHandle, ready: asyncrl.Ready, features: Features, seat_count: int
    ) -> Drawn:
        # Only the keywords that are needed, since a call of arrays alone is the quickest.
        keywords: dict[str, Any] = {} if ready.masks is None else {"mask": ready.masks}
        inputs = self._view.for_call(features)
        states = None
        if self.conventions.context_steps:
            seats = ready.seats.tolist()
            pairs = zip(seats, ready.first.tolist(), strict=True)
            pasts = [None if is_first else self._pasts[seat] for seat, is_first in pairs]
            (outputs, pasts), version = await play.many(*inputs, **keywords, past=pasts)
            self._pasts.update(zip(seats, pasts, strict=True))
        else:
            states = self._states_of(ready, seat_count)
            if states is not None:
                keywords["state"] = states
            outputs, version = await play.many(*inputs, **keywords)
        actions, log_probabilities, *next_states = outputs
        if next_states:
            self._states[ready.seats] = next_states[0]
        return Drawn(actions, log_probabilities, np.full(len(actions), version), states)

    def _states_of(self, ready: asyncrl.Ready, seat_count: int) -> NDArray[np.float32] | None:
        rows, size = self._states.shape
        if not size:
            return None
        if rows < seat_count:
            self._states = np.pad(self._states, [(0, seat_count - rows), (0, 0)])
        states = self._states[ready.seats]
        states[ready.first] = 0
        return states


class RecordingPlayer(Player):
    """The player of a key that learns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.recorder = asyncrl.Recorder(self._view)
        self._contexts = Contexts(self.conventions.context_steps)
        self.versions: list[int] = []
        """The version of each model call since the last item."""

    def see(self, ready: asyncrl.Ready) -> None:
        self._ready = ready
        self._features = self.recorder.see(ready)

    async def choose(self, seat_count: int) -> Any:
        drawn = await self._draw(self._play, self._ready, self._features, seat_count)
        self.versions.append(drawn.versions.item(0))
        if self.settings.end_on_life_loss:
            drawn = drawn._replace(lives=_lives(self._ready))
        if self.conventions.context_steps:
            drawn = drawn._replace(seats=self._ready.seats, first=self._ready.first)
        self.recorder.note(drawn)
        return self._actions.for_envs(drawn.actions)

    @property
    def has_met_a_mask(self) -> bool:
        return self._view.has_met_a_mask

    def is_late(self) -> bool:
        """Whether the item must be sent now, because one more version would put it at `max_lag`."""
        lag = self.versions[-1] - self.versions[0] if self.versions else 0
        return lag >= max(2, self.settings.max_lag - 1)

    def take_unroll(self) -> Unroll:
        steps = self.recorder.take(longest=self.settings.unroll)
        self._view.check_ends(steps)
        drawn: Drawn = steps.notes
        terminated = steps.terminated
        if drawn.lives is not None:
            terminated = terminated | (steps.info["lives"] < drawn.lives)
        firsts = steps.lengths.cumsum() - steps.lengths
        unroll = Unroll(
            lengths=steps.lengths,
            last_features=steps.last_observations,
            states=None if drawn.states is None else drawn.states[firsts],
            features=steps.observations,
            masks=steps.masks,
            actions=drawn.actions,
            log_probabilities=drawn.log_probabilities,
            versions=drawn.versions,
            rewards=steps.rewards,
            terminated=terminated,
            elapsed=self.conventions.elapsed_in(steps),
        )
        if drawn.seats is None or drawn.first is None:
            return unroll
        return self._contexts.add_to(
            unroll, drawn.seats[firsts].tolist(), drawn.first[firsts].tolist()
        )


class _Pin(NamedTuple):
    play: asyncrl.ModelHandle
    seats: set[int]
    """Those whose episodes this version plays."""
    exit: contextlib.AsyncExitStack


class PastPlayer(Player):
    """The player of a past key. A seat keeps one version for its whole episode."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.wants_another = True
        """Whether new episodes should move on to the version that the key has by now."""
        self._pins: list[_Pin] = []
        """Oldest first. New episodes get the last."""

    async def choose(self, seat_count: int) -> Any:
        ready = self._ready
        done = ready.completed
        starting = ready.seats[ready.first].tolist()
        leaving = done.seats[done.terminated | done.truncated].tolist()
        for pin in self._pins:
            pin.seats.difference_update(starting, leaving)
        await self._renew_pins()
        self._pins[-1].seats.update(starting)

        async def draw(pin: _Pin, rows: NDArray[np.intp]) -> Drawn:
            masks = None if ready.masks is None else ready.masks[rows]
            own = ready._replace(seats=ready.seats[rows], masks=masks, first=ready.first[rows])
            features = tuple(column[rows] for column in self._features)
            return await self._draw(pin.play, own, features, seat_count)

        shares = [(p, np.flatnonzero(np.isin(ready.seats, list(p.seats)))) for p in self._pins]
        drawn = await asyncio.gather(*(draw(pin, rows) for pin, rows in shares if len(rows)))
        order = np.concatenate([rows for _, rows in shares]).argsort()
        return self._actions.for_envs(np.concatenate([one.actions for one in drawn])[order])

    async def aclose(self) -> None:
        while self._pins:
            await self._pins.pop().exit.aclose()

    async def _renew_pins(self) -> None:
        for pin in [pin for pin in self._pins[:-1] if not pin.seats]:
            self._pins.remove(pin)
            await pin.exit.aclose()
        if self.wants_another and len(self._pins) < _MOST_PINS:
            self.wants_another = False
            stack = contextlib.AsyncExitStack()
            play = await stack.enter_async_context(self._play.pinned())
            self._pins.append(_Pin(play, set(), stack))


def _lives(ready: asyncrl.Ready) -> NDArray[np.float64]:
    if np.isnan(ready.info["lives"]).any():
        raise asyncrl.ConfigError(
            'settings.end_on_life_loss needs info["lives"], which this environment does not give'
        )
    return ready.info["lives"]
