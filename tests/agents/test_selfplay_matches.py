"""How self-play searches, what it trains on, and the opponents that it is evaluated against."""

import games
import numpy as np
import pytest

import asyncrl
from asyncrl.agents import selfplay
from asyncrl.agents.selfplay import Settings
from asyncrl.agents.selfplay.loading import match_of
from asyncrl.agents.selfplay.matches.opponents import opponent_move


def answering(logits, calls=None):
    async def model(*inputs):
        if calls is not None:
            calls.append(inputs)
        return np.float32(logits), np.float32(0)

    return model


def after(match, moves):
    state = match.rules.start(None)
    for move in moves:
        state = match.rules.play(state, move)
    return state


@pytest.mark.parametrize(("moves", "wanted"), [([0, 1, 3, 4], 6), ([0, 4, 3], 6), ([2, 4, 8], 5)])
async def test_search_alone_takes_a_win_and_blocks_a_loss(moves, wanted):
    settings = Settings(game="tic_tac_toe", eval_simulations=300, eval_opponent="perfect")
    match, rng = match_of(settings), np.random.default_rng(0)
    state = after(match, moves)
    assert await match.choose(answering(np.zeros(9)), state) == wanted
    assert opponent_move(match.rules, state, settings, rng) == wanted


async def test_evaluation_finds_a_move_that_the_policy_all_but_rules_out():
    match = match_of(Settings(game="tic_tac_toe"))
    blind_to_square_6 = answering([0, 0, 0, 0, 0, 0, -8, 0, 0])
    assert await match.choose(blind_to_square_6, after(match, [0, 1, 3, 4])) == 6


@pytest.mark.parametrize("opponent", ["mcts", "perfect"])
@pytest.mark.parametrize(
    ("game", "kwargs", "state", "wanted"),
    [
        (games.Nim, {}, (6, 0), 1),
        (games.Nim, {}, (7, 1), 2),
        (games.Dice, {"odds": 0.4}, "choice", 0),
        (games.Dice, {"odds": 0.8}, "choice", 1),
    ],
)
def test_an_opponent_finds_the_best_move_of_a_users_game(opponent, game, kwargs, state, wanted):
    settings = Settings(game=game, game_kwargs=kwargs, eval_opponent=opponent, eval_playouts=1000)
    rules = match_of(settings).rules
    assert opponent_move(rules, state, settings, np.random.default_rng(0)) == wanted


@pytest.mark.parametrize(("odds", "wanted"), [(0.4, 0), (0.8, 1)])
async def test_training_searches_through_chance(odds, wanted):
    match = match_of(Settings(game=games.Dice, game_kwargs={"odds": odds}, simulations=400))
    model = answering([0, 0])
    for seed in range(4):
        played = await match.training_game(model, model, np.random.default_rng(seed))
        assert played.positions["policy"][0, wanted] > 0.99


@pytest.mark.parametrize("seed", range(4))
async def test_value_targets_blend_the_searches_estimates_with_the_result(seed):
    async def values_with(value_lambda):
        settings = Settings(game="tic_tac_toe", opening_moves=0, value_lambda=value_lambda)
        model, rng = answering(np.zeros(9)), np.random.default_rng(seed)
        played = await match_of(settings).training_game(model, model, rng)
        values = played.positions["value"]
        return played.result, values * (-1) ** np.arange(len(values))  # Now all are player 0's.

    (result, results), (_, estimates), (_, blended) = [await values_with(n) for n in (1, 0, 0.75)]
    assert (results == result).all()
    assert estimates[-1] == result  # The last search has seen the end.
    assert abs(estimates[0]) < 0.5
    for turn, target in enumerate(blended):
        later = estimates[turn:]
        weights = 0.25 * 0.75 ** np.arange(len(later))
        assert target == pytest.approx(weights @ later + (1 - weights.sum()) * result, abs=1e-6)


@pytest.mark.parametrize(
    "name", ["connect_four", "hex(board_size=3)", "nim", "pig(winscore=4)", "python_tic_tac_toe"]
)
@pytest.mark.parametrize("residual", [False, True])
async def test_openspiels_games_are_taken_by_name(server, client, name, residual):
    table = {"game": name, "simulations": 2, "eval_simulations": 2, "width": 4, "eval_playouts": 3}
    table |= {"residual": residual, "reuse_tree": True, "value_lambda": 1}
    config = asyncrl.load_config("connect-four", {"settings": table})
    selfplay.setup(server, config)
    match, rng, model = match_of(config.settings), np.random.default_rng(0), client.model("best")
    positions, _, result = await match.training_game(model, model, rng)
    np.testing.assert_allclose(positions["policy"].sum(1), 1, rtol=1e-5)
    assert positions["value"][0] == result
    assert (await match.evaluation_game(model, rng, 0))["return"] in (-1, 0, 1)


def test_an_openspiel_class_is_a_game_too():
    game = "open_spiel.python.games.tic_tac_toe:TicTacToeGame"
    assert match_of(Settings(game=game)).rules.moves == 9


