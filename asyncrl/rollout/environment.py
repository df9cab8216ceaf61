"""An actor's environment: awaited, counted, and remade when it fails.

The user's environment is made on first use, in the host that `env.mode` names. Each `reset` and
`step` is timed and checked, and its steps and returns go into the worker's `Tally`. After any
failure it is closed, and the next `reset` makes a new one.
"""

import asyncio
import contextlib
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import CoroutineType
from typing import Any

import numpy as np

from asyncrl.agent.metrics import Tally
from asyncrl.concurrency.finishing import despite_cancellation
from asyncrl.concurrency.watchdog import Watchdog
from asyncrl.config.agents import load_agent
from asyncrl.config.env_failures import TRIES, cause_of, pause_after, warn_once
from asyncrl.config.schema import Config
from asyncrl.errors import FORGOTTEN_AWAIT, ConfigError, Error
from asyncrl.log import log
from asyncrl.rollout import outcomes
from asyncrl.rollout.hosts import HOSTS, Host
from asyncrl.rollout.masks import mask_in, mask_of_agent
from asyncrl.rollout.normalisers import Statistics
from asyncrl.rollout.several import SeveralAgents

TRUE_RETURN = "true_return"
"""The metric for the return in `info["episode"]`, which reward wrappers further out leave alone."""

_STEPS_TO_RECOVER = 1000  # or one whole episode
_STEPS_PER_TURN = 256  # an actor that awaits nothing else still lets the others run

Outcome = tuple[Any, Any, Any, Any, dict[str, Any]]


class EnvironmentFailed(Error):
    """The episode is lost. The runner calls `play` again, and the next `reset` remakes it."""


