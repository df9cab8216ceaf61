"""ppo and dqn learn tasks that need each feature, and their policies come back whole.

Each run is serial, and so repeats. Its policy is then played three ways, which must agree: by
`asyncrl eval`, by `load_policy`, and in onnxruntime.
"""

import numpy as np
import own_networks
import pytest
import tasks
from commands import metrics, summary
from trained_tasks import BothWays, evaluation, mean_return, trained

import asyncrl
from asyncrl.rollout.multi_agent import in_turns

SETS = {"network": "own_networks:Sets"}


def leaves(observation):
    parts = (
        [observation[k] for k in sorted(observation)]
        if type(observation) is dict
        else [observation]
    )
    return [np.array([part]) for part in parts]


def collated(observation):
    return list(own_networks.Sets.collate([observation]).values())


@pytest.mark.parametrize(
    ("agent", "place", "env"),
    [
        ("ppo", "observation", {}),
        ("ppo", "method", {"mode": "thread"}),
        ("ppo", "info", {"vector": 4}),
        ("dqn", "info", {}),
    ],
)
def test_masks(tmp_path, agent, place, env):
    rate = {"learning_rate": 1e-3, "gamma": 0.5, "n_step": 1} if agent == "dqn" else {}
    config = trained(tmp_path, "Doors", 6000, {"kwargs": {"place": place}, **env}, agent, **rate)
    assert evaluation(tmp_path)["mean_return"] > 0.9
    policy = BothWays(tmp_path, leaves)
    assert policy.names[-1] == "mask"
    assert mean_return(config.make_env(), policy, lambda env, _: env.mask) > 0.9


def test_without_masks_an_illegal_action_is_played(tmp_path):
    with pytest.raises(asyncrl.ConfigError, match="the mask was"):
        trained(tmp_path, "Doors", 500, masks=False)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ({}, {"memory": "gru"}),
        ({"kwargs": {"masked": True}}, {"memory": "lstm"}),
        ({"kwargs": {"masked": True}}, {"memory": "transformer", "memory_window": 8}),
        (
            {"kwargs": {"masked": True}, "vector": 4},
            {"memory": "gru", "network": own_networks.Cues},
        ),
    ],
    ids=["alone", "with masks", "a transformer", "with masks, a network and a vector"],
)
def test_memory(tmp_path, env, settings):
    config = trained(tmp_path, "Recall", 9000, env, memory_size=16, **settings)
    assert evaluation(tmp_path)["mean_return"] > 0.9
    policy = BothWays(tmp_path, leaves)
    assert policy.names[:2] + policy.names[-1:] == ["observation.asks", "observation.cue", "state"]
    assert mean_return(config.make_env(), policy) > 0.9


def test_with_a_learning_rate_of_0_a_transformer_learns_the_policy_that_acted(tmp_path):
    settings = {"memory": "transformer", "memory_window": 2, "unroll": 3, "learning_rate": 0}
    trained(tmp_path, "Recall", 1000, **settings)
    assert max(line["kl"] for line in metrics(tmp_path) if "kl" in line) < 1e-12


@pytest.mark.parametrize(("agent", "env"), [("ppo", {}), ("ppo", {"vector": 4}), ("dqn", {})])
def test_a_collating_network(tmp_path, agent, env):
    config = trained(tmp_path, "Marked", 1500, env, agent, **SETS)
    assert evaluation(tmp_path)["mean_return"] > 0.9
    assert mean_return(config.make_env(), BothWays(tmp_path, collated)) > 0.9


def test_two_keys(tmp_path):
    trained(tmp_path, "Opposites", 2500, policies={"copier": ["same"], "flipper": ["other"]})
    figures = evaluation(tmp_path)
    assert figures["return_copier"] == figures["return_flipper"] == figures["mean_return"] == 1
    assert [asyncrl.load_policy(tmp_path, key="flipper")(bit) for bit in (0, 1)] == [1, 0]
    assert {"return_copier", "kl_flipper"} <= {name for line in metrics(tmp_path) for name in line}
    with pytest.raises(asyncrl.ConfigError, match=r"no key 'policy'.*copier, flipper"):
        asyncrl.load_policy(tmp_path)


@pytest.mark.parametrize(
    ("task", "steps", "settings"),
    [("Recall", 4000, {}), ("Marked", 1500, {}), ("Opposites", 2500, {})],
)
def test_no_task_is_solved_without_its_feature(tmp_path, task, steps, settings):
    trained(tmp_path, task, steps, **settings)
    assert evaluation(tmp_path)["mean_return"] < 0.7


def test_all_four_with_agents_that_join_and_leave(tmp_path):
    policies = {"first": ["early"], "second": ["late"]}
    settings = {"policies": policies, "memory": "lstm", "memory_size": 16, **SETS}
    trained(tmp_path, "Relay", 1000, **settings)
    trained(tmp_path, "Relay", 7000, **settings)  # This resumes.
    assert evaluation(tmp_path)["mean_return"] > 0.9
    policy, rng = BothWays(tmp_path, collated, key="second"), np.random.default_rng(0)
    for answer in (0, 1, 1, 0):
        points = tasks.points_for(answer, rng)
        policy.reset()
        assert [policy(points, [0, 0, 1]), policy(0 * points, [0, 0, 1])] == [2, 2]
        assert policy(0 * points, [1, 1, 0]) == 1 - answer


def test_agents_that_wait_for_late_rewards_do_not_enlarge_a_batch(tmp_path):
    trained(tmp_path, "Churn", 4000, unroll=16, batch_size=256)
    assert summary(tmp_path)["updates"] >= 8


def test_a_turn_based_game_is_learnt_by_playing_itself(tmp_path):
    """A first player that moves at random wins 58% against another."""
    trained(tmp_path, "tictactoe", 20_000, learning_rate=3e-3)
    policy, rng = asyncrl.load_policy(tmp_path), np.random.default_rng(0)
    env, wins = in_turns(tasks.tictactoe()), 0
    for _ in range(100):
        observations, _ = env.reset()
        while env.agents:
            ((agent, seen),) = observations.items()
            legal = np.flatnonzero(seen["action_mask"])
            action = policy(seen) if agent == "player_1" else rng.choice(legal)
            observations, rewards, *_ = env.step({agent: action})
        wins += rewards["player_1"] > 0
    assert wins > 75


def test_a_resume_with_other_keys_is_refused_and_the_run_goes_on_with_its_own(tmp_path):
    policies = {"copier": ["same"], "flipper": ["other"]}
    trained(tmp_path, "Opposites", 600, policies=policies)
    with pytest.raises(asyncrl.ConfigError, match=r"has trained the keys \['copier', 'flipper'\]"):
        trained(tmp_path, "Opposites", 1200)
    trained(tmp_path, "Opposites", 1200, policies=policies)
    assert asyncrl.load_checkpoint(tmp_path).weights.keys() == policies.keys()


def test_agents_that_may_join_and_do_not_make_no_batch_larger(tmp_path):
    trained(tmp_path, "Crowd", 1500)
    assert metrics(tmp_path)[-1]["updates"] >= 4


def test_a_set_that_is_empty_at_every_reset_is_exported_for_any_size(tmp_path):
    trained(tmp_path, "Unmarked", 600, **SETS)
    assert BothWays(tmp_path, collated)(np.ones((7, 2), np.float32)) in (0, 1)
