"""`actor.env` for PettingZoo's environments, and finding masks."""

import gymnasium
import numpy as np
import pytest
import tasks
from pettingzoo.utils import parallel_to_aec
from pettingzoo.utils.conversions import aec_to_parallel_wrapper

import asyncrl
from asyncrl.reports import Tally
from asyncrl.rollout.masks import mask_method
from asyncrl.rollout.multi_agent import in_turns


def actor_of(factory, **env):
    config, tally = asyncrl.load_config({"env": {"factory": factory, **env}}), Tally()
    return asyncrl.Actor(0, config, tally), tally


@pytest.mark.parametrize("mode", ["inline", "thread", "process"])
async def test_a_turn_based_game_shows_whose_turn_it_is_and_at_the_end_everyone(mode):
    actor, tally = actor_of(tasks.tictactoe, mode=mode)
    observations, _ = await actor.env.reset()
    for turn, move in enumerate([0, 3, 1, 4, 2]):
        assert list(observations) == [f"player_{1 + turn % 2}"]
        outcome = await actor.env.step(dict.fromkeys(observations, move))
        observations, rewards, terminated, truncated, _ = outcome
    assert rewards == {"player_1": 1, "player_2": -1}
    assert (list(terminated.values()), list(truncated.values())) == ([True] * 2, [False] * 2)
    assert (tally.steps, tally.returns) == (5, [0])
    await actor.env.close()


async def test_agents_join_and_leave_a_parallel_game():
    actor, tally = actor_of(tasks.Relay)
    await actor.env.reset()
    moves = [{"early": 2}, {"early": 2, "late": 2}, {"early": 0, "late": 2}, {"late": 0}]
    ended = [(await actor.env.step(actions))[2] for actions in moves]
    playing = {"early": False, "late": False}
    assert ended == [playing, playing, {"early": True, "late": False}, {"late": True}]
    answers = actor.env.env._answers
    assert (tally.steps, tally.returns) == (6, [((answers["early"] == 0) + answers["late"]) / 2])


def test_an_agent_that_is_taken_out_without_a_last_turn_still_gets_its_reward():
    game = tasks.tictactoe()
    step = game.step

    def abrupt(action):
        step(action)
        game.agents = [] if any(game.terminations.values()) else game.agents

    game.step, env = abrupt, in_turns(game)
    observations, _ = env.reset()
    for move in [0, 3, 1, 4, 2]:
        observations, rewards, terminated, _, _ = env.step(dict.fromkeys(observations, move))
    assert (rewards, all(terminated.values())) == ({"player_1": 1, "player_2": -1}, True)


def test_a_turn_has_the_rewards_since_the_agents_last_move():
    game = tasks.Opposites()
    game.metadata, game.render_mode, game.unwrapped = {}, None, game
    env = in_turns(parallel_to_aec(game))
    observations, _ = env.reset(seed=0)
    returns = dict.fromkeys(game.possible_agents, 0.0)
    while env.agents:
        observations, rewards, *_ = env.step(observations)  # Both repeat the bit.
        for agent, reward in rewards.items():
            returns[agent] += reward
    assert returns == {"same": 1, "other": 0}


class Misshapen(tasks.Opposites):
    def _show(self):
        return super()._show() | {"other": np.zeros(3)}


async def test_an_agents_observation_is_checked_against_its_own_space():
    actor, _ = actor_of(Misshapen)
    with pytest.raises(
        asyncrl.EnvironmentFailed, match=r"of 'other' has shape \(3,\), but .* \(\)"
    ):
        await actor.env.reset()


def wrapped_doors(place):
    return gymnasium.wrappers.TimeLimit(tasks.Doors(place), 9)


@pytest.mark.parametrize("env", [{}, {"mode": "process"}, {"vector": 2}])
@pytest.mark.parametrize("place", ["observation", "info", "method", "nowhere"])
async def test_a_mask_is_found_in_each_place(place, env):
    actor, _ = actor_of(wrapped_doors, kwargs={"place": place}, **env)
    mask = await actor.action_mask(*await actor.env.reset())
    members = actor.env.envs if "vector" in env else None
    wanted = [one.unwrapped.mask for one in members] if members else actor.env.unwrapped.mask
    np.testing.assert_array_equal(mask, None if place == "nowhere" else wanted)
    await actor.env.close()


class Shown(tasks.Doors):
    action_masks = property(lambda self: self.mask)


@pytest.mark.parametrize("place", ["method", "nowhere"])
def test_masks_are_found_in_a_vector_of_processes(place):
    env = gymnasium.vector.AsyncVectorEnv([lambda: wrapped_doors(place)] * 2, context="fork")
    env.reset(seed=0)
    method = mask_method(env)
    np.testing.assert_array_equal(
        method and method(), env.call("mask") if place == "method" else None
    )
    env.close()


async def test_masks_may_be_a_property():
    actor, _ = actor_of(Shown, kwargs={"place": "nowhere"})
    assert await actor.action_mask(*await actor.env.reset()) is actor.env.mask


@pytest.mark.parametrize("masks", [{"same": [1, 0], "other": [0, 1]}, [1, 0]])
async def test_a_converted_games_masks_are_found_and_must_be_by_agent(masks):
    def make():
        game = tasks.Opposites()
        game.metadata, game.render_mode, game.unwrapped = {"is_parallelizable": True}, None, game
        game.action_masks, game.last = lambda: masks, None
        return aec_to_parallel_wrapper(parallel_to_aec(game))

    actor, _ = actor_of(make)
    observations, infos = await actor.env.reset()
    asked = actor.action_mask(observations["other"], infos["other"], "other")
    if isinstance(masks, dict):
        assert await asked == [0, 1]
    else:
        with pytest.raises(asyncrl.ConfigError, match="must be a dict by agent"):
            await asked


def test_an_attribute_named_last_makes_no_game_turn_based():
    game = tasks.Opposites()
    game.last = None
    assert len(in_turns(game).reset(seed=0)[0]) == 2
