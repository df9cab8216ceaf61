"""Problems of one player: their rules and baselines, the duel, and tours of the user's cities."""

import itertools
import json
from pathlib import Path

import games
import lifecycle
import numpy as np
import pytest
import torch
from commands import sets
from in_process import invoke

import asyncrl
from asyncrl.agents.selfplay import Settings
from asyncrl.agents.selfplay.games.jobshop import JobShop, Schedule, Shop
from asyncrl.agents.selfplay.games.tours import Tour, Tours, farthest_insertion_length
from asyncrl.agents.selfplay.instances import read_instances
from asyncrl.agents.selfplay.loading import match_of
from asyncrl.agents.selfplay.matches.duel import Against, Turn
from asyncrl.agents.selfplay.matches.rival import Rival
from asyncrl.agents.selfplay.matches.solo import Expectation
from asyncrl.agents.selfplay.networks.making import network_for

RELEASED_RUN = Path(__file__).parents[1] / "fixtures/format-1-agents/tsp"
PRIZES = 0.1, 0.2, 0.3, 0.4, 0.5


class Key:
    """It has the same logits everywhere, and notes its calls."""

    def __init__(self, logits):
        self.logits, self.calls, self.calls_alone = np.float32(logits), [], []

    async def __call__(self, *inputs):
        self.calls.append(inputs)
        return self.logits, np.float32(0)

    async def alone(self, observation):
        self.calls_alone.append(observation)
        return self.logits, None

    async def scored(self, observation):
        return self.logits, np.float32(observation[0])

    def method(self, name):
        return getattr(self, name)


class Fixed(games.Picking):
    def start(self, rng):
        return PRIZES, ()


def length_of(cities, order):
    return np.linalg.norm(cities[order] - cities[np.roll(order, 1)], axis=1).sum()


def test_farthest_insertion_has_its_known_mean_and_copes_with_twin_cities():
    tours = map(Tour.of, np.random.default_rng(0).random((600, 20, 2)))
    assert np.mean(list(map(farthest_insertion_length, tours))) == pytest.approx(3.93, abs=0.04)
    assert farthest_insertion_length(Tour.of(np.array([[0.0, 0], [1, 0], [1, 0], [0, 0]]))) == 2


def test_a_tours_symmetries_are_seven_other_maps_with_the_same_distances():
    game = Tours(6, has_symmetries=True)
    seen = game.observe(game.start(np.random.default_rng(0)).visit(2))
    images = [image for image, _ in game.symmetries(seen, None)]
    assert len({image.tobytes() for image in [seen, *images]}) == 8
    for image in images:
        np.testing.assert_array_equal(image[:, 2:], seen[:, 2:])
        assert 0 <= image.min() <= image[:, :2].max() <= 1
        distances = (Tour.of(one[:6, :2]).distances for one in (image, seen))
        np.testing.assert_allclose(*distances, atol=1e-6)
    assert not Tours(6).symmetries(seen, None)


def test_the_job_shops_moves_reach_the_best_of_all_orders_of_its_operations():
    game, rng = JobShop(3, 3), np.random.default_rng(0)
    orders = set(itertools.permutations([0, 1, 2] * 3))

    def makespan(shop, order):
        jobs, machines, turns = [0] * 3, [0] * 3, [0] * 3
        for job in order:
            machine, time = shop.routes[job][turns[job]], shop.times[job][turns[job]]
            jobs[job] = machines[machine] = max(jobs[job], machines[machine]) + time
            turns[job] += 1
        return max(jobs)

    def ends(state):
        if (score := game.outcome(state)) is not None:
            return {-score}
        return set().union(*(ends(game.play(state, m)) for m in np.flatnonzero(game.legal(state))))

    for start in (game.start(rng) for _ in range(8)):
        possible = {makespan(start.shop, order) for order in orders}
        assert min(possible) in ends(start) <= possible


