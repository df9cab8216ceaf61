"""What a script is, and the script for a single environment.

A *script* is a generator that plays one environment, and adds its rows to their teams. It yields
where ordinary code would await. To step, it yields the result of `env.start_step`, and is sent the
outcome. To wait for the agent, it yields `ACTIONS`, and is sent the action.

A script makes all of a step's calls before it adds any of that step's rows. So an environment that
fails never leaves half a step behind.

`vector_script.py` and `game_script.py` have the scripts for vectors and for PettingZoo.
"""

from collections.abc import Generator
from typing import Any

from asyncrl.rollout.environment import Environment
from asyncrl.rollout.masks import mask_in
from asyncrl.rollout.seats.lanes import Lane, Stepped
from asyncrl.rollout.seats.teams import Receiver, Seating
from asyncrl.rollout.survey import Seat

Script = Generator[Any, Any, Any]
ACTIONS = object()


def asked_masks(env: Environment) -> Script:
    """The result of the method `action_masks`, or None."""
    if not env.may_have_mask_method:
        return None
    return env.finish_masks((yield env.start_masks()))


def play_single(env: Environment, seat: int, seating: Seating, resume: Receiver) -> Script:
    spaces = Seat(env.declared("observation_space"), env.declared("action_space"))
    team = seating.team_for(None, spaces)
    lane = Lane(env, seat, resume)
    receiver: Any = resume
    if env.config.env.mode == "inline" and team.has_plain_rows:
        receiver = lane
        team.has_lanes = True
    while True:
        observation, info = env.finish_reset((yield env.start_reset()))
        is_first = True
        reward = 0.0
        terminated = truncated = False
        while True:
            mask = None
            if team.wants_masks and not terminated:
                mask = mask_in(observation, info)
                if mask is None and env.may_have_mask_method:  # The test saves a generator.
                    mask = yield from asked_masks(env)
                lane.asks_for_masks = env.may_have_mask_method
            if not is_first:
                team.complete(seat, reward, bool(terminated), bool(truncated), info)
            if terminated or truncated:
                break
            team.offer(seat, is_first, observation, mask, info, receiver)
            given = yield ACTIONS
            is_taken = type(given) is Stepped
            outcome = yield env.adopt_step(*given) if is_taken else env.start_step(given)
            observation, reward, terminated, truncated, info = env.finish_step(outcome)
            is_first = False
        team.end(observation, mask)
        if seating.once:
            return
