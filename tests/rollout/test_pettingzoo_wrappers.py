"""Under PettingZoo's wrappers, a game pays what it pays in PettingZoo's own loops."""

import collections

import numpy as np
import pytest
import tasks
from pettingzoo import utils
from pettingzoo.utils import conversions, wrappers

import asyncrl
from asyncrl.rollout.multi_agent import in_turns


def first_legal(observation):
    return int(np.argmax(observation["action_mask"]))


def by_pettingzoo(env):
    env.reset(seed=0)
    returns, moves = collections.Counter(), 0
    for agent in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        returns[agent] += reward
        moves += not (terminated or truncated)
        env.step(None if terminated or truncated else first_legal(observation))
    return returns, moves


def by_asyncrl(env):
    env = in_turns(env)
    acting, _ = env.reset(seed=0)
    returns, moves = collections.Counter(), 0
    while acting:
        moves += len(acting)
        actions = {agent: first_legal(observation) for agent, observation in acting.items()}
        observations, rewards, terminated, truncated, _ = env.step(actions)
        returns.update(rewards)
        acting = {a: one for a, one in observations.items() if not (terminated[a] or truncated[a])}
    return returns, moves


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.MultiEpisodeEnv(env, 3),
        lambda env: wrappers.TerminateIllegalWrapper(env, -1),
        wrappers.AssertOutOfBoundsWrapper,
        wrappers.OrderEnforcingWrapper,
        utils.BaseWrapper,
    ],
)
def test_a_wrapped_game_has_the_moves_and_the_rewards_of_its_own_loop(wrap):
    wanted = by_pettingzoo(wrap(tasks.tictactoe()))
    assert by_asyncrl(wrap(tasks.tictactoe())) == wanted
    assert wanted[0]["player_1"] > 0


def test_turns_in_the_guise_of_a_parallel_game_are_played_as_turns():
    disguised = conversions.turn_based_aec_to_parallel(tasks.tictactoe())
    assert by_asyncrl(disguised) == by_pettingzoo(tasks.tictactoe())
    with pytest.raises(asyncrl.ConfigError, match="without turn_based_aec_to_parallel"):
        by_asyncrl(wrappers.BaseParallelWrapper(disguised))


def test_an_agent_that_observes_nothing_at_its_end_ends_on_its_last_observation():
    class Blind(utils.BaseWrapper):
        def observe(self, agent):
            return None if self.terminations[agent] else super().observe(agent)

    env = in_turns(Blind(tasks.tictactoe()))
    observations, _ = env.reset()
    last = {}
    for move in [0, 3, 1, 4, 2]:
        last |= observations
        observations, *_ = env.step(dict.fromkeys(observations, move))
    np.testing.assert_equal(observations, last)
