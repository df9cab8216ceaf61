"""PettingZoo's environments: both kinds behind one `reset` and `step`, and counting their episodes.

Both kinds take and give dicts by agent, as a parallel environment does. The five dicts of a step
have the same keys: the agents that must act next, and the agents that have just ended. So in a
turn-based game, an agent appears when its turn comes, with the reward that it has gathered since
its last move. The episode is over when no agent is left to act.
"""

import contextlib
import copy
import functools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from asyncrl.errors import ConfigError
from asyncrl.nests.nest import map_leaves
from asyncrl.rollout import checks
from asyncrl.rollout.checks import one_reward

ByAgent = dict[Any, Any]
Outcomes = tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]

T = TypeVar("T")
_NO_STATE = "the agent's settings ask for the game's state; give the environment a state()"
REMEMBERED_AGENTS = 4096  # A game may make up new names for ever.

_TURNS_AS_PARALLEL = "turn_based_aec_to_parallel_wrapper"


class Leavers(OrderedDict[Any, T]):
    """A value for each agent that has lately left.

    A game may still pay them, or bring them back.
    """

    def add(self, agent: Any, value: T) -> None:
        self[agent] = value
        if len(self) > REMEMBERED_AGENTS:
            self.popitem(last=False)


class _Outcome(NamedTuple):
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def in_turns(env: Any) -> Any:
    """Wrap a PettingZoo environment in `Turns`. Any other environment is returned as it is."""
    is_pettingzoo = any(kind.__module__.startswith("pettingzoo.") for kind in type(env).__mro__)
    has_spaces_by_agent = callable(getattr(env, "observation_space", None))
    if not (has_spaces_by_agent and (is_pettingzoo or hasattr(env, "possible_agents"))):
        return env
    if type(env).__name__ == _TURNS_AS_PARALLEL:  # Its agents all seem to act, and only one does.
        return TurnBased(env.aec_env)
    takes_turns = all(callable(getattr(env, name, None)) for name in ("last", "observe"))
    return TurnBased(env) if takes_turns else Parallel(env)


class Turns:
    """The base of both wrappers. Attributes that it lacks are the environment's own."""

    has_several_agents = True

    def __init__(self, env: Any) -> None:
        vars(self).update(env=env, _last_seen={}, _leavers=Leavers(), _owed=Counter())

    def latest_state(self) -> Any:
        """The game's `state()`. Many games have none without agents, and then the last stands."""
        if not hasattr(self.env, "state"):
            raise ConfigError(_NO_STATE)
        if self.env.agents:
            try:
                vars(self)["_latest_state"] = copy.deepcopy(self.env.state())
            except NotImplementedError:
                raise ConfigError(_NO_STATE) from None
            return self._latest_state
        with contextlib.suppress(Exception):
            state = self.env.state()
            is_alike = map_leaves(np.shape, state) == map_leaves(np.shape, self._latest_state)
            if is_alike and not checks.not_finite(state):
                return state
        return self._latest_state

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("env"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)


class TurnBased(Turns):
    def reset(self, **options: Any) -> tuple[ByAgent, ByAgent]:
        self.env.reset(**options)
        self._last_seen.clear()
        self._owed.clear()
        outcomes = self._until_a_turn()
        acting = {agent: one for agent, one in outcomes.items() if not _has_ended(one)}
        observations, _, _, _, infos = _by_field(acting)
        return observations, infos

    def step(self, actions: ByAgent) -> Outcomes:
        self.env.step(actions[self.env.agent_selection])
        return _by_field(self._until_a_turn())

    def _until_a_turn(self) -> dict[Any, _Outcome]:
        """Step past agents that have ended, until an agent must act.

        PettingZoo gives an agent that has ended one more turn, whose action must be None. If that
        starts another game, as in `MultiEpisodeEnv`, the agents that are back simply play on.
        """
        outcomes: dict[Any, _Outcome] = {}
        while agents := self.env.agents:  # Once, since each read passes through every wrapper.
            agent = self.env.agent_selection
            outcome = self._outcome_of(agent)
            if not _has_ended(outcome):
                for back in outcomes.keys() & agents:
                    self._owed[back] += outcomes.pop(back).reward
                outcomes[agent] = outcome._replace(reward=outcome.reward + self._owed.pop(agent, 0))
                self._last_seen[agent] = outcome.observation
                break
            if agent in outcomes:
                raise ValueError(f"{agent!r} has ended, and step(None) did not remove it")
            outcome = outcome._replace(reward=outcome.reward + self._owed.pop(agent, 0))
            outcomes[agent] = copy.deepcopy(outcome)  # The step may reuse its arrays.
            self.env.step(None)
        for agent in [agent for agent, outcome in outcomes.items() if _has_ended(outcome)]:
            self._last_seen.pop(agent, None)
        present = set(agents)
        gone = [agent for agent in self._last_seen if agent not in present]
        return {agent: self._without_a_last_turn(agent) for agent in gone} | outcomes

    def _outcome_of(self, agent: Any) -> _Outcome:
        observation, reward, terminated, truncated, info = self.env.last()
        if observation is None:  # An agent that has ended need not observe.
            observation = self._last_seen.get(agent)
        return _Outcome(observation, one_reward(reward), bool(terminated), bool(truncated), info)

    def _without_a_last_turn(self, agent: Any) -> _Outcome:
        """The last outcome of an agent that the game has simply removed from `agents`."""
        reward = one_reward(self.env._cumulative_rewards.get(agent, 0.0)) + self._owed.pop(agent, 0)
        truncated = bool(self.env.truncations.get(agent))
        return _Outcome(self._last_seen.pop(agent), reward, not truncated, truncated, {})


