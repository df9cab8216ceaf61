"""The commands that show how strong a self-play run has become."""

from typing import Annotated

import typer

from asyncrl.cli.options import Best, Json, Run, Sets
from asyncrl.cli.signals import run_until_interrupted
from asyncrl.config.agents import hook_of
from asyncrl.config.loading import parse_overrides
from asyncrl.run.folder import to_json, trained
from asyncrl.run.roles.seeding import prepare_process

app = typer.Typer()


@app.command()
def rate(
    run: Run,
    sets: Sets = None,
    games: Annotated[int, typer.Option(metavar="N", min=2, help="For each pair that meets.")] = 64,
    as_json: Json = False,
) -> None:
    """Play a self-play run's champions against each other, and print their Elo."""

    async def work() -> None:
        config, checkpoint = trained(run, parse_overrides(sets or []), best=False)
        rate_champions = hook_of(config, "rate_champions", "rate")
        prepare_process(config, config.server.threads)
        ratings = await rate_champions(config, checkpoint, games)
        if as_json:
            print(to_json({"ratings": ratings}))
            return
        print(f"{'version':>8}{'elo':>8}{'games':>8}")
        for rating in ratings:
            print(f"{rating['version']:>8}{round(rating['elo']):>8}{rating['games']:>8}")

    run_until_interrupted(work)


@app.command()
def play(
    run: Run,
    sets: Sets = None,
    second: Annotated[bool, typer.Option("--second", help="Let the run begin.")] = False,
    best: Best = False,
) -> None:
    """Play a game against a self-play run, in the terminal."""
    config, checkpoint = trained(run, parse_overrides(sets or []), best)
    play_with_person = hook_of(config, "play_with_person", "play")
    prepare_process(config, config.server.threads)
    play_with_person(config, checkpoint, int(second))