class Environment:
    """Gymnasium's `reset` and `step`, awaited. Other attributes are the environment's own."""

    def __init__(self, config: Config, rng: np.random.Generator, tally: Tally) -> None:
        self._config = config
        self._rng = rng
        self._tally = tally
        self._watchdog = Watchdog(config.env.timeout, "env.timeout")
        self._host: Host | None = None
        self._player: Any = None
        """The host's, once the environment is made."""
        self._seed: int | None = None
        """For the first `reset` of a new environment."""
        self._shapes: outcomes.Shapes = None
        self._several: SeveralAgents | None = None
        self._may_have_mask_method = True
        self._borrowed: Statistics = []
        self._normalises = False
        self._has_warned = False
        self._return = 0.0
        self._steps = self._failures = self._failed_makes = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return (self._host or self._make_blocking()).attribute(name)

    async def make_ahead(self) -> None:
        """Make it now, if reading a space first would have the loop wait for it, or for a retry."""
        table = self._config.env
        is_hosted = table.mode != "inline" and (table.id or table.factory)
        if self._player is None and (is_hosted or self._failed_makes):
            await self._make()

    async def reset(self, *, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        if self._player is None:
            await self._make()
        if seed is None:
            seed = self._seed
        self._seed = None
        try:
            self._begin(options.get("options"))
            started = time.perf_counter()
            result = self._player.reset(seed=seed, **options)
            self._tally.blocked_seconds += time.perf_counter() - started
            if inspect.isawaitable(result):
                result = await self._in_time(result)
            observation, info = result
            self._check(observation)
            if self._several:
                self._several.begin(observation)
        except Exception as error:
            raise await self._failed("reset", error) from error
        return observation, info

    async def step(self, action: Any) -> Outcome:
        if self._player is None:
            raise RuntimeError("the environment is new: await its reset() before step()")
        if type(action) is CoroutineType:  # An environment may take it for a valid action.
            raise TypeError(f"the action: {FORGOTTEN_AWAIT}")
        self._steps += 1
        if not self._steps % _STEPS_PER_TURN:
            await asyncio.sleep(0)
        if self._tally.resumed:
            await self._tally.resumed.wait()
        try:
            started = time.perf_counter()
            result = self._player.step(action)
            self._tally.blocked_seconds += time.perf_counter() - started
            if type(result) is not tuple and inspect.isawaitable(result):
                result = await self._in_time(result)
            observation, _, _, _, _ = result
            self._check(observation)
            return self._count(result)
        except Exception as error:
            raise await self._failed("step", error) from error

    async def close(self) -> None:
        await close_all([self])

    async def _find_mask(self, observation: Any, info: Any, agent: Any) -> Any:
        mask = self._mask_in(observation, info)
        if mask is not None or not self._may_have_mask_method or self._host is None:
            return mask
        try:
            masks = self._host.action_masks()
            if inspect.isawaitable(masks):
                masks = await self._in_time(masks)
        except Exception as error:
            raise await self._failed("action_masks", error) from error
        self._may_have_mask_method = masks is not NotImplemented
        if masks is NotImplemented:
            return None
        if self._several and self._several.acting > 1 and not isinstance(masks, Mapping | None):
            raise ConfigError(
                "several agents act at once, so action_masks() must be a dict by agent"
            )
        return mask_of_agent(masks, agent)

    def _mask_in(self, observation: Any, info: Any) -> Any:
        return mask_in(observation, info)

    # Checking and counting

    def _check(self, observation: Any) -> None:
        misfits: Iterable[str] = ()
        if self._several:
            misfits = self._several.misfits(observation)
        elif getattr(observation, "shape", ()) != self._shapes and self._shapes is not None:
            misfits = outcomes.misfits(observation, self._shapes)
        for misfit in misfits:
            self._object_to(f"{misfit}; correct the one that is wrong")
        if found := outcomes.not_finite(observation):
            if found == "NaN":
                raise ValueError("the observation holds NaN")
            self._object_to("the observation holds infinity; clip it to finite bounds")

    def _object_to(self, fault: str) -> None:
        """An agent that does not go by the space may cope with it."""
        if self._has_warned:
            return
        agent = load_agent(self._config.agent, self._config.import_paths)
        if agent.requirements.strict_observations:
            raise ValueError(fault)
        self._has_warned = True
        warn_once("an environment gives observations that a model may not take", fault)

    def _begin(self, options: Any) -> None:
        self._return = 0.0

    def _count(self, outcome: Outcome) -> Outcome:
        """Returns it with its reward as a number."""
        if self._several:
            return self._count_several(self._several, outcome)
        observation, reward, terminated, truncated, info = outcome
        if type(reward) not in outcomes.NUMBERS:
            reward = outcomes.one_reward(reward)
            outcome = observation, reward, terminated, truncated, info
        self._return += float(reward)
        if not math.isfinite(self._return):
            raise ValueError(f"the reward is {reward}")
        self._tally.steps += 1
        if terminated or truncated:
            self._count_episodes([self._return], info, ended=[True])
        return outcome

    def _count_several(self, several: SeveralAgents, outcome: Outcome) -> Outcome:
        steps, mean_return = several.count(outcome)
        self._tally.steps += steps
        if mean_return is not None:
            self._count_episodes([mean_return], None, ended=[True])
        return outcome

    def _count_episodes(self, returns: list[float], info: Any, ended: Any) -> None:
        self._tally.returns += returns
        self._failures = 0
        if info:
            for recorded in outcomes.recorded_returns(info, ended):
                self._tally.metrics.add({TRUE_RETURN: recorded})

    async def _in_time(self, pending: Awaitable[Any]) -> Any:
        started = time.perf_counter()
        try:
            with self._watchdog:
                return await pending
        finally:
            self._tally.awaited_seconds += time.perf_counter() - started

    # Making, failing and closing

    async def _make(self) -> None:
        """Try until it is made, or has failed too often."""
        while self._player is None:
            await self._close(is_broken=True)  # one whose making was cancelled
            if self._failed_makes:
                await asyncio.sleep(pause_after(self._failed_makes))
            host = self._new_host()
            try:
                self._adopt(host, await host.make(self._start_seconds()))
            except Exception as error:
                failure = self._failed_to_make(host, error)
                if not isinstance(failure, EnvironmentFailed):
                    raise failure from error

    def _make_blocking(self) -> Host:
        """One try, for an attribute that is read first. `make_ahead` makes the next ones."""
        host = self._new_host()
        try:
            self._adopt(host, host.make_blocking(self._start_seconds()))
        except Exception as error:
            raise self._failed_to_make(host, error) from error
        return host

    def _start_seconds(self) -> float:
        return self._config.env.start_seconds(self._failed_makes)

    def _new_host(self) -> Host:
        if not self._failed_makes:  # A retry plays the episodes that the first try would have.
            self._seed = self._draw_seed()
        assert self._seed is not None
        self._host = HOSTS[self._config.env.mode](self._config, self._borrowed, self._seed)
        return self._host

    def _adopt(self, host: Host, fresh_normalisers: list[str]) -> None:
        space = getattr(self, "observation_space", None)
        if callable(space) and hasattr(self, "has_several_agents"):
            self._several = SeveralAgents(space)
        else:
            self._shapes = self._declared_shapes()
            if seed := getattr(getattr(self, "action_space", None), "seed", None):
                seed(self._draw_seed())
        self._normalises = bool(fresh_normalisers)
        for name in fresh_normalisers:
            warn_once("a wrapper's statistics are not saved with the weights", _afresh(name))
        self._player = host.player
        self._failed_makes = 0

    def _declared_shapes(self) -> outcomes.Shapes:
        return outcomes.shapes_of(getattr(self, "observation_space", None))

    def _draw_seed(self) -> int:
        return int(self._rng.integers(1 << 31))

    def _failed_to_make(self, host: Host, error: Exception) -> Exception:
        self._host = None
        host.abandon()
        self._failed_makes += 1
        return self._report("make", error, self._failed_makes)

    async def _failed(self, action: str, error: Exception) -> Exception:
        self._failures = 1 if self._steps > _STEPS_TO_RECOVER else self._failures + 1
        self._steps = 0
        is_stuck = isinstance(error, TimeoutError) and self._player is self._host
        if is_stuck and self._host:
            self._host.abandon()
            self._host = None
        await despite_cancellation(self._close(is_broken=True))
        return self._report(action, error, self._failures)

    def _report(self, action: str, error: Exception, in_a_row: int) -> Exception:
        """Count and log a failure. Returns what to raise for it."""
        if isinstance(error, ConfigError):  # Another try would go the same way.
            return ConfigError(str(error))
        self._tally.env_errors += 1
        cause = cause_of(error)
        if in_a_row >= TRIES:
            return RuntimeError(f"the environment failed {in_a_row} times in a row: {cause}")
        trace = error if self._tally.is_news(cause) else None
        log.warning(
            "remaking an environment that failed", during=action, cause=cause, exc_info=trace
        )
        return EnvironmentFailed(f"the environment's {action} failed: {cause}")

    async def _close(self, is_broken: bool) -> None:
        host = self._host
        self._host = self._player = None
        self._watchdog.stop()
        if host is None:
            return
        seconds = self._config.env.close_timeout
        try:
            async with asyncio.timeout(seconds) as limit:
                await host.close()
        except Exception as error:
            late = f"it took over env.close_timeout, {seconds:g} s"
            if limit.expired() or not is_broken:
                cause = late if limit.expired() else cause_of(error)
                warn_once("an environment did not finish closing", cause)
        finally:
            host.abandon()


def find_mask(env: Environment, observation: Any, info: Any, agent: Any) -> Awaitable[Any]:
    """No method, since the public names of an `Environment` are those of the user's."""
    return env._find_mask(observation, info, agent)


async def close_all(
    envs: Iterable[Environment], on_each: Callable[[], None] = lambda: None
) -> None:
    """Close them side by side, even if this is cancelled. `on_each` is called as each begins."""

    async def close(env: Environment) -> None:
        on_each()
        await env._close(is_broken=False)

    await despite_cancellation(asyncio.gather(*(close(env) for env in envs if env._host)))


async def lend_statistics(lenders: Iterable[Environment], borrower: Environment) -> None:
    """The borrower, which is not made yet, will normalise as the most played of the lenders."""
    candidates = [env for env in lenders if env._normalises and env._player is not None]
    lender = max(candidates, key=lambda env: env._steps, default=None)
    if lender and lender._host:
        with contextlib.suppress(Exception):  # The lender's own actor reports that it has failed.
            async with asyncio.timeout(lender._config.env.timeout):
                borrower._borrowed = await lender._host.statistics()


def _afresh(wrapper: str) -> str:
    return (
        f"{wrapper} starts afresh in `asyncrl eval` and on a resume, and an exported policy lacks "
        "it; remove it, and normalise in the model, as ppo does by itself"
    )
