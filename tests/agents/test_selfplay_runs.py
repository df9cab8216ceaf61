"""Whole self-play runs on games of one's own: learning, the league, `rate` and `play`."""

import asyncio
import json
import shutil
from pathlib import Path

import games
import numpy as np
import pytest
from commands import Command, checkpoints, metrics, run, sets, summary
from fakes import free_address
from in_process import invoke

import asyncrl
from asyncrl.agents import elo, selfplay
from asyncrl.agents.selfplay.league import champions_in

TESTS = Path(__file__).parents[1]
QUICK = {"min_size": 64, "batch_size": 64, "steps_per_game": 1, "learning_rate": 3e-3, "width": 16}
QUICK |= {"simulations": 8, "arena_every": 25, "arena_games": 16, "publish_every": 5}


def config_of(steps, **settings):
    table = {"agent": "selfplay", "rollout.concurrency": 16, "stop.env_steps": steps}
    return asyncrl.load_config(table | {"import_paths": [str(TESTS)], "settings": QUICK | settings})


def train(config, **options):
    return asyncio.run(asyncrl.train(config, **options))


def evaluated(folder, episodes, **settings):
    options = sets(**{f"settings__{key}": value for key, value in settings.items()})
    return json.loads(invoke("eval", folder, "--json", "--episodes", episodes, *options))


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nim")
    config = config_of(1500, game="games:Nim", self_play=0.6, league=0.2, eval_opponent="perfect")
    train(config, out=folder, serial=True)
    return folder


def test_nim_is_learnt(nim):
    """With one simulation, the policy alone must win each game that it begins."""
    figures = evaluated(nim, 40, eval_simulations=1)
    assert (figures["wins"], figures["draws"], figures["losses"]) == (0.5, 0, 0.5)


def test_every_champion_is_kept_and_earlier_ones_are_played(nim):
    checkpoint, champions = asyncrl.load_checkpoint(nim), champions_in(nim)
    assert list(champions) == list(range(checkpoint.versions["best"] + 1))

    def place_of(key):
        weights = checkpoint.weights[key]["policy.weight"]
        kept = [asyncrl.load_weights(path)["policy.weight"] for path in champions.values()]
        return [(one == weights).all() for one in kept].index(True)

    assert place_of("rival") < place_of("best") == len(champions) - 1
    assert any("return_against_rival" in line for line in metrics(nim))


def test_rate_shows_that_the_last_champion_is_stronger_than_the_first(nim):
    ratings = json.loads(invoke("rate", nim, "--json"))["ratings"]
    assert [rating["version"] for rating in ratings] == list(champions_in(nim))
    assert ratings[0]["elo"] == 0
    assert ratings[-1]["elo"] > 100
    assert invoke("rate", nim, "--games", 2).split()[:5] == ["version", "elo", "games", "0", "0"]


def test_rate_names_a_damaged_champion(nim, tmp_path):
    folder = shutil.copytree(nim, tmp_path / "run")
    (folder / "champions/000000.safetensors").write_bytes(b"cut")
    with pytest.raises(asyncrl.CheckpointError, match=r"000000\.safetensors"):
        invoke("rate", folder)


def test_a_released_run_has_one_champion_and_other_agents_have_none():
    printed = invoke("rate", TESTS / "fixtures/format-1-agents/tsp", "--json")
    assert [rating["elo"] for rating in json.loads(printed)["ratings"]] == [0]
    for command in ("rate", "play"):
        with pytest.raises(asyncrl.ConfigError, match=f"`asyncrl {command}` is for .*selfplay"):
            invoke(command, TESTS / "fixtures/format-1")


@pytest.mark.parametrize(
    ("typed", "options", "ending"),
    [("7\n\x1b[2J\n" + "0\n" * 9, ["--second"], "You lose."), ("0\n", [], "You left the game.")],
)
def test_a_person_plays_the_run(nim, tmp_path, typed, options, ending):
    (tmp_path / "typed").write_text(typed)
    with (tmp_path / "typed").open() as keys:
        printed = run("play", nim, *options, stdin=keys).out
    assert printed.endswith(f"{ending}\n")
    if options:
        assert printed.startswith("The run plays 1.")  # It leaves eight.
        assert "'7' is not a legal move." in printed
        assert "\x1b" not in printed


def test_a_person_and_the_run_tour_the_same_cities(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "0")
    printed = invoke("play", TESTS / "fixtures/format-1-agents/tsp")
    assert "You score -" in printed
    assert len({line for line in printed.splitlines() if line.startswith("city 1:")}) == 1


