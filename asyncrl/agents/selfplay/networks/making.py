"""Making the network that the settings ask for. The user's own is tried out first."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.own_network import TRIAL_ROWS, made_by_user, trial_pass, wrong_result
from asyncrl.agents.selfplay.games.checking import check_game
from asyncrl.agents.selfplay.games.contract import Inputs, Playthrough, Rules
from asyncrl.agents.selfplay.games.spiel import SpielGame
from asyncrl.agents.selfplay.loading import rules_of
from asyncrl.agents.selfplay.networks.boards import Plain, Residual
from asyncrl.agents.selfplay.networks.duel import DuelNetwork
from asyncrl.agents.selfplay.networks.jobshop import ShopFeatures
from asyncrl.agents.selfplay.networks.tours import TourFeatures, TourValue
from asyncrl.agents.selfplay.settings import Settings

_RANDOM_GAMES = 32


class Made(NamedTuple):
    network: nn.Module
    users_collate: Callable[[list[Any]], Any] | None = None

    def collate(self, calls: Sequence[Inputs]) -> Inputs:
        """A call has one observation. In a duel it also has the opponent's, and who is first."""
        columns = list(zip(*calls, strict=True))
        batch = self.users_collate or np.stack
        return *(batch(list(column)) for column in columns[:2]), *map(np.array, columns[2:])


def network_for(settings: Settings) -> Made:
    """Make the network, and check a user's game: what it may observe depends on the network."""
    rules = rules_of(settings)
    width = settings.width
    layers = settings.layers
    if settings.has_length_to_beat:
        return Made(TourValue(width, layers))
    if settings.has_plain_network:
        assert isinstance(rules.game, SpielGame)
        return Made(Plain(rules.game, width, layers))
    own = made_by_user(settings, game=rules.game) if settings.network else None
    collate = getattr(own, "collate", None)
    if settings.has_own_game and not isinstance(rules.game, SpielGame):
        is_solved = rules.players == 2 and settings.eval_opponent == "perfect"
        check_game(rules, needs_arrays=not collate, needs_hashes=is_solved)
    made = Made(_built_in(rules, settings) if own is None else own, collate)
    if features := _try_out(made, rules):
        duel = DuelNetwork(made.network, features, width, _random_scores(rules))
        return made._replace(network=duel)
    return made


def _built_in(rules: Rules, settings: Settings) -> nn.Module:
    if settings.game == "tsp":
        return TourFeatures(settings.width, settings.layers)
    if settings.game == "jobshop":
        return ShopFeatures(settings.width, settings.layers)
    ((observation,),) = examples_of(rules, 1)
    return Residual(observation.shape, rules.moves, rules.players, settings.width, settings.layers)


def _try_out(made: Made, rules: Rules) -> int:
    """Try the network. Returns its number of features, or 0 for a game of two players."""
    features = 0
    for rows in TRIAL_ROWS:
        result = _run(made, examples_of(rules, rows))
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        logits, second = (_shape_of(part) for part in (result if is_pair else (None, None)))
        if rules.players == 2:
            fits = second in ((rows,), (rows, 1))
            wanted = f"values ({rows},)"
        else:
            features = features or (second[1] if len(second) == 2 else 0)
            fits = features > 0 and second == (rows, features)
            wanted = f"features ({rows}, {features or 'n'})"
        if not fits or logits != (rows, rules.moves):
            raise wrong_result(
                result, rows, f"expected logits ({rows}, {rules.moves}) and {wanted}"
            )
    return features


def _shape_of(part: Any) -> tuple[int, ...]:
    return tuple(part.shape) if isinstance(part, Tensor) else ()


def _run(made: Made, calls: list[Inputs]) -> Any:
    return trial_pass(made.network, len(calls), lambda: asyncrl.to_torch(made.collate(calls))[0])


def _random_scores(rules: Rules) -> Tensor:
    rng = np.random.default_rng(0)
    scores = []
    for _ in range(_RANDOM_GAMES):
        game = Playthrough(rules, rules.start(rng), rng)
        while game.outcome is None:
            game.make(int(rng.choice(rules.legal_moves(game.state))))
        scores.append(game.outcome)
    return torch.tensor(scores)


def examples_of(rules: Rules, count: int) -> list[Inputs]:
    """Inputs from the first moves of random games, copied as a call would copy them."""
    rng = np.random.default_rng(0)
    examples: list[Inputs] = []
    state = rules.start(rng)
    while len(examples) < count:
        if rules.outcome(state) is None:
            examples.append(asyncrl.from_bytes(asyncrl.to_bytes(rules.inputs(state))))
            state, _ = rules.step(state, int(rng.choice(rules.legal_moves(state))), rng)
        else:
            state = rules.start(rng)
    return examples
