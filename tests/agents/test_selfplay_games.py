"""Self-play's games: the tours, OpenSpiel's, and the check of a user's own."""

import itertools

import games
import numpy as np
import pytest
import torch
from breakthrough import Breakthrough

import asyncrl
from asyncrl.agents.selfplay import Settings
from asyncrl.agents.selfplay.games.tours import Tour, nearest_neighbour_length
from asyncrl.agents.selfplay.loading import rules_of
from asyncrl.agents.selfplay.matches import length
from asyncrl.agents.selfplay.networks.making import network_for
from asyncrl.config.loading import imports_of


def test_tours_have_the_lengths_of_brute_force():
    cities = np.random.default_rng(0).random((5, 2))

    def lengths(tour):
        moves = range(len(tour.left))
        return [x for move in moves for x in lengths(tour.visit(move))] or [tour.length]

    orders = [cities[[0, *order, 0]] for order in itertools.permutations(range(1, 5))]
    wanted = [np.linalg.norm(np.diff(order, axis=0), axis=1).sum() for order in orders]
    np.testing.assert_allclose(lengths(Tour.of(cities)), wanted)


def test_nearest_neighbour_has_its_known_mean():
    tours = map(Tour.of, np.random.default_rng(0).random((2000, 10, 2)))
    assert np.mean(list(map(nearest_neighbour_length, tours))) == pytest.approx(3.18, abs=0.04)


@torch.no_grad()
def test_padding_changes_no_tours_answer():
    network, tour = (
        network_for(Settings(against="length")).network,
        Tour.of(np.random.default_rng(0).random((9, 2))),
    )
    calls = [length.inputs_of(tour), length.inputs_of(tour.visit(3).visit(0), 3)]
    together = length.split(network(*asyncrl.to_torch(length.collate(calls))), calls)[1]
    (alone,) = length.split(network(*asyncrl.to_torch(length.collate(calls[1:]))), calls[1:])
    np.testing.assert_allclose(np.hstack(together), np.hstack(alone), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "cause"), [("conect_four", "'connect_four'"), ("kuhn_poker", "perfect information")]
)
def test_openspiels_other_games_are_refused(name, cause):
    with pytest.raises(asyncrl.ConfigError, match=cause):
        asyncrl.load_config("tictactoe", {"settings.game": name})


@pytest.mark.parametrize(
    ("name", "count"),
    [("connect_four", 2), ("tic_tac_toe", 8), ("othello", 4), ("hex(board_size=4)", 1), ("pig", 1)],
)
def test_the_symmetries_found_are_those_that_the_game_is_known_to_have(name, count):
    """Hex's planes name the edges that a stone is joined to, so no turn of them is right."""
    rules = rules_of(Settings(game=name, residual=True, symmetries=True))
    inputs = rules.inputs(rules.start(np.random.default_rng(0)))
    assert len(list(rules.equivalents(inputs, np.arange(rules.moves)))) == count


def test_a_symmetry_turns_the_policy_with_the_board():
    rules = rules_of(Settings(game="tic_tac_toe", residual=True, symmetries=True))
    state = rules.play(rules.play(rules.start(None), 0), 5)
    for (observation,), policy in rules.equivalents(
        rules.inputs(state), np.array(rules.legal(state))
    ):
        np.testing.assert_array_equal(observation[0].ravel(), policy)  # the empty squares


def test_the_examples_moves_are_those_of_its_mirror_image():
    game = Breakthrough()
    state = game.play(game.play(game.start(None), 17), 20)
    ((observation, legal),) = game.symmetries(game.observe(state), game.legal(state))
    image = state._replace(
        own=frozenset(np.flatnonzero(observation[0])),
        other=frozenset(np.flatnonzero(observation[1])),
    )
    np.testing.assert_array_equal(legal, game.legal(image))


def test_only_a_game_that_names_code_counts_as_an_import():
    for game, expected in [
        ("mine:Game", ["mine:Game"]),
        ("efg_game(filename=c:a)", []),
        ("go", []),
    ]:
        assert imports_of({"agent": "selfplay", "settings": {"game": game}}) == expected


def test_a_name_that_a_worker_accepts_from_its_server_imports_nothing():
    table = {"agent": "selfplay", "settings": {"game": "this.(:X"}}
    assert not imports_of(table)
    with pytest.raises(asyncrl.ConfigError, match="OpenSpiel has no game"):
        asyncrl.load_config(table)