def test_the_dispatching_rules_match_a_worked_shop():
    """Both jobs begin on machine 0. The rules differ in which they let go first."""
    shop = Shop.of(np.array([[0, 1], [0, 1]]), np.array([[2, 1], [5, 9]]))
    found = JobShop(2, 2).baselines(Schedule.empty(shop))
    assert found == {"spt_makespan": 2 + 5 + 9, "mwkr_makespan": 5 + 9 + 1}


@pytest.mark.parametrize("game", ["tsp", "jobshop", games.Picking])
@torch.no_grad()
def test_the_value_head_sees_both_players_and_is_antisymmetric(game):
    settings = Settings(game=game, against="replies", width=8)
    network, rules, rng = (
        network_for(settings).network,
        match_of(settings).rules,
        np.random.default_rng(0),
    )
    seen = [rules.game.observe(rules.start(rng)) for _ in range(12)]
    one, other, third = torch.tensor(np.array(seen)).chunk(3)
    first = torch.tensor([0.0, 1, 0, 1])
    logits, values = network(one, other, first)
    torch.testing.assert_close(network(other, one, 1 - first)[1], -values)
    torch.testing.assert_close(network.alone(one)[0], logits)
    assert (network(one, third, first)[1] != values).all()


@pytest.mark.parametrize(
    ("own", "is_first", "result"), [(1, True, 1), (1, False, -1), (0, True, -1), (2, False, 1)]
)
async def test_a_duel_goes_to_the_higher_score_and_a_tie_to_the_first_player(own, is_first, result):
    rules, key = match_of(Settings(game=Fixed)).rules, Key([0, 2, 0, 0, 1])
    duel, start = Against(rules, key, is_first, samples_replies=False), rules.start(None)
    node = await duel.expand(Turn(start, Rival(rules, key.alone, start), ()), 4)
    ((mine, theirs, flag),) = key.calls
    assert (mine[-1], theirs[-1], flag) == pytest.approx((0.5, 0.2, float(is_first)))
    assert (await duel.expand(node.state, own)).value == result


@pytest.mark.parametrize("reuse_tree", [False, True])
@pytest.mark.parametrize("replies", ["greedy", "sampled"])
async def test_the_search_goes_through_replies_and_the_real_ones_are_greedy(replies, reuse_tree):
    match = match_of(Settings(game=Fixed, replies=replies, reuse_tree=reuse_tree, simulations=200))
    model, opponent = Key(np.zeros(5)), Key([0, 0, -np.inf, 0.2, 0.1])
    played = await match.training_game(model, opponent, np.random.default_rng(2))
    assert played.positions["inputs"][2].tolist() == [1, 1]  # It began.
    shown = {round(float(theirs[-1]), 1) for _, theirs, _ in model.calls}
    assert shown == ({0, 0.4} if replies == "greedy" else {0, 0.1, 0.2, 0.4, 0.5})
    assert len(opponent.calls_alone) == len(shown)  # Each of its states is worked out once.
    assert played.positions["inputs"][1][:, -1].tolist() == pytest.approx([0, 0.4])
    np.testing.assert_allclose(played.positions["scores"], [[0.9, 0.9]] * 2)
    assert played.result == 1


async def test_an_evaluation_searches_if_asked_and_keeps_the_best_solution():
    key, rng = Key([2, 1, 0, 0, 0]), np.random.default_rng(0)
    plain, searching = (match_of(Settings(game=Fixed, eval_search=on)) for on in (False, True))
    assert await plain.evaluation_game(key, rng, 0) == pytest.approx({"return": 0.3})
    found = await searching.evaluation_game(key, rng, 0)
    assert found["return"] == pytest.approx(0.3)
    assert found["searched_return"] > 0.75


class Gamble(games.Dice):
    players = 1


class Lottery(Gamble):
    """A sure 0.2, or with the chance `odds` a prize of 100, and otherwise nothing."""

    def play(self, state, move):
        return (0.2, "throw")[move] if state == "choice" else (100.0, 0.0)[move]


