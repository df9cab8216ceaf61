"""Making the game and the match that the settings name. A process makes each game once."""

import functools
import pickle
from typing import Any

import cloudpickle

import asyncrl
from asyncrl.agents.selfplay.games.checking import check_members
from asyncrl.agents.selfplay.games.contract import Rules
from asyncrl.agents.selfplay.games.jobshop import JobShop
from asyncrl.agents.selfplay.games.spiel import SpielGame, is_spiel_game, load_game
from asyncrl.agents.selfplay.games.tours import Tours
from asyncrl.agents.selfplay.matches.board import Board
from asyncrl.agents.selfplay.matches.duel import Duel
from asyncrl.agents.selfplay.matches.length import LengthToBeat
from asyncrl.agents.selfplay.matches.match import Match
from asyncrl.agents.selfplay.matches.problem import Problem
from asyncrl.agents.selfplay.matches.solo import Solo
from asyncrl.agents.selfplay.settings import Settings
from asyncrl.agents.user_errors import raised


def rules_of(settings: Settings) -> Rules:
    if settings.game == "tsp":
        return Rules(Tours(settings.cities, settings.symmetries))
    if settings.game == "jobshop":
        return Rules(JobShop(settings.jobs, settings.machines))
    if not settings.has_own_game:
        return _of_spiel(settings.game, settings.has_plain_network, settings.symmetries)
    kind = asyncrl.load_object(settings.game, "settings.game")
    return _of_class(kind, cloudpickle.dumps(settings.game_kwargs), settings.symmetries)


@functools.cache
def _of_spiel(name: str, is_flat: bool, symmetries: bool) -> Rules:
    return Rules(SpielGame(load_game(name), is_flat, symmetries))


@functools.cache
def _of_class(kind: Any, arguments: bytes, symmetries: bool) -> Rules:
    try:
        game = kind(**pickle.loads(arguments))
    except Exception as error:
        raise raised("settings.game(**settings.game_kwargs)", error) from None
    if is_spiel_game(game):
        return Rules(SpielGame(game, False, symmetries))
    check_members(game)
    return Rules(game)


def match_of(settings: Settings) -> Match:
    rules = rules_of(settings)
    return Board(rules, settings) if rules.players == 2 else problem_of(rules, settings)


def problem_of(rules: Rules, settings: Settings) -> Problem:
    """The match for a game of one player."""
    if rules.has_chance:
        return Solo(rules, settings)
    return (LengthToBeat if settings.has_length_to_beat else Duel)(rules, settings)