def test_a_network_that_collates_learns_from_ragged_observations(tmp_path):
    own = {"game": "games:RaggedNim", "network": "games:counting_network"}
    config = config_of(1200, **own, network_kwargs={"width": 8}, self_play=1, learning_rate=0.02)
    train(config, out=tmp_path, serial=True)
    assert evaluated(tmp_path, 20, eval_simulations=1, eval_opponent="perfect")["wins"] == 0.5


def test_a_game_of_one_player_is_learnt_as_a_duel(tmp_path):
    """Two prizes at random are worth 1, and the best two 1.5."""
    train(config_of(1000, game="games:Picking"), out=tmp_path, serial=True)
    assert evaluated(tmp_path, 200)["mean_return"] > 1.38


@pytest.mark.parametrize("games_ahead", [None, 4])
def test_actors_that_are_ahead_are_held_back(tmp_path, games_ahead):
    settings = {"game": "games:Nim", "steps_per_game": 4, "simulations": 1, "min_size": 8}
    config = config_of(400, **settings, games_ahead=games_ahead, arena_every=1000, batch_size=8)
    result = train(config, out=tmp_path, serial=True)
    lead = result["episodes"] - result["updates"] / 4
    assert (lead <= 4 + 2 * config.rollout.concurrency) == bool(games_ahead)


def test_classes_from_python_reach_the_runs_processes(tmp_path):
    class Local(games.RaggedNim):
        pass

    config = config_of(200, game=Local, network=lambda game: games.counting_network(game))
    assert train(config, out=tmp_path)["env_steps"] >= 200
    with pytest.raises(asyncrl.ConfigError, match=r"settings\.game was the Python object Local"):
        invoke("rate", tmp_path)


def test_a_remote_worker_without_torch_plays_a_users_game_only_from_its_own_config(
    tmp_path, torchless
):
    shutil.copy(TESTS / "games.py", tmp_path / "mine.py")
    config, address = tmp_path / "mine.toml", free_address()
    config.write_text('agent = "selfplay"\nstop.env_steps = 200\nsettings.game = "mine:Nim"')
    with Command("serve", config, "--bind", address, "--out", tmp_path / "run") as serve:
        assert "never named" in run("rollout", "--connect", address, status=2).err
        run("rollout", config, "--connect", address, **torchless)
        serve.ends_with(0)
    assert summary(tmp_path / "run")["episodes"] > 0


async def test_a_champion_that_cannot_be_written_is_logged_and_kept_later(tmp_path, caplog):
    config = config_of(1, game="games:Nim")
    config.run_dir = tmp_path
    (tmp_path / "champions").write_text("in the way")
    async with asyncrl.Server() as server, asyncrl.connect(server) as client:
        selfplay.setup(server, config)
        await client.call("keep_champion")
        assert "a champion is not kept" in caplog.text
        (tmp_path / "champions").unlink()
        await client.call("keep_champion")
    assert list(champions_in(tmp_path)) == [0]


@pytest.mark.parametrize("keep", [1, 5])
def test_checkpoint_keep_says_how_many_stay(tmp_path, keep):
    config = config_of(2000, game="games:Nim", simulations=2)
    config.checkpoint.keep, config.checkpoint.every_seconds = keep, 0.05
    train(config, out=tmp_path, serial=True)
    numbers = [int(path.name) for path in checkpoints(tmp_path)]
    assert numbers[-keep:] == list(range(numbers[-1] - keep + 1, numbers[-1] + 1))
    assert len(numbers) <= keep + 1 < numbers[-1]  # The best stays too.


def test_elo_matches_worked_examples():
    # With the extra draw, this is 3 to 1: 400 · log10(3).
    assert elo.ratings(np.array([[0, 2.5], [8.5, 0]])) == pytest.approx([0, 190.85], abs=0.01)
    true = np.array([0, 350, 200, 900, 1000, 1500])
    points = np.zeros((6, 6))
    for a, b in elo.pairings(6):
        points[a, b] = 1e7 / (1 + 10 ** ((true[b] - true[a]) / 400))
        points[b, a] = 1e7 - points[a, b]
    assert elo.ratings(points) == pytest.approx(true, abs=0.1)
    sweep = np.zeros((40, 40))
    for a, b in elo.pairings(40):
        sweep[b, a] = 64
    assert (np.diff(elo.ratings(sweep)) > 100).all()


def test_a_name_that_is_a_number_means_its_own_move(nim, monkeypatch):
    monkeypatch.setattr(games.Nim, "name_of_move", lambda _, state, n: str(n + 1), raising=False)
    typed = iter("2q")
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    printed = invoke("play", nim, "--set=settings.game_kwargs.stones=10")
    assert "Legal moves: 1, 2, 3\n" in printed
    taken = int(printed.partition("The run plays ")[2][0])
    assert f"({8 - taken}, 0)" in printed
