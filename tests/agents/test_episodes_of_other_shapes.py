"""ppo and dqn learn the tasks of `episode_tasks`, and their policies come back whole.

Each run is serial, and so repeats.
"""

import json
from pathlib import Path

import episode_tasks
import lifecycle
import numpy as np
import onnxruntime
import pytest
import tomli_w
from commands import Command, metrics, run, summary
from episode_tasks import CUES
from fakes import free_address
from gymnasium import spaces
from in_process import invoke
from trained_tasks import BothWays, evaluation, mean_return, trained

import asyncrl
from asyncrl.agents.ppo import past
from asyncrl.agents.ppo.network import Network
from asyncrl.agents.spaces.views import Conventions, View

TESTS = Path(__file__).parents[1]
PAIR = spaces.Tuple([spaces.Discrete(2)] * 2)
QUICK_DQN = {"learning_rate": 3e-3, "gamma": 0.5, "n_step": 1}
OWN_NETWORK = {"network": "episode_tasks:PointScores"}


def train(folder, task, steps, *arguments, **settings):
    return trained(folder, f"episode_tasks:{task}", steps, *arguments, **settings)


def padded_points(observation):
    points = observation["points"][None]
    return [np.array([observation["left"]]), points, np.ones(points.shape[:2], bool)]


def collated_points(observation):
    return padded_points(observation)[1:]


@pytest.mark.parametrize("env", [{}, {"vector": 4}], ids=["single", "vector"])
def test_a_simulator_that_calls_the_agent(tmp_path, env):
    train(tmp_path, "descent", 2500, env)
    assert evaluation(tmp_path)["mean_return"] == 1


@pytest.mark.parametrize(
    ("agent", "env", "settings", "inputs"),
    [
        ("ppo", {}, {}, padded_points),
        ("ppo", {"vector": 4, "kwargs": {"masked": True}}, {}, padded_points),
        ("ppo", {"kwargs": {"masked": True}, "mode": "thread"}, {}, padded_points),
        ("ppo", {}, OWN_NETWORK, collated_points),
        ("dqn", {"kwargs": {"masked": True}}, QUICK_DQN, padded_points),
    ],
    ids=["ppo", "in a vector with masks", "with masks", "with a network", "dqn with masks"],
)
def test_candidates(tmp_path, agent, env, settings, inputs):
    settings = {"candidates": "points", "learning_rate": 5e-3} | settings
    config = train(tmp_path, "OddOneOut", 5000, env, agent, **settings)
    assert evaluation(tmp_path)["mean_return"] > 0.9
    assert mean_return(config.make_env(), BothWays(tmp_path, inputs)) > 0.9


def test_a_mask_of_candidates_in_a_vectors_observations(tmp_path):
    env = {"vector": 4, "kwargs": {"masked": True}}
    train(tmp_path, "MaskObserved", 5000, env, candidates="points", learning_rate=5e-3)
    policy = BothWays(tmp_path, padded_points)
    assert policy.names == ["observation.left", "observation.points", "present", "mask"]
    assert evaluation(tmp_path)["mean_return"] > 0.9
    env = episode_tasks.MaskObserved(masked=True)
    assert mean_return(env, policy, lambda env, info: env._mask) > 0.9


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_a_truncated_episode_needs_candidates_to_be_valued_by(tmp_path, agent):
    with pytest.raises(asyncrl.ConfigError, match="truncated at an observation without cand"):
        train(tmp_path, "horizon", 600, {"kwargs": {"left_over": 0}}, agent, candidates="points")


@pytest.mark.parametrize(("agent", "kwargs"), [("ppo", {}), ("dqn", {"last_mask": [0, 0, 0]})])
def test_a_simulators_horizon_is_not_its_end(tmp_path, agent, kwargs):
    train(tmp_path, "horizon", 3000, {"kwargs": kwargs}, agent, candidates="points")
    assert asyncrl.load_policy(tmp_path)({"points": episode_tasks.HORIZON_POINTS}) == 0


def test_an_export_ignores_what_pads_the_candidates(tmp_path):
    train(tmp_path, "OddOneOut", 600, candidates="points")
    invoke("export", tmp_path, "--out", tmp_path / "policy.onnx")
    rng, policy = np.random.default_rng(0), asyncrl.load_policy(tmp_path)
    sets = [np.float32(rng.uniform(-1, 1, (count, 2))) for count in (1, 30, 4, 17, 2, 9)]
    present = np.arange(40) < np.array([[len(points)] for points in sets])
    padded = np.full((len(sets), 40, 2), np.nan, np.float32)
    padded[present] = np.concatenate(sets)
    inputs = {"observation.left": np.ones(6, int), "observation.points": padded, "present": present}
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    assert actions.tolist() == [policy({"points": points, "left": 1}) for points in sets]