async def test_colours_alternate_in_evaluation():
    match = match_of(Settings(game=games.Nim, game_kwargs={"stones": 5}, eval_opponent="perfect"))
    model, rng = answering(np.zeros(3)), np.random.default_rng(0)
    assert [(await match.evaluation_game(model, rng, n))["return"] for n in range(4)] == [1, -1] * 2


async def test_values_alternate_and_a_reused_buffer_is_copied():
    class Thrifty(games.Nim):
        buffer = np.zeros(1)

        def observe(self, state):
            self.buffer[0] = state[0]
            return self.buffer

    match, model = match_of(Settings(game=Thrifty, opening_moves=0)), answering([50, 0, 0])
    match._settings.considered = 1
    positions, moves, result = await match.training_game(model, model, np.random.default_rng(0))
    assert positions["inputs"][0].ravel().tolist() == list(range(10, 0, -1))
    assert (positions["value"].tolist(), moves, result) == ([-1, 1] * 5, 10, -1)


@pytest.mark.parametrize("listed", [lambda pair, image: [image], lambda pair, image: [pair, image]])
async def test_a_position_is_trained_on_once_whether_or_not_the_symmetries_list_it(listed):
    class Mirrored(games.Nim):
        def symmetries(self, observation, policy):
            return listed((observation, policy), (observation[::-1], policy[::-1]))

    model = answering([1, 0, 0])
    played = await match_of(Settings(game=Mirrored)).training_game(
        model, model, np.random.default_rng(0)
    )
    assert len(played.positions["value"]) == 2 * played.moves


async def test_cheap_searches_and_a_reused_tree_save_calls_and_only_full_ones_give_targets():
    async def cost_of(**settings):
        calls = []
        match = match_of(Settings(game=games.Nim, game_kwargs={"stones": 400}, **settings))
        model = answering(np.zeros(3), calls)
        played = await match.training_game(model, model, np.random.default_rng(0))
        return len(calls) / played.moves, len(played.positions["value"]) / played.moves

    assert await cost_of() == pytest.approx((17, 1), abs=0.5)
    assert await cost_of(reuse_tree=True) == pytest.approx((15.6, 1), abs=0.4)
    calls, kept = await cost_of(full_searches=0.25)
    assert kept == pytest.approx(0.25, abs=0.08)
    assert calls == pytest.approx(5 + 12 * kept, abs=0.5)


async def test_a_player_who_moves_twice_has_its_own_result_both_times():
    class Twice(games.Nim):
        def player(self, state):
            return [1, 1, 0, 0, 1][state[0] - 1]

        def outcome(self, state):
            return None if state[0] else 0.5

    settings = Settings(game=Twice, game_kwargs={"stones": 5}, opening_moves=0, considered=1)
    model = answering([50, 0, 0])
    played = await match_of(settings).training_game(model, model, np.random.default_rng(0))
    assert played.positions["value"].tolist() == [-0.5, 0.5, 0.5, -0.5, -0.5]


async def test_a_reused_mask_leads_to_no_illegal_move():
    class Thrifty(games.Nim):
        mask = np.zeros(3, bool)

        def legal(self, state):
            self.mask[:] = super().legal(state)
            return self.mask

        def outcome(self, state):
            assert state[0] >= 0
            return super().outcome(state)

    match, model = match_of(Settings(game=Thrifty, simulations=50)), answering([0, 0, 1])
    assert (await match.training_game(model, model, np.random.default_rng(0))).moves


async def test_a_game_that_chance_ends_at_once_has_no_positions():
    kind = type("Sudden", (games.Dice,), {"start": lambda self, rng: "throw"})
    model = answering([0, 0])
    played = await match_of(Settings(game=kind)).training_game(
        model, model, np.random.default_rng(0)
    )
    assert (played.moves, len(played.positions["value"]), abs(played.result)) == (0, 0, 1)


async def test_greedy_players_who_go_round_in_circles_are_stopped():
    def play(self, state, move):
        return state if move == 1 else games.Nim.play(self, state, move)

    match, model = (
        match_of(Settings(game=type("Idle", (games.Nim,), {"play": play}))),
        answering([0, 1, 0]),
    )
    with pytest.raises(asyncrl.ConfigError, match="still None after 20,000 moves"):
        await match.arena_game(model, model, 0)


def minimax(state):
    if state.is_terminal():
        return state.returns()[0]
    values = [minimax(state.child(move)) for move in state.legal_actions()]
    return min(values) if state.current_player() else max(values)


@pytest.mark.parametrize(
    "game",
    [
        "go(board_size=2,komi=0.5,max_game_length=7)",  # A pass leaves the board as it was.
        "clobber(rows=2,columns=3)",
        "dots_and_boxes(num_rows=1,num_cols=2)",
        "hex(board_size=2)",
        "nim(pile_sizes=1;2;3)",
    ],
)
def test_the_perfect_opponent_never_gives_anything_away(game):
    settings, rng = Settings(game=game, eval_opponent="perfect"), np.random.default_rng(0)
    rules = match_of(settings).rules
    for _ in range(8):
        state = rules.play(rules.start(rng), rng.choice(rules.start(rng).legal_actions()))
        while not state.is_terminal():
            assert minimax(state.child(opponent_move(rules, state, settings, rng))) == minimax(
                state
            )
            state = state.child(rng.choice(state.legal_actions()))
