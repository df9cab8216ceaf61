"""PPO's actors. They play in groups, and a group needs a slot in the queue for each item."""

import asyncio
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.ppo.unrolls import SHORTEST_UNROLL, Item, Unroll, group_sizes
from asyncrl.agents.spaces.actions import Actions
from asyncrl.agents.spaces.readers import Conventions, reader_for, servers_conventions
from asyncrl.agents.spaces.teams import MaskRecord, keys_by_agent

_SLOT_LEAD = 4
"""A group asks for its next slot this many steps before the end of its item.

It does not ask early if `max_lag` makes play and learning alternate. The learner would take the
waiting request as a sign that the queue is too small.
"""


async def play_together(
    client: asyncrl.Client, config: asyncrl.Config, actors: list[asyncrl.Actor]
) -> None:
    conventions = await servers_conventions(client)
    agents = await client.call("agents_per_game")  # `serving.py` exposes the functions.
    waiting = iter(actors)
    async with asyncio.TaskGroup() as groups:
        for size in group_sizes(config, len(actors), config.env.vector or agents):
            group = list(itertools.islice(waiting, size))
            groups.create_task(_play(client, config, conventions, group))


async def _play(
    client: asyncrl.Client,
    config: asyncrl.Config,
    conventions: Conventions,
    actors: list[asyncrl.Actor],
) -> None:
    settings: Settings = config.settings
    queue = client.queue("unrolls")
    players: dict[str, Player] = {}
    mask_record = MaskRecord(client)
    seats = asyncrl.Seats(
        actors,
        team_of=keys_by_agent(config),
        masks=settings.masks,
        info=["lives"] if settings.end_on_life_loss else [],
        stack=conventions.reading != "packed",
    )

    def see(ready: asyncrl.Ready) -> Player:
        if ready.team not in players:
            policy = client.model(ready.team)
            players[ready.team] = Player(policy, seats.spaces(ready.team), settings, conventions)
        players[ready.team].see(ready)
        return players[ready.team]

    def has_enough() -> bool:
        steps = sum(player.recorder.steps for player in players.values())
        is_late = any(player.is_late() for player in players.values())
        length = min(settings.unroll, SHORTEST_UNROLL) if is_late else settings.unroll
        return steps >= length * seats.count

    async with seats, asyncio.TaskGroup() as tasks:
        to_move = [see(await anext(seats))]
        await client.call("await_learner")  # Its first weights may not be those that are bound.
        slot = _Slot(queue, tasks)
        while True:
            await slot.granted.wait()
            next_slot = None
            moves = 0
            while not has_enough():
                for player in to_move:
                    actions = await player.choose(seats.count)
                    seats.act(actions)
                    moves += len(actions)
                moves_left = settings.unroll - moves / seats.count
                if moves_left <= _SLOT_LEAD and settings.max_lag > 1:
                    next_slot = next_slot or _Slot(queue, tasks)
                if settings.max_lag or moves_left > 2:
                    to_move = [see(await anext(seats))]
                else:  # The last moves go in step, so that none is left for the next version.
                    to_move = [see(ready) for ready in await seats.all_turns()]
            item = _item_of(players)
            for key, unroll in item.unrolls.items():
                if unroll.masks is not None:
                    await mask_record.note(key)
            slot.fill(item)
            slot = next_slot or _Slot(queue, tasks)


class _Slot:
    """Room in the queue for one item. A task waits for it and fills it, while play goes on."""

    def __init__(self, queue: Any, tasks: asyncio.TaskGroup) -> None:
        self.granted = asyncio.Event()
        self._item: asyncio.Future[Item] = asyncio.get_running_loop().create_future()
        self.fill = self._item.set_result
        tasks.create_task(self._hold(queue))

    async def _hold(self, queue: Any) -> None:
        async with queue.slot() as put:
            self.granted.set()
            await put(await self._item)


