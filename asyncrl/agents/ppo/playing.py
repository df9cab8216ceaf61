"""PPO's actors. They play in groups, and a group needs a slot in the queue for each item."""

import asyncio
import contextlib
import functools
import itertools
import logging

import asyncrl
from asyncrl.agents.ppo.past import SUFFIX, cast_of
from asyncrl.agents.ppo.players import PastPlayer, Player, RecordingPlayer
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.ppo.unrolls import SHORTEST_UNROLL, Item, group_sizes
from asyncrl.agents.spaces.teams import MaskRecord, key_of, keys_by_agent
from asyncrl.agents.spaces.views import Conventions, servers_conventions

_log = logging.getLogger("asyncrl")

_SLOT_LEAD = 4
"""A group asks for its next slot this many steps before the end of its item.

It does not ask early if `max_lag` makes play and learning alternate. The learner would take the
waiting request as a sign that the queue is too small.
"""


async def play_together(
    client: asyncrl.Client, config: asyncrl.Config, actors: list[asyncrl.Actor]
) -> None:
    conventions = await servers_conventions(client)
    agents, ranks = await client.call("agents_and_ranks")  # `serving.py` exposes the functions.
    waiting = iter(actors)
    async with asyncio.TaskGroup() as groups:
        for size in group_sizes(config, len(actors), config.env.vector or agents, ranks):
            group = list(itertools.islice(waiting, size))
            play = _play_through_losses if conventions.context_steps else _play
            groups.create_task(play(client, config, conventions, group, ranks))


async def _play_through_losses(
    client: asyncrl.Client,
    config: asyncrl.Config,
    conventions: Conventions,
    actors: list[asyncrl.Actor],
    ranks: int,
) -> None:
    """A group whose pasts are lost starts new episodes. Other groups may use another server."""
    while True:
        try:
            return await _play(client, config, conventions, actors, ranks)
        except* asyncrl.SessionLost as errors:
            _log.warning("actors start new episodes: %r", str(errors.exceptions[0]))


async def _play(
    client: asyncrl.Client,
    config: asyncrl.Config,
    conventions: Conventions,
    actors: list[asyncrl.Actor],
    ranks: int,
) -> None:
    settings: Settings = config.settings
    queue = client.queue("unrolls")
    mask_record = MaskRecord(client)
    cast = None
    if conventions.past_opponents:
        usual_key = functools.partial(key_of, policies=settings.policies)
        cast = cast_of(conventions.past_opponents, usual_key, actors[0].rng)
    info = ["lives"] if settings.end_on_life_loss else []
    seats = conventions.seats(
        actors, settings.masks, info, team_of=keys_by_agent(config), cast=cast
    )
    players: dict[str, RecordingPlayer] = {}
    past_players: dict[str, PastPlayer] = {}
    pins = contextlib.AsyncExitStack()

    def new_player(team: str) -> Player:
        arguments = client.model(team), seats.spaces(team), settings, conventions
        if cast and team.endswith(SUFFIX):
            past_players[team] = PastPlayer(*arguments)
            pins.push_async_callback(past_players[team].aclose)
            return past_players[team]
        players[team] = RecordingPlayer(*arguments)
        return players[team]

    def see(ready: asyncrl.Ready) -> Player:
        player = players.get(ready.team) or past_players.get(ready.team) or new_player(ready.team)
        player.see(ready)
        return player

    def has_enough() -> bool:
        steps = sum(player.recorder.steps for player in players.values())
        is_late = any(player.is_late() for player in players.values())
        length = min(settings.unroll, SHORTEST_UNROLL) if is_late else settings.unroll
        return steps >= length * seats.agents

    async with pins, seats, asyncio.TaskGroup() as tasks:
        to_move = [see(await anext(seats))]
        # Its first weights may not be those that are bound.
        if await client.call("await_learner") != ranks:
            return  # The runner calls `play_together` again, which makes groups of the right size.
        slot = _Slot(queue, tasks)
        while True:
            await slot.granted.wait()
            next_slot = None
            moves = 0
            while not has_enough():
                for player in to_move:
                    actions = await player.choose(seats.count)
                    seats.act(actions)
                    if isinstance(player, RecordingPlayer):
                        moves += len(actions)
                moves_left = settings.unroll - moves / seats.agents
                if moves_left <= _SLOT_LEAD and settings.max_lag > 1:
                    next_slot = next_slot or _Slot(queue, tasks)
                if settings.max_lag or moves_left > 2:
                    to_move = [see(await anext(seats))]
                else:  # The last moves go in step, so that none is left for the next version.
                    to_move = [see(ready) for ready in await seats.all_turns()]
            item = _item_of(players)
            for key, unroll in item.unrolls.items():
                if unroll.masks is not None or players[key].has_met_a_mask:
                    await mask_record.note(key)
            slot.fill(item)
            for past_player in past_players.values():
                past_player.wants_another = True
            slot = next_slot or _Slot(queue, tasks)


class _Slot:
    """Room in the queue for one item. A task waits for it and fills it, while play goes on."""

    def __init__(self, queue: asyncrl.QueueHandle, tasks: asyncio.TaskGroup) -> None:
        self.granted = asyncio.Event()
        self._item: asyncio.Future[Item] = asyncio.get_running_loop().create_future()
        self.fill = self._item.set_result
        tasks.create_task(self._hold(queue))

    async def _hold(self, queue: asyncrl.QueueHandle) -> None:
        async with queue.slot() as put:
            self.granted.set()
            await put(await self._item)


def _item_of(players: dict[str, RecordingPlayer]) -> Item:
    begun_at = {key: one.versions[0] for key, one in players.items() if one.versions}
    unrolls = {key: one.take_unroll() for key, one in players.items() if one.recorder.steps}
    for player in players.values():
        player.versions.clear()
    return Item(unrolls, begun_at)
