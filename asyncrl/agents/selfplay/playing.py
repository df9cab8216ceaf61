"""Self-play's actor: it plays training games, or arena games while those are wanted."""

import asyncio

import asyncrl
from asyncrl.agents.selfplay.loading import match_of
from asyncrl.agents.selfplay.settings import RIVAL, Settings


async def play(client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor) -> None:
    settings: Settings = config.settings
    match = match_of(settings)
    newcomer = client.model("newcomer")
    async with asyncio.TaskGroup() as tasks:
        judging = tasks.create_task(asyncrl.work_arena(client, "arena", match.arena_game))
        if settings.games_ahead is not None:
            await client.store.wait("games_allowed", at_least=await client.store.get("games", 0))
        await client.store.wait("mode", equals="training")
        key = _opponents_key(settings, actor.rng.random())
        opponent = newcomer if key == newcomer.key else client.model(key)
        positions, moves, result = await match.training_game(newcomer, opponent, actor.rng)
        if len(positions["value"]):
            await client.replay("positions").add_many(positions)
        await client.store.increment("games")
        figures = {"return_against_rival": result} if key == RIVAL else {}
        actor.report(steps=moves, episode_return=result, **figures)
        judging.cancel()  # An arena game that it was playing goes to another actor.


def _opponents_key(settings: Settings, draw: float) -> str:
    if draw < settings.self_play:
        return "newcomer"
    return RIVAL if draw < settings.self_play + settings.league else "best"


async def evaluate(
    client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor
) -> dict[str, float]:
    model = client.model(config.settings.evaluated)
    return await match_of(config.settings).evaluation_game(model, actor.rng, actor.id)
