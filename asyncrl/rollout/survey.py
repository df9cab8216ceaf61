"""Looking at an environment's agents where no actor plays: in `setup`, `learn` or an export."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from asyncrl.concurrency.blocking import run_apart
from asyncrl.config.schema import Config
from asyncrl.config.spaces import look_at_env
from asyncrl.rollout.masks import mask_in, mask_method
from asyncrl.rollout.turns import TurnBased, Turns, in_turns


@dataclasses.dataclass
class Seat:
    """One agent of an environment."""

    observation_space: Any
    action_space: Any
    observations: list[Any] = dataclasses.field(default_factory=list)
    """One from each reset at which it was there."""
    has_masks: bool = False
    """Whether the environment gave any agent a mask at a reset."""

    def difference_from(self, others: "Seat") -> str | None:
        """Why one network cannot play both, or None. The bounds of observations may differ."""
        if _form_of(self.observation_space) != _form_of(others.observation_space):
            return f"observes {self.observation_space}, and the others {others.observation_space}"
        if (
            self.action_space is not others.action_space
            and self.action_space != others.action_space
        ):
            return f"acts in {self.action_space}, and the others in {others.action_space}"
        return None


def _form_of(space: Any) -> Any:
    """Spaces are told apart by their attributes, since an environment need not be Gymnasium's."""
    if isinstance(space, Mapping):
        return {key: _form_of(part) for key, part in space.items()}
    if isinstance(space, Sequence):
        return [_form_of(part) for part in space]
    return (space.shape, space.dtype) if hasattr(space, "low") else repr(space)


def survey(config: Config, resets: int = 0) -> dict[Any, Seat]:
    """A seat for each agent, by its name. The only agent of a Gymnasium environment is `None`.

    An environment with several agents is reset at least once.
    """
    return look_at_env(config, functools.partial(_survey, config.seed, resets))


def _survey(seed: int, resets: int, env: Any) -> dict[Any, Seat]:
    env = in_turns(env)
    if isinstance(env, Turns):
        agents = list(getattr(env, "possible_agents", ()))
        resets = max(1, resets)
        seats = {agent: _seat_of(env, agent) for agent in agents}
    else:
        seats = {None: Seat(env.observation_space, env.action_space)}
    has_masks = False
    for number in range(resets):
        for agent, (observation, info) in _first_sights(env, seed + number).items():
            if agent not in seats:
                seats[agent] = _seat_of(env, agent)
            seats[agent].observations.append(copy.deepcopy(observation))
            has_masks |= mask_in(observation, info) is not None or bool(mask_method(env))
    return {agent: dataclasses.replace(seat, has_masks=has_masks) for agent, seat in seats.items()}


def _seat_of(env: Turns, agent: Any) -> Seat:
    return Seat(env.observation_space(agent), env.action_space(agent))


def _first_sights(env: Any, seed: int) -> dict[Any, tuple[Any, Any]]:
    """Each agent's observation and info, after a reset."""
    result = env.reset(seed=seed)
    observation, info = run_apart(result) if inspect.iscoroutine(result) else result
    if isinstance(env, TurnBased):
        return {agent: (env.observe(agent), env.infos[agent]) for agent in env.agents}
    if isinstance(env, Turns):
        return {agent: (observation[agent], info[agent]) for agent in observation}
    return {None: (observation, info)}
