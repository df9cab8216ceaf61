"""The user's environment, at the place where it runs: the loop, a thread or a child process."""

import functools
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.process import seed_globals, seed_torch
from asyncrl.rollout.masks import mask_method
from asyncrl.rollout.multi_agent import in_turns
from asyncrl.rollout.normalisers import stop_normalising_rewards
from asyncrl.rollout.registered import for_its_process

_DECLARED = (
    "observation_space",
    "action_space",
    "single_observation_space",
    "single_action_space",
    "metadata",
)

_owners: "weakref.WeakValueDictionary[int, Simulator]" = weakref.WeakValueDictionary()
"""The simulator that owns each environment in play, by the `id` of the unwrapped environment."""
_owners_lock = threading.Lock()


class Attribute(NamedTuple):
    """An attribute of the environment, as it is reported to another process."""

    exists: bool
    pickled: bytes | None = None
    """None for a value that must stay in its process: a method, an inner environment, a socket."""


class Simulator:
    """Makes and holds an environment."""

    def __init__(self, config: Config, is_for_evaluation: bool) -> None:
        self.env: Any = None
        self._config = config
        self._is_for_evaluation = is_for_evaluation
        self._owned: list[Any] = []

    def make(self) -> None:
        env = self._config.make_actor_env()
        self._own(env)
        self.env = in_turns(env)
        if self._config.env.vector:
            from asyncrl.rollout.vector_members import check_members  # It needs Gymnasium.

            check_members(self.env)
        if self._is_for_evaluation:
            stop_normalising_rewards(self.env)

    def reset(self, options: dict[str, Any]) -> Any:
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def state(self) -> Any:
        return self.env.latest_state()

    def action_masks(self) -> Any:
        """The environment's masks, or `NotImplemented` if it has no such method."""
        return self._mask_method() if self._mask_method else NotImplemented

    @functools.cached_property
    def _mask_method(self) -> Callable[[], Any] | None:
        return mask_method(self.env)

    def close(self) -> Any:
        with _owners_lock:
            while self._owned:
                del _owners[id(self._owned.pop())]
        return self.env.close() if hasattr(self.env, "close") else None

    def _own(self, env: Any) -> None:
        """Refuse an environment that is already in play, or actors would mix up their episodes."""
        inner = getattr(env, "unwrapped", env)
        members = getattr(inner, "envs", None) if self._config.env.vector else None
        with _owners_lock:
            for one in members if isinstance(members, list) else [inner]:
                core = getattr(one, "unwrapped", one)
                if id(core) in _owners:
                    name = "env.factory" if self._config.env.factory else "env.id"
                    raise ConfigError(
                        f"{name} gave the same {type(core).__name__} twice, and each actor needs "
                        "its own; make a new environment in each call, as in `lambda: Env()`"
                    )
                _owners[id(core)] = self
                self._owned.append(core)


class ChildSimulator(Simulator):
    """A simulator in a process of its own. It also seeds that process's global generators."""

    def __init__(self, config: Config, is_for_evaluation: bool, seed: int) -> None:
        # Without the settings, which may not be picklable.
        super().__init__(Config(env=for_its_process(config.env)), is_for_evaluation)
        self._seed = seed

    def load(self) -> None:
        """Import the environment's module, and with it any library whose generator it uses."""
        from asyncrl.rollout import making

        making.check(self._config.env.id, self._config.env.factory)

    def make(self) -> None:
        had_torch = "torch" in sys.modules
        seed_globals(self._seed)
        super().make()
        if not had_torch:
            seed_torch(self._seed)

    def declared(self) -> dict[str, Attribute]:
        return {name: self.read((name,)) for name in _DECLARED}

    def read(self, path: tuple[str, ...]) -> Attribute:
        try:
            value = functools.reduce(getattr, path, self.env)
        except AttributeError:
            return Attribute(exists=False)
        if callable(value) or hasattr(value, "step"):
            return Attribute(exists=True)
        try:
            return Attribute(exists=True, pickled=pickle.dumps(value))
        except Exception:  # Pickling runs the value's own code.
            return Attribute(exists=True)

    def invoke(self, path: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return functools.reduce(getattr, path, self.env)(*args, **kwargs)
