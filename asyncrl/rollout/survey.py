"""Reading an environment's spaces where no actor plays: in `setup`, `learn` or an export.

An environment is made only for this, and then closed. Like an actor's, it runs in the thread or the
process that `env.mode` names, has a time limit there, and is tried again if making it fails.
"""

import copy
import dataclasses
import functools
import inspect
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from asyncrl.concurrency.blocking import BlockingCall, run_apart
from asyncrl.concurrency.threads import start_thread
from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.log import log
from asyncrl.rollout.checks import ObservationCheck
from asyncrl.rollout.failures import TRIES, cause_of, fix_for, pause_after
from asyncrl.rollout.hosting.fork_server import ENV_FORKS
from asyncrl.rollout.hosting.remote import Remote
from asyncrl.rollout.masks import mask_in, mask_method
from asyncrl.rollout.multi_agent import TurnBased, Turns, in_turns
from asyncrl.rollout.recorded import Record, record_for
from asyncrl.rollout.registered import for_its_process

T = TypeVar("T")

_LASTING = (ConfigError, AttributeError, ImportError, NameError, TypeError)
"""Errors that another try would meet again."""


@dataclasses.dataclass
class Seat:
    """What a survey has found out about one agent of an environment."""

    observation_space: Any
    action_space: Any
    observations: list[Any] = dataclasses.field(default_factory=list)
    """The agent's first observation from each reset in which it took part."""
    has_masks: bool = False
    """Whether the environment gave any agent a mask at a reset."""
    state_space: Any = None
    """The space of a PettingZoo game's `state()`, if that was asked for."""

    def check(self, observation: Any) -> None:
        """Raise a `ConfigError` if training would refuse the observation: its shape, or NaN."""
        fault = self._check.misfit(observation)
        try:
            found = fault or self._check.not_finite(observation, after_cast=True)
        except (TypeError, ValueError):
            found = "something other than numbers"
        if found:
            raise ConfigError(fault or f"the observation holds {found}")

    @functools.cached_property
    def _check(self) -> ObservationCheck:
        return ObservationCheck(self.observation_space)

    def difference_from(self, others: "Seat", called: str = "the others") -> str | None:
        """Why one network cannot play both seats, or None. Observations' bounds may differ."""
        if _form_of(self.observation_space) != _form_of(others.observation_space):
            return f"observes {self.observation_space}, and {called} {others.observation_space}"
        if (
            self.action_space is not others.action_space
            and self.action_space != others.action_space
        ):
            return f"acts in {self.action_space}, and {called} in {others.action_space}"
        return None


def _form_of(space: Any) -> Any:
    """A space's structure, shapes and dtypes, without its bounds. It need not be Gymnasium's."""
    if isinstance(space, Mapping):
        return {key: _form_of(part) for key, part in space.items()}
    if isinstance(space, Sequence):
        return [_form_of(part) for part in space]
    if hasattr(space, "feature_space"):
        return _form_of(space.feature_space), getattr(space, "stack", False)
    return (space.shape, space.dtype) if hasattr(space, "low") else repr(space)


def survey(config: Config, resets: int = 0, state: bool = False) -> dict[Any, Seat]:
    """A seat for each agent, by its name. The only agent of a Gymnasium environment is `None`.

    An environment with several agents is reset at least once. With `state`, its seats have a
    `state_space`.
    """
    record = record_for(config)
    if record and record.answers:
        return _recorded_seats(record, state)
    seats = look_at_env(config, functools.partial(_survey, config.seed, resets, state))
    if record:
        _note(record, seats)
    return seats


def spaces_in(config: Config) -> tuple[Any, Any]:
    """The observation space and the action space."""
    record = record_for(config)
    if record and record.answers and (seat := _recorded_seats(record, False).get(None)):
        return seat.observation_space, seat.action_space
    spaces = look_at_env(config, spaces_of)
    if record and not record.seats:
        _note(record, {None: Seat(*spaces)})
    return spaces


def _note(record: Record, seats: dict[Any, Seat]) -> None:
    """A later survey adds to an earlier one, which may have made resets or asked for the state."""
    earlier = _recorded_seats(record, state=True)
    record.seats = []
    for agent, seat in seats.items():
        before = earlier.get(agent, seat)
        fields = {
            "observation_space": seat.observation_space,
            "action_space": seat.action_space,
            "observations": list(seat.observations or before.observations),
            "has_masks": seat.has_masks or before.has_masks,
            "state_space": before.state_space if seat.state_space is None else seat.state_space,
        }
        record.seats.append({"agent": agent} | fields)