def test_candidates_with_memory(tmp_path):
    settings = {"candidates": "colours", "memory": "gru", "memory_size": 32, "entropy_weight": 0.2}
    config = train(tmp_path, "RecallACandidate", 20_000, learning_rate=2.5e-3, **settings)

    def inputs(observation):
        colours = np.array([observation["colours"]])
        return [np.array([observation["cue"]]), colours, np.ones(colours.shape, bool)]

    assert evaluation(tmp_path)["mean_return"] > 0.9
    assert mean_return(config.make_env(), BothWays(tmp_path, inputs)) > 0.9


@pytest.mark.parametrize("env", [{}, {"vector": 4}], ids=["single", "vector"])
def test_actions_in_parts(tmp_path, env):
    config = train(tmp_path, "Workbench", 6000, env)
    assert evaluation(tmp_path)["mean_return"] > 0.9
    policy = asyncrl.load_policy(tmp_path)
    assert mean_return(config.make_env(), policy) > 0.9

    invoke("export", tmp_path, "--out", tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    names = [output.name for output in session.get_outputs()]
    assert names == ["action.grip.0", "action.grip.1", "action.tool"]
    mask = np.array([[1, 1, 1, 1, 1, 1, 0]] * 2, bool)  # The fingers' flags come first.
    outputs = session.run(None, {"observation": np.arange(2), "mask": mask})
    for cue, (force, fingers, tool) in enumerate(zip(*outputs, strict=True)):
        action = policy(cue, {"tool": [1, 1, 0]})
        assert (action["tool"], action["grip"][1].tolist()) == (tool, fingers.tolist())
        np.testing.assert_allclose(action["grip"][0], force, atol=1e-4)


@pytest.mark.parametrize(("elapsed", "route"), [("hours", 1), (None, 0)])
@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_a_slow_step_is_discounted_by_its_time(tmp_path, agent, elapsed, route):
    rate = {"learning_rate": 3e-3} if agent == "dqn" else {}
    train(tmp_path, "Routes", 2500, None, agent, elapsed=elapsed, **rate)
    assert asyncrl.load_policy(tmp_path)(0) == route


def right_answers(policy, questions, observation_of=lambda cue: cue):
    return np.mean([policy(observation_of(cue)) == cue % CUES for cue in range(questions)])


def test_a_critic_that_sees_the_weather_finds_the_small_reward(tmp_path):
    train(tmp_path / "with", "Weather", 12_000, critic_only=["weather"], learning_rate=3e-3)
    policy = BothWays(tmp_path / "with", lambda observation: [np.array([observation["cue"]])])
    assert policy.names == ["observation.cue"]
    assert right_answers(policy, CUES, lambda cue: {"cue": cue}) == 1

    blind = {"kwargs": {"shows_weather": False}}
    train(tmp_path / "without", "Weather", 12_000, blind, learning_rate=3e-3)
    policy = asyncrl.load_policy(tmp_path / "without")
    assert right_answers(policy, CUES, lambda cue: {"cue": cue}) < 0.7


@pytest.mark.parametrize(("share", "least", "most"), [(0.8, 0.9, 1), (0, 0, 0.7)])
def test_past_opponents_teach_what_the_present_one_never_asks(tmp_path, share, least, most):
    settings = {"policies": {"leader": ["leader"], "follower": ["follower"]}, "entropy_weight": 0}
    train(tmp_path, "Blunders", 24_000, past_opponents=share, past_every=1000, **settings)
    policy = asyncrl.load_policy(tmp_path, key="follower")
    assert least <= right_answers(policy, episode_tasks.Blunders.QUESTIONS) <= most


def test_the_pool_is_bounded_survives_a_resume_and_is_rated(tmp_path, monkeypatch):
    monkeypatch.setattr(past, "_MOST_KEPT", 5)
    settings = {"past_opponents": 0.5, "past_every": 2, "learning_rate": 3e-3}
    trained(tmp_path, "tictactoe", 2000, **settings)
    before = past.kept_versions(tmp_path, "policy")
    untrained = next(iter(before.values())).read_bytes()
    trained(tmp_path, "tictactoe", 12_000, **settings)
    after = past.kept_versions(tmp_path, "policy")
    assert 1 < len(before) <= len(after) == 5
    assert max(after) > max(before)
    assert after[min(before)].read_bytes() == untrained

    options = "--json", "--games", 40, "--set=settings.past_opponents=0"
    ratings = json.loads(invoke("rate", tmp_path, *options))["ratings"]
    assert {one["version"] for one in ratings} >= after.keys()
    assert ratings[-1]["elo"] > ratings[0]["elo"] + 50


EVERYTHING = {
    "candidates": "points",
    "elapsed": "hours",
    "critic_only": ["answer", "state"],
    "past_opponents": 0.3,
    "past_every": 5,
    "memory": "gru",
    "memory_size": 8,
    "learning_rate": 5e-3,
    "policies": {"first": ["a"], "second": ["b"]},
}


@pytest.mark.parametrize(
    ("network", "inputs"),
    [
        ({"memory": "transformer", "memory_window": 2}, padded_points),
        (OWN_NETWORK, collated_points),
    ],
    ids=["built-in, with a transformer", "own network"],
)
def test_all_of_them_together(tmp_path, network, inputs):
    train(tmp_path, "Everything", 1000, **EVERYTHING | network)
    train(tmp_path, "Everything", 11_000, **EVERYTHING | network)  # This resumes.
    assert evaluation(tmp_path)["mean_return"] > 0.9
    policy = BothWays(tmp_path, inputs, key="second")
    assert mean_return(episode_tasks.OddOneOut(masked=True), policy) > 0.9
    assert len(past.kept_versions(tmp_path, "second")) > 3
    assert "return_first_past" in {name for line in metrics(tmp_path) for name in line}


def test_all_of_them_in_processes(tmp_path):
    config = {
        "env": {"factory": "episode_tasks:Everything", "mode": "process"},
        "rollout": {"workers": 2, "concurrency": 2},
        "stop": {"env_steps": 500},
        "eval": {"every_steps": 300, "episodes": 4},
        "settings": EVERYTHING | {"batch_size": 64, "unroll": 8},
    }
    (tmp_path / "all.toml").write_text(tomli_w.dumps(config))
    run("train", tmp_path / "all.toml", "--out", tmp_path / "run", cwd=TESTS)
    assert summary(tmp_path / "run")["updates"] > 2
    assert not summary(tmp_path / "run")["env_errors"]
    assert any("eval_return_second" in line for line in metrics(tmp_path / "run"))


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("OddOneOut", {"candidates": "jobs"}, "names 'jobs', which is no key"),
        ("OddOneOut", {"candidates": "left"}, "must be a Sequence"),
        ("OddOneOut", {"candidates": "points", "critic_only": ["points"]}, "the actor needs"),
        ("Weather", {"critic_only": ["cue", "weather"]}, "nothing to observe"),
        ("Weather", {"critic_only": ["state"]}, "names 'state', which is no key"),
        ("Blunders", {"critic_only": ["state"]}, "give the environment a state"),
        ("Routes", {"past_opponents": 0.5}, "is for a PettingZoo environment"),
        ("Routes", {"elapsed": "minutes"}, r"info\['minutes'\] is missing"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, task, settings, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        train(tmp_path, task, 600, **settings)


def lottery(steps, **for_evaluations):
    return {
        "env": {"factory": "episode_tasks:lottery", "kwargs": {"prize": 1, "fee": 0.25}},
        "eval": {"every_steps": 200, "episodes": 2, "env_kwargs": for_evaluations},
        "stop": {"env_steps": steps},
        "rollout": {"concurrency": 8},
        "settings": {"batch_size": 64, "unroll": 2},
    }


def evaluated_returns(folder):
    return {line["eval_mean_return"] for line in metrics(folder) if "eval_mean_return" in line}


def test_evaluations_play_with_their_own_arguments_and_the_best_is_of_the_latest(tmp_path):
    summed_up = lifecycle.train(asyncrl.load_config(lottery(500, prize=7)), tmp_path)
    assert summed_up["mean_return"] == 0.75
    assert evaluated_returns(tmp_path) == {evaluation(tmp_path)["mean_return"]} == {6.75}
    lifecycle.train(asyncrl.load_config(lottery(1000, prize=2)), tmp_path)
    assert asyncrl.load_checkpoint(tmp_path, name="best").store["mean_return"] == 1.75


def test_a_worker_with_a_config_of_its_own_evaluates_as_the_run_asks(tmp_path):
    for name, prize in ("server", 7), ("worker", 3):
        (tmp_path / f"{name}.toml").write_text(tomli_w.dumps(lottery(500, prize=prize)))
    address, folder = free_address(), tmp_path / "run"
    serve = "serve", tmp_path / "server.toml", "--bind", address, "--out", folder
    with Command(*serve, cwd=TESTS) as server:
        run("rollout", tmp_path / "worker.toml", "--connect", address, cwd=TESTS)
        server.ends_with(0)
    assert evaluated_returns(folder) == {6.75}


@pytest.mark.parametrize(
    ("changes", "message"), [({"tickets": 3}, "acts in Discrete"), ({"price": 3}, "price")]
)
@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_evaluations_that_cannot_work_are_refused(tmp_path, agent, changes, message):
    config = lottery(500, **changes) | {"agent": agent, "settings": {}}
    (tmp_path / "lottery.toml").write_text(tomli_w.dumps(config))
    with pytest.raises(asyncrl.ConfigError, match=f"eval.env_kwargs.*{message}"):
        invoke("train", tmp_path / "lottery.toml", "--serial", "--out", tmp_path / "run")


def test_a_critics_key_cannot_change_what_the_actor_is_given():
    settings = {"critic_only": ["weather"], "memory": "gru"}
    config = asyncrl.load_config({"env.factory": "episode_tasks:Weather", "settings": settings})
    (seat,) = asyncrl.survey(config).values()
    view, network = View(seat, Conventions.of(config), masks=True), Network(seat, config)
    calm, stormy = ([{"cue": 3, "weather": weather}] for weather in (0, 1))
    np.testing.assert_equal(view.for_call(view.stack(calm)), view.for_call(view.stack(stormy)))
    np.testing.assert_equal(network.inputs_for(calm), network.inputs_for(stormy))
    assert not np.array_equal(view.stack(calm)[-1], view.stack(stormy)[-1])


@pytest.mark.parametrize("final", ["{}", "NaN", "raises"])
def test_a_game_without_a_final_state_loses_no_step(tmp_path, final):
    env = {"kwargs": {"final": final}}
    train(tmp_path, "Fading", 600, env, critic_only=["state"])  # It asserts that none failed.
    assert summary(tmp_path)["mean_return"] > 0


@pytest.mark.parametrize("mask", [{}, {"tool": None}, {"grip": (None, None)}])
def test_a_mask_without_flags_allows_everything(tmp_path, mask):
    train(tmp_path, "Workbench", 300)
    policy = asyncrl.load_policy(tmp_path)
    np.testing.assert_equal(policy(0, mask), policy(0))


@pytest.mark.parametrize(
    ("kind", "stack", "given"),
    [
        (PAIR, True, [(0, 1), (1, 1)]),
        (PAIR, True, ([0, 1], [1])),
        (spaces.Dict(size=spaces.Discrete(2)), False, [{"colour": 1}]),
        (spaces.Box(0, 1, (3,)), True, np.zeros((4, 2))),
    ],
)
def test_candidates_of_another_form_are_refused_by_their_key(kind, stack, given):
    space = spaces.Dict(jobs=spaces.Sequence(kind, stack=stack))
    conventions = Conventions("auto", True, candidates="jobs")
    view = View(asyncrl.Seat(space, spaces.Discrete(9)), conventions, masks=False)
    with pytest.raises(asyncrl.ConfigError, match=r"observation\['jobs'\] does not fit"):
        view.stack([{"jobs": given}])


@pytest.mark.parametrize("mode", ["inline", "thread"])
async def test_the_critics_state_is_of_the_same_moment_as_the_observation(mode):
    """simple_spread's state is its agents' observations, one after the other."""
    env = {"factory": "mpe2.simple_spread_v4:parallel_env", "mode": mode}
    config = asyncrl.load_config({"env": env, "settings.critic_only": ["state"]})
    conventions, actor = Conventions.of(config, needs_game_state=True), asyncrl.Actor(0, config)
    async with conventions.seats([actor], masks=True) as seats:
        for _ in range(30):  # past an episode's end
            ready = await anext(seats)
            own, hidden = View(seats.spaces(ready.team), conventions, True)(ready.observations)
            np.testing.assert_array_equal(hidden, [own.ravel()] * 3)
            seats.act([1, 2, 4])
    await actor.env.close()