def _item_of(players: dict[str, "Player"]) -> Item:
    begun_at = {key: one.versions[0] for key, one in players.items() if one.versions}
    unrolls = {key: one.take_unroll() for key, one in players.items() if one.recorder.steps}
    for player in players.values():
        player.versions.clear()
    return Item(unrolls, begun_at)


class _Notes(NamedTuple):
    """What is recorded of a turn, with a row for each seat that acted."""

    actions: NDArray[Any]
    log_probabilities: NDArray[np.float32]
    versions: NDArray[np.int64]
    states: NDArray[np.float32] | None
    lives: NDArray[np.float64] | None


class Player:
    """Acts for the seats of one key, and records their steps. Call `see`, and then `choose`."""

    def __init__(
        self,
        policy: asyncrl.ModelHandle,
        spaces: asyncrl.Seat,
        settings: Settings,
        conventions: Conventions,
    ) -> None:
        self.recorder = asyncrl.Recorder(reader_for(spaces.observation_space, conventions))
        self.versions: list[int] = []
        """The version of each model call since the last item."""
        self._policy = policy.method("play").stamped  # `Network.play`, on the server
        self._settings = settings
        self._actions = Actions(spaces.action_space, conventions.scale_wide_actions)
        self._states = np.zeros((0, conventions.state_size), np.float32)
        """The memory of each seat."""

    def see(self, ready: asyncrl.Ready) -> None:
        self._ready = ready
        self._features = self.recorder.see(ready)

    async def choose(self, seat_count: int) -> NDArray[Any]:
        """Ask the model for the ready seats' actions, and return them in the environments' form."""
        ready = self._ready
        # Only the keywords that are needed, since a call of arrays alone is the quickest.
        keywords: dict[str, Any] = {} if ready.masks is None else {"mask": ready.masks}
        states = self._states_of(ready, seat_count)
        if states is not None:
            keywords["state"] = states
        outputs, version = await self._policy.many(*self._features, **keywords)
        actions, log_probabilities, *next_states = outputs
        if next_states:
            self._states[ready.seats] = next_states[0]
        self.versions.append(version)
        versions = np.full(len(actions), version)
        self.recorder.note(_Notes(actions, log_probabilities, versions, states, _lives(ready.info)))
        return self._actions.for_envs(actions)

    def is_late(self) -> bool:
        """Whether the item must be sent now, because one more version would put it at `max_lag`."""
        lag = self.versions[-1] - self.versions[0] if self.versions else 0
        return lag >= max(2, self._settings.max_lag - 1)

    def take_unroll(self) -> Unroll:
        steps = self.recorder.take(longest=self._settings.unroll)
        notes: _Notes = steps.notes
        terminated = steps.terminated
        if notes.lives is not None:
            terminated = terminated | (steps.info["lives"] < notes.lives)
        firsts = steps.lengths.cumsum() - steps.lengths
        return Unroll(
            lengths=steps.lengths,
            last_features=steps.last_observations,
            states=None if notes.states is None else notes.states[firsts],
            features=steps.observations,
            masks=steps.masks,
            actions=notes.actions,
            log_probabilities=notes.log_probabilities,
            versions=notes.versions,
            rewards=steps.rewards,
            terminated=terminated,
        )

    def _states_of(self, ready: asyncrl.Ready, seat_count: int) -> NDArray[np.float32] | None:
        rows, size = self._states.shape
        if not size:
            return None
        if rows < seat_count:
            self._states = np.pad(self._states, [(0, seat_count - rows), (0, 0)])
        states = self._states[ready.seats]
        states[ready.first] = 0
        return states


def _lives(info: dict[str, NDArray[np.float64]]) -> NDArray[np.float64] | None:
    if info and np.isnan(info["lives"]).any():
        raise asyncrl.ConfigError(
            'settings.end_on_life_loss needs info["lives"], which this environment does not give'
        )
    return info.get("lives")
