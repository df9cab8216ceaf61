"""Finding the module that a config names as its agent."""

import dataclasses
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl.config.objects import FOR_COMMANDS, Given, refuse_lost
from asyncrl.config.schema import Config
from asyncrl.config.tables import suggest
from asyncrl.errors import ConfigError, RunError, raised_by

_BUILT_IN = Path(__file__).parents[1] / "agents"

AsyncFunction = Callable[..., Coroutine[Any, Any, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Requirements:
    """What an agent asks of the runner. Its module gives one as `requirements`."""

    env: bool = False
    """Refuse to start without an `[env]`."""
    single_env: bool = False
    """Refuse `env.vector`."""
    strict_observations: bool = False
    """Whether an infinite or misshapen observation fails the environment. If not, it warns."""
    torch: bool = True
    """Import and seed torch before `setup` and `learn`, if it is installed. That takes seconds."""
    learner_imports: tuple[str, ...] = ()
    """Modules that the learner's process imports while the server is still starting."""
    server_settings: tuple[str, ...] = ()
    """Settings that only the server and the learner read, so that a worker need not import them."""

    def __post_init__(self) -> None:
        if isinstance(self.learner_imports, str):
            raise ConfigError(f"learner_imports takes a tuple, such as ({self.learner_imports!r},)")


@dataclasses.dataclass(frozen=True)
class Agent:
    settings: type | None
    setup: Callable[..., Any]
    learn: AsyncFunction | None
    evaluate: AsyncFunction | None
    roles: dict[str, AsyncFunction]
    """The function for each kind of worker, "play" included."""
    plays_together: bool
    """Whether "play" runs once in a worker, with the list of its actors."""
    for_commands: dict[str, Callable[..., Any] | None]
    """The agent's optional functions, by their names in `FOR_COMMANDS`."""
    requirements: Requirements

    def role(self, name: str) -> AsyncFunction:
        if name not in self.roles:
            raise ConfigError(f"the agent has no role {name!r}; {suggest(name, self.roles)}")
        return self.roles[name]


def built_in_agents() -> list[str]:
    return sorted(settings.parent.name for settings in _BUILT_IN.glob("*/settings.py"))


def load_agent(name: str, import_paths: Iterable[str] = ()) -> Agent:
    sys.path += [path for path in import_paths if path not in sys.path]
    module = _import(name)
    together = getattr(module, "play_together", None)
    if together and callable(getattr(module, "play", None)):
        raise ConfigError(f"the agent {name!r} defines both play and play_together; keep one")
    needed = ["setup"] if together else ["setup", "play"]
    if missing := [part for part in needed if not callable(getattr(module, part, None))]:
        raise ConfigError(f"the agent {name!r} defines no {' and no '.join(missing)}")
    roles = {"play": together or module.play, **getattr(module, "roles", {})}
    learn = getattr(module, "learn", None)
    evaluate = getattr(module, "evaluate", None)
    for part, function in (roles | {"learn": learn, "evaluate": evaluate}).items():
        if function is not None and not inspect.iscoroutinefunction(function):
            raise ConfigError(f"{part} of the agent {name!r} must be an `async def`")
    settings = getattr(module, "Settings", None)
    if settings is not None and not dataclasses.is_dataclass(settings):
        raise ConfigError(f"Settings of the agent {name!r} must be a dataclass")
    for_commands = {part: getattr(module, part, None) for part in FOR_COMMANDS}
    requirements = getattr(module, "requirements", None)
    if requirements is Requirements:
        raise ConfigError(f"requirements of the agent {name!r} must be Requirements(...), called")
    if not isinstance(requirements, Requirements):  # The module may use the name for its own ends.
        requirements = Requirements()
    return Agent(
        settings,  # type: ignore[arg-type]
        module.setup,
        learn,
        evaluate,
        roles,
        bool(together),
        for_commands,
        requirements,
    )


def hook_of(config: Config, part: str, command: str) -> Callable[..., Any]:
    """The agent's function `part`. Without it, this refuses `asyncrl COMMAND`."""
    if hook := load_agent(config.agent, config.import_paths).for_commands[part]:
        return hook
    others = [name for name in built_in_agents() if load_agent(name).for_commands[part]]
    raise ConfigError(
        f"the agent {config.agent!r} defines no `{part}`; "
        f"of the built-in ones, `asyncrl {command}` is for {' and '.join(others)}"
    )


def default_key(config: Config) -> str:
    """The key whose policy is meant, if the user names none."""
    hook = load_agent(config.agent, config.import_paths).for_commands["default_key"]
    return hook(config) if hook else "policy"


def _import(name: str) -> ModuleType:
    if isinstance(name, Given):
        return name.target
    refuse_lost(name, "agent")
    if name in built_in_agents():
        return importlib.import_module(f"asyncrl.agents.{name}")
    unknown = ConfigError(
        f"no agent {name!r}; name a module, a .py file, or one of: {', '.join(built_in_agents())}"
    )
    is_file = name.endswith(".py")
    if not (Path(name).is_file() if is_file else all(map(str.isidentifier, name.split(".")))):
        raise unknown
    try:
        importlib.invalidate_caches()
        return import_file(Path(name)) if is_file else importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise unknown from None
        raise RunError(str(raised_by(f"importing the agent {name!r}", error))) from None


def import_file(path: Path) -> ModuleType:
    # Under its own name if that is free, so that `factory = "my_file:make"` finds the same module.
    for name in (path.stem, f"{path.stem}_{abs(hash(path))}"):
        module = sys.modules.get(name)
        if module is not None and getattr(module, "__file__", None) == str(path):
            return module
        taken = module is not None or "." in name or name in sys.stdlib_module_names
        if not taken:
            break
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