@pytest.mark.parametrize(("odds", "best"), [(0.01, 1), (0.001, 0)])
async def test_a_search_with_chance_goes_by_the_mean_score_however_rare_the_prize(odds, best):
    match, key = match_of(Settings(game=Lottery, game_kwargs={"odds": odds})), Key([0, 0])
    for seed in range(10):
        played = await match.training_game(key, key, np.random.default_rng(seed))
        assert played.positions["policy"][0, best] > 0.99


async def test_an_evaluation_with_chance_has_no_hindsight():
    match = match_of(Settings(game=Gamble, game_kwargs={"odds": 0.8}, eval_search=True))
    rng = np.random.default_rng(0)
    scores = [
        (await match.evaluation_game(Key([1, 0]), rng, 0))["searched_return"] for _ in range(20)
    ]
    assert set(scores) == {-1, 1}  # Only a throw can beat 0.2, and it may fail.


class Detour(Gamble):
    """The first move chooses a prize, and a coin adds to it after the second."""

    def start(self, rng):
        return ()

    def legal(self, state):
        return [True, True]

    def chances(self, state):
        return [0.5, 0.5] if len(state) == 2 else None

    def play(self, state, move):
        return (*state, move)

    def outcome(self, state):
        return 10.0 * (state[0] == 0) + state[2] if len(state) == 3 else None

    def observe(self, state):
        return np.float32([1e6 * sum(state)])  # `Key` takes it for the value, which misleads.


async def test_a_poor_value_head_does_not_make_the_search_worse_than_greedy():
    match = match_of(Settings(game=Detour, eval_search=True, eval_simulations=8))
    found = await match.evaluation_game(Key([1, 0]), np.random.default_rng(0), 0)
    assert found["searched_return"] >= 10


def test_a_problem_with_chance_is_learnt_for_its_mean_score(tmp_path):
    sizes = {"min_size": 100, "batch_size": 32, "width": 16, "layers": 1, "arena_every": 1000}
    settings = sizes | {"game": Lottery, "game_kwargs": {"odds": 0.1}, "evaluated": "newcomer"}
    config = {"agent": "selfplay", "settings": settings, "stop.env_steps": 800}
    lifecycle.train(asyncrl.load_config(config | {"rollout.concurrency": 16}), tmp_path)
    assert json.loads(invoke("eval", tmp_path, "--episodes", 200, "--json"))["mean_return"] > 5


class Throws:
    """Two moves, each of which throws a die of 1,000 sides. The state is the throws so far."""

    players, moves = 1, 2

    def start(self, rng):
        return ()

    def legal(self, state):
        return [True, True]

    def chances(self, state):
        return np.full(1000, 0.001) if state[-1:] == (None,) else None

    def play(self, state, move):
        return (*state[:-1], move) if state[-1:] == (None,) else (*state, None)

    def outcome(self, state):
        return float(sum(state)) if len(state) == 2 and None not in state else None

    def observe(self, state):
        assert self.outcome(state) is None
        return np.float32([sum(state)])


async def test_a_die_of_many_sides_is_valued_by_an_even_sample_of_them():
    nodes = Expectation(
        match_of(Settings(game=Throws)).rules, Key([0, 0]), np.random.default_rng(0)
    )
    throw = await nodes.expand((), 0)
    outcomes = [await nodes.expand(throw.state, n) for n in range(len(throw.chances))]
    assert len(outcomes) == 32
    assert [one.reward + one.value for one in outcomes] == pytest.approx([499.5] * 32, abs=16)


def test_a_rival_does_not_observe_a_game_that_is_over_at_its_start():
    assert Rival(match_of(Settings(game=Throws)).rules, None, (3, 4)).score == 7


@pytest.fixture(scope="module")
def duel_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("duel")
    brief = sets(stop__env_steps=1, rollout__concurrency=2, settings__cities=5, settings__width=8)
    invoke("train", "tsp", "--serial", "--out", folder, *brief)
    return folder


