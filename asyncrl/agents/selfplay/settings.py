"""Self-play's `[settings]`. docs/agents/selfplay.md describes them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

import asyncrl
from asyncrl.agents.selfplay.games.spiel import load_game
from asyncrl.agents.settings import Count, Fraction, Positive, Size, Weight

RIVAL = "rival"
"""The key that has an earlier champion's weights, in a run with a league."""
_PROBLEMS = "tsp", "jobshop"


@dataclass
class Settings:
    game: str = "tsp"
    game_kwargs: dict[str, Any] = field(default_factory=dict)
    network: str | None = None
    network_kwargs: dict[str, Any] = field(default_factory=dict)
    cities: Annotated[int, Meta(ge=3)] = 10
    jobs: Annotated[int, Meta(ge=2)] = 6
    machines: Size = 6
    against: Literal["length", "replies"] = "replies"
    replies: Literal["greedy", "sampled"] = "greedy"
    residual: bool = False
    symmetries: bool = False
    simulations: Size = 16
    considered: Size = 16
    full_searches: Annotated[float, Meta(gt=0, le=1)] = 1.0
    cheap_simulations: Count = 4
    reuse_tree: bool = False
    value_lambda: Fraction = 1.0
    self_play: Fraction = 0.2
    league: Fraction = 0.0
    opening_moves: Count = 2
    capacity: Size = 50_000
    min_size: Size = 1000
    batch_size: Size = 128
    steps_per_game: Positive = 0.25
    games_ahead: Count | None = None
    learning_rate: Positive = 1e-3
    anneal: bool = False
    weight_decay: Weight = 1e-4
    publish_every: Size = 10
    arena_every: Size = 200
    arena_games: Size = 200
    arena_margin: Weight = 0.0
    width: Size = 64
    layers: Count = 2
    evaluated: Literal["best", "newcomer"] = "best"
    eval_search: bool = False
    eval_simulations: Size = 200
    eval_opponent: Literal["random", "mcts", "perfect"] = "mcts"
    eval_playouts: Size = 100

    def __post_init__(self) -> None:
        if self.min_size > self.capacity:
            raise ValueError(f"min_size {self.min_size} is over capacity {self.capacity}")
        if self.self_play + self.league > 1 + 1e-9:
            raise ValueError(
                f"self_play {self.self_play} and league {self.league} are shares of the same "
                "games, and add up to more than 1"
            )
        if self.has_spiel_game:
            load_game(self.game)

    @property
    def has_own_game(self) -> bool:
        """Whether `game` is the user's: a class, "module:Class", or a stored "<from Python> …"."""
        if not isinstance(self.game, str):
            return True
        return self.game.startswith("<") or ":" in self.game.partition("(")[0]

    @property
    def has_spiel_game(self) -> bool:
        """Whether `game` is the name of an OpenSpiel game."""
        return self.game not in _PROBLEMS and not self.has_own_game

    @property
    def has_length_to_beat(self) -> bool:
        return self.game == "tsp" and self.against == "length" and not self.network

    @property
    def has_plain_network(self) -> bool:
        return self.has_spiel_game and not (self.residual or self.network)

    def ineffective(self, config: asyncrl.Config) -> Iterator[tuple[str, str]]:
        yield "env", "selfplay plays settings.game"
        if not config.stop.env_steps:
            yield "settings.anneal", "the schedule has no end; set stop.env_steps"
        for names, cause in self._unused():
            yield from ((f"settings.{name}", cause) for name in names.split())

    def _unused(self) -> Iterator[tuple[str, str]]:
        if self.game in _PROBLEMS:
            for_boards = "opening_moves value_lambda eval_opponent eval_playouts"
            yield for_boards, f'it is for board games, and settings.game is "{self.game}"'
            yield "residual", "it is for OpenSpiel's games"
        if self.has_spiel_game:
            yield "replies eval_search", "it is for games of one player"
        if self.game != "tsp":
            yield "cities against", 'it needs settings.game = "tsp"'
        if self.game == "jobshop":
            yield "symmetries", "a job shop has none"
        else:
            yield "jobs machines", 'it needs settings.game = "jobshop"'
        if self.has_length_to_beat:
            for_duels = "replies symmetries full_searches reuse_tree"
            yield for_duels, 'it needs settings.against = "replies"'
        if not self.has_own_game:
            yield "game_kwargs", 'it is for a game of your own, named as "module:Class"'
        if self.network:
            yield "residual layers", "settings.network replaces the built-in one"
        else:
            yield "network_kwargs", "there is no settings.network"
        if self.has_plain_network:
            yield "symmetries", "it needs settings.residual = true"
        if self.full_searches == 1:
            yield "cheap_simulations", "settings.full_searches is 1"
        if self.eval_opponent != "mcts":
            yield "eval_playouts", 'it needs settings.eval_opponent = "mcts"'