def test_the_perfect_opponent_needs_states_that_compare_by_value():
    class Unique(tuple):
        __hash__, __eq__ = object.__hash__, object.__eq__

    kind = type("Odd", (games.Nim,), {"play": lambda *args: Unique(games.Nim.play(*args))})
    with pytest.raises(asyncrl.ConfigError, match="equal when they are alike"):
        network_for(Settings(game=kind, eval_opponent="perfect"))


def play_in_place(self, state, move):
    state[:] = games.Nim.play(self, state, move)
    return state


FAULTS = [
    ({"players": 3}, "players must be 1 or 2, not 3"),
    ({"moves": None}, "moves must be how many"),
    ({"player": None, "observe": None}, "no method observe and no player"),
    ({"__init__": lambda self: 1 / 0}, r"game_kwargs\) raised ZeroDivisionError"),
    ({"start": lambda self: 0}, "start raised TypeError"),
    ({"start": lambda self, rng: (0, 0)}, "start gave a state in which the game is over"),
    ({"player": lambda self, state: -1}, "player must give 0 or 1, not -1"),
    ({"legal": lambda self, state: [0, 1]}, r"mask of shape \(3,\).* shape \(2,\)"),
    ({"legal": lambda self, state: [0, 1, 2]}, "with a flag for each move"),
    ({"legal": lambda self, state: [0, 0, 0]}, "allows no move where its outcome is None"),
    ({"play": lambda self, state, move: None}, "must return the next state"),
    ({"start": lambda self, rng: [10, 0], "play": play_in_place}, "changed the state"),
    ({"play": lambda s, state, move: (np.random.randint(3, 9), 0)}, "with `chances`"),
    ({"play": lambda self, state, move: state}, "still None after 20,000 random moves"),
    ({"outcome": lambda self, state: None if state[0] else 2}, r"gave 2, and not a result in"),
    ({"outcome": lambda self, state: not state[0]}, "None or a number, not False"),
    ({"observe": lambda self, state: [1.0]}, "must give a NumPy array"),
    ({"observe": lambda self, state: np.zeros(state[0])}, r"after \(10,\); shapes that vary"),
    ({"observe": lambda self, state: np.full(2, np.nan)}, "NaN"),
    ({"observe": lambda self, state: np.array([state[1] and 0.5])}, "dtype float64 after int64"),
    (
        {"play": lambda self, state, move: games.Nim.play(self, state, move) if move else state}
        | {
            "legal": lambda self, state: np.arange(3) < state[0] + 1,
            "outcome": lambda self, state: 1 if state[0] < 3 else None,
        },
        "still None after 20,000 moves",
    ),
    ({"chances": lambda self, state: [0.5, 0.6]}, "probabilities that sum to 1"),
    ({"symmetries": lambda self, o, p: [(o, p[:2])]}, r"reorder the policy, of shape \(3,\)"),
    ({"symmetries": lambda self, o, p: (o, p)}, "pairs of settings.game's symmetries"),
]


@pytest.mark.parametrize(("members", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_game_that_breaks_the_contract_is_told_how(members, cause):
    with pytest.raises(asyncrl.ConfigError, match=cause):
        network_for(Settings(game=type("Broken", (games.Nim,), members)))


def test_the_perfect_opponent_needs_hashable_states():
    kind = type("Listed", (games.Nim,), {"start": lambda self, rng: [10, 0]})
    network_for(Settings(game=kind))
    with pytest.raises(asyncrl.ConfigError, match="needs hashable states"):
        network_for(Settings(game=kind, eval_opponent="perfect"))


@pytest.mark.parametrize(
    ("game", "forward", "cause"),
    [
        (games.Nim, lambda x: x, r"shape \(3, 11\) for 3 .* logits \(3, 3\) and values \(3,\)"),
        (games.Nim, lambda x: (x[:, :2], x[:, 0]), r"\[shape \(3, 2\), shape \(3,\)\]"),
        (games.Nim, lambda x: x @ x, r"forward, given bool \(3, 11\), raised"),
        (games.Picking, lambda x: (x[:, :5], x[:, 0]), r"and features \(3, n\)"),
    ],
)
def test_a_network_that_breaks_the_contract_is_told_how(game, forward, cause):
    kind = type("Broken", (torch.nn.Module,), {"forward": staticmethod(forward)})
    with pytest.raises(asyncrl.ConfigError, match=cause):
        network_for(Settings(game=game, network=lambda game: kind()))