class Parallel(Turns):
    """A parallel game. An agent that leaves `agents` without a flag counts as terminated."""

    def reset(self, **options: Any) -> tuple[ByAgent, ByAgent]:
        observations, infos = self.env.reset(**options)
        self._last_seen.clear()
        self._leavers.clear()
        if type(_innermost_parallel(self.env)).__name__ == _TURNS_AS_PARALLEL:
            raise ConfigError(
                "the agents of this environment take turns; have env.factory give the turn-based "
                "environment itself, without turn_based_aec_to_parallel"
            )
        seen = {agent: self._seen_by(agent, observations, True) for agent in self.env.agents}
        return seen, {agent: infos.get(agent, {}) for agent in seen}

    def step(self, actions: ByAgent) -> Outcomes:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        present = dict.fromkeys(self.env.agents)
        paid = {agent: None for agent in rewards if agent in self._leavers and rewards[agent]}
        known = paid | actions | present  # The paid come first, before new leavers push them out.
        if len(self._leavers) == REMEMBERED_AGENTS:
            _refuse_rewards_of_strangers(rewards, known)
        outcomes = {}
        for agent in known:
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (truncated or agent in present)
            outcomes[agent] = _Outcome(
                self._seen_by(agent, observations, acts=not (terminated or truncated)),
                one_reward(rewards.get(agent, 0.0)),
                terminated,
                truncated,
                infos.get(agent, {}),
            )
        return _by_field(outcomes)

    def _seen_by(self, agent: Any, observations: ByAgent, acts: bool) -> Any:
        """The agent's observation. An agent that has ended may get none, and keeps its last."""
        last = self._last_seen.pop(agent, None)
        last = self._leavers.get(agent, last)
        if agent not in observations and (acts or last is None):
            raise ValueError(f"{agent!r} is among the agents, and has no observation")
        seen = observations.get(agent, last)
        if acts:
            self._leavers.pop(agent, None)
            self._last_seen[agent] = seen
        else:
            self._leavers.add(agent, seen)
        return seen


def _refuse_rewards_of_strangers(rewards: ByAgent, known: ByAgent) -> None:
    for agent, reward in rewards.items():
        if agent not in known and reward:
            raise ConfigError(
                f"the game paid {agent!r}, which is neither among its agents nor among the last "
                f"{REMEMBERED_AGENTS:,} that left; keep an agent in the game until it is paid"
            )


def _innermost_parallel(env: Any) -> Any:
    while (inner := getattr(env, "__dict__", {}).get("env")) is not None:
        env = inner
    return env


def _has_ended(outcome: _Outcome) -> bool:
    return outcome.terminated or outcome.truncated


def _by_field(outcomes: dict[Any, _Outcome]) -> Outcomes:
    fields: Outcomes = {}, {}, {}, {}, {}
    for agent, outcome in outcomes.items():
        for field, value in zip(fields, outcome, strict=True):
            field[agent] = value
    return fields


class MultiAgent:
    """Counts a game's steps and returns.

    Each action is a step, and the return is the agents' mean.
    """

    def __init__(self, observation_space: Callable[[Any], Any]) -> None:
        self.team_of: Callable[[Any], str] = lambda agent: ""
        self.acting = 0
        """How many agents act next."""
        self._playing: dict[Any, str] = {}
        """The team of each agent that has not left."""
        self._leavers: Leavers[str] = Leavers()
        self._sizes: Counter[str] = Counter()
        self._rewards: defaultdict[str, float] = defaultdict(float)
        """Each team's summed rewards in this episode. `_sizes` has its number of agents."""
        self._observation_space = observation_space
        self.check_of = functools.lru_cache(REMEMBERED_AGENTS)(self._new_check)

    def _new_check(self, agent: Any) -> checks.ObservationCheck:
        space = self._observation_space(agent)
        return checks.ObservationCheck(space, f"the observation of {agent!r}")

    def begin(self, observations: ByAgent) -> None:
        if not observations:
            raise ValueError("no agent is there to act after a reset")
        for record in (self._playing, self._leavers, self._sizes, self._rewards):
            record.clear()
        for agent in observations:
            self._admit(agent)
        self.acting = len(observations)

    def count(self, outcome: Outcomes) -> tuple[int, float | None]:
        """Returns how many steps were taken, and the episode's return if it has ended."""
        _, rewards, terminated, truncated, _ = outcome
        for agent, reward in rewards.items():
            if not abs(reward) < checks.LARGEST_REWARD:
                raise ValueError(f"the reward of {agent!r} is {reward}")
            team = self._playing[agent] if agent in self._playing else self._admit(agent)
            self._rewards[team] += reward
            if terminated[agent] or truncated[agent]:
                self._leavers.add(agent, self._playing.pop(agent))
        steps = self.acting
        self.acting = sum(not (terminated[agent] or truncated[agent]) for agent in rewards)
        return steps, None if self.acting else sum(self._rewards.values()) / self._sizes.total()

    def mean_returns(self) -> dict[str, float]:
        """Each team's mean return in this episode so far."""
        return {team: self._rewards[team] / size for team, size in self._sizes.items()}

    def _admit(self, agent: Any) -> str:
        """Add an agent to its team, and return the team. An agent that comes back counts once."""
        team = self._leavers.pop(agent, None)
        if team is None:
            team = self.team_of(agent)
            self._sizes[team] += 1
        self._playing[agent] = team
        return team