def _recorded_seats(record: Record, state: bool) -> dict[Any, Seat]:
    seats = {}
    for recorded in record.seats or ():
        fields = dict(recorded) if state else recorded | {"state_space": None}
        agent = fields.pop("agent")
        seats[agent] = Seat(**fields)
    return seats


def space_of_state(declared: Any, state: Any) -> Any:
    """A game need not declare a `state_space`, if its state is one array."""
    from gymnasium import spaces

    if isinstance(declared, spaces.Space):
        return declared
    values = np.asarray(state)
    if values.dtype.kind not in "biuf":
        raise ConfigError(f"state() gave {state!r:.80}; give an array, or declare a state_space")
    return spaces.Box(-np.inf, np.inf, values.shape)


def _survey(seed: int, resets: int, state: bool, env: Any) -> dict[Any, Seat]:
    env = in_turns(env)
    if isinstance(env, Turns):
        agents = list(getattr(env, "possible_agents", ()))
        resets = max(1, resets)
        seats = {agent: _seat_of(env, agent) for agent in agents}
    else:
        seats = {None: Seat(env.observation_space, env.action_space)}
    has_masks = False
    for number in range(resets):
        for agent, (observation, info) in _first_observations(env, seed + number).items():
            if agent not in seats:
                seats[agent] = _seat_of(env, agent)
            seats[agent].observations.append(copy.deepcopy(observation))
            has_masks |= mask_in(observation, info) is not None or bool(mask_method(env))
    state_space = None
    if state and isinstance(env, Turns):
        state_space = space_of_state(getattr(env, "state_space", None), env.latest_state())
    return {
        agent: dataclasses.replace(seat, has_masks=has_masks, state_space=state_space)
        for agent, seat in seats.items()
    }


def _seat_of(env: Turns, agent: Any) -> Seat:
    return Seat(env.observation_space(agent), env.action_space(agent))


def _first_observations(env: Any, seed: int) -> dict[Any, tuple[Any, Any]]:
    """Each agent's observation and info, after a reset."""
    result = env.reset(seed=seed)
    observation, info = run_apart(result) if inspect.iscoroutine(result) else result
    if isinstance(env, TurnBased):
        return {agent: (env.observe(agent), env.infos[agent]) for agent in env.agents}
    if isinstance(env, Turns):
        return {agent: (observation[agent], info[agent]) for agent in observation}
    return {None: (observation, info)}


def look_at_env(config: Config, look: Callable[[Any], T]) -> T:
    """Make an environment, return `look(env)`, and close the environment."""
    table = config.env
    if table.mode == "process":  # It is pickled, which the agent's settings may not bear.
        config = type(config)(env=for_its_process(table))
    read = functools.partial(_read, config.make_env, look)
    for failures in itertools.count():
        try:
            return _read_by_mode(read, table.mode, table.start_seconds(failures))
        except _LASTING:
            raise
        except Exception as error:
            if fix_for(error):
                raise ConfigError(f"cannot make the environment: {cause_of(error)}") from error
            if failures + 1 == TRIES:
                error.add_note(f"the environment failed {TRIES} times in a row: {cause_of(error)}")
                raise
            log.warning("remaking an environment that failed", during="make", cause=cause_of(error))
        time.sleep(pause_after(failures + 1))
    raise AssertionError


def check_environment(config: Config) -> None:
    """Find a misspelt environment or a missing package before any process starts."""
    is_required = load_agent(config.agent, config.import_paths).requirements.env
    if config.env.id or config.env.factory or is_required:
        from asyncrl.rollout import making  # Agents with their own games skip Gymnasium.

        making.check(config.env.id, config.env.factory)
    if config.env.id:  # Only making it shows wrong kwargs, or a package that it lacks.
        config.spaces()
    if config.eval.env_kwargs and (config.env.id or config.env.factory):
        try:
            config.for_evaluation().spaces()
        except TypeError as error:
            raise ConfigError(f"eval.env_kwargs do not fit the environment: {error}") from None


def spaces_of(env: Any) -> tuple[Any, Any]:
    return env.observation_space, env.action_space


def _read_by_mode(read: Callable[[], T], mode: str, seconds: float) -> T:
    if mode == "inline":
        return read()
    if mode == "thread":
        call = BlockingCall(read)
        start_thread("env", call.run)
        return call.result(seconds, "env.start_timeout")
    child = Remote(read, ENV_FORKS)
    try:
        return child.call("__call__", seconds=seconds, setting="env.start_timeout")
    finally:
        child.kill()


def _read(make: Callable[[], Any], look: Callable[[Any], T]) -> T:
    env = make()
    try:
        return look(env)
    finally:
        close = getattr(env, "close", None)
        if close and not inspect.iscoroutinefunction(close):
            close()