@pytest.mark.parametrize("is_released", [False, True])
def test_every_instance_of_a_file_is_toured_in_its_own_units(duel_run, tmp_path, is_released):
    cities = np.random.default_rng(0).random((3, 7, 2)) * [[[1]], [[500]], [[1e-3]]] - [
        [[0]],
        [[9]],
        [[0]],
    ]
    np.save(tmp_path / "cities.npy", cities)
    options = "--instances", tmp_path / "cities.npy", *sets(settings__eval_simulations=16)
    found = json.loads(
        invoke("eval", RELEASED_RUN if is_released else duel_run, "--json", *options)
    )
    assert [sorted(tour) for tour in found["tours"]] == [list(range(7))] * 3
    lengths = list(map(length_of, cities, found["tours"]))
    assert found["searched_tour_length"] == pytest.approx(np.mean(lengths))
    assert found["searched_tour_length"] <= found["mean_tour_length"]
    assert found["mean_return"] == pytest.approx(-found["mean_tour_length"])
    assert found["episodes"] == 3


SQUARE = """NAME : square
COMMENT : a colon: in a comment
TYPE : TSP
DIMENSION: 4
EDGE_WEIGHT_TYPE : EUC_2D
NODE_COORD_SECTION
 1 0 0
 3 30 0
 2 3.0e1 40
 4 0 40
EOF
"""


def test_a_tsplib_file_gives_its_shortest_tour(duel_run, tmp_path):
    (file := tmp_path / "square.tsp").write_text(SQUARE.replace("\n", "\r\n"))
    found = json.loads(invoke("eval", duel_run, "--json", "--instances", file))
    assert found["tours"] in ([[0, 2, 1, 3]], [[0, 3, 1, 2]])
    assert found["searched_tour_length"] == pytest.approx(140)
    assert "tours" not in invoke("eval", duel_run, "--instances", file)


def test_a_tsplib_file_of_places_on_earth_is_in_kilometres(duel_run, tmp_path):
    # Four places on the equator. 1.30 is 1 degree and 30 minutes, and the date line is crossed.
    places = ["1 0.0 178.30", "2 0.0 -179.00", "3 0.0 179.45", "4 0.0 -178.30"]
    lines = ["TYPE: TSP", "EDGE_WEIGHT_TYPE: GEO", "NODE_COORD_SECTION", *places, "EOF"]
    (file := tmp_path / "equator.tsp").write_text("\n".join(lines))
    found = json.loads(invoke("eval", duel_run, "--json", "--instances", file))
    assert found["searched_tour_length"] == pytest.approx(2 * np.radians(3) * 6378.388, rel=1e-4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SQUARE.replace("EUC_2D", "EXPLICIT"), "EDGE_WEIGHT_TYPE is 'EXPLICIT'"),
        (SQUARE.replace(": TSP", ": CVRP"), "TYPE is 'CVRP'"),
        (SQUARE.replace(": 4", ": 5"), "DIMENSION is 5, and it has 4"),
        (SQUARE.replace("30 0", "30"), "the line ' 3 30'"),
        (SQUARE.replace(" 4 0", " 3 0"), "two cities with the number 3"),
        ("0.1,0.2\n", "neither named .npy"),
        (np.zeros((5, 2)), r"shape is \(5, 2\)"),
        (np.zeros((0, 5, 2)), r"shape is \(0, 5, 2\)"),
        (np.zeros((1, 2, 2)), "3 cities or more"),
        (np.zeros((1, 3, 2), complex), "dtype is complex"),
        (np.zeros((1, 3, 2), object), "Object arrays"),
        (np.array([np.zeros((3, 2)), np.full((3, 2), np.nan)]), "instance 1 has NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_of_instances_is_told_why(tmp_path, content, cause):
    if isinstance(content, str):
        (file := tmp_path / "cities.tsp").write_text(content)
    else:
        np.save(file := tmp_path / "cities.npy", content)
    with pytest.raises(asyncrl.ConfigError, match=cause):
        read_instances(file)
