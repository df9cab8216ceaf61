"""Reading a config, with its overrides, and writing it as resolved."""

import copy
import dataclasses
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tomli_w

from asyncrl.checkpoints.migrations import is_readable, migrate_config, refusal
from asyncrl.config import arguments
from asyncrl.config.agents import built_in_agents, load_agent
from asyncrl.config.moved import follow_moved_code
from asyncrl.config.objects import Given, named, named_agent, names_code
from asyncrl.config.schema import Config
from asyncrl.config.tables import from_table, plain_value, suggest, to_table
from asyncrl.errors import ConfigError
from asyncrl.files import decode_text

DEFAULT_CONFIG = "cartpole"
RUN_HEADING = "# asyncrl run, format "
_RUNS_OWN_METRICS = {"env_steps", "episodes", "seconds", "steps_per_second", "updates", "version"}
_RUNS_OWN_METRICS |= {"return", "mean_return", "std_return", "errors", "env_errors"}
_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout has them beside it.
_SHIPPED = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.toml"))}


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] = DEFAULT_CONFIG,
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """Read a TOML file, a shipped config by name, or a dict that is laid out as a file is.

    `overrides` has dotted keys, as `--set` does, or nested dicts. In both dicts, `agent`,
    `env.factory` and a setting that names a class or a function may be the object itself.
    """
    folders = [Path.cwd()]
    if isinstance(source, Mapping):
        table = _copy_of({key: value for key, value in source.items() if "." not in str(key)})
        _override(table, {key: value for key, value in source.items() if key not in table})
    else:
        path = _path_of(source)
        table = read_table(path)
        if path.parent != _SHIPPED:
            folders.insert(0, path.absolute().parent)
    _override(table, overrides or {})
    _name_objects(table)
    _resolve_imports(table, folders)
    return config_from(table)


def config_with(config: Config, overrides: Mapping[str, Any]) -> Config:
    table = table_of(config)
    _override(table, overrides)
    _resolve_imports(table, [Path.cwd()])
    return config_from(table)


def read_table(path: Path) -> dict[str, Any]:
    """A TOML file's contents. A run's own config is migrated to the present format and place."""
    try:
        text = decode_text(path.read_bytes())
        stored_format = _format_of(path, text)
        table = arguments.in_noted_order(tomllib.loads(text))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"cannot read {path}: {error}; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    if stored_format is not None:
        migrate_config(table, stored_format)
        follow_moved_code(table, imports_of(table), path.resolve().parent)
    return table


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """Each is KEY=VALUE, where VALUE is read as TOML, or else as a string."""
    overrides = {}
    for setting in settings:
        key, separator, text = setting.partition("=")
        if not separator or not key.strip():
            raise ConfigError(f"--set takes KEY=VALUE, such as stop.seconds=60, not {setting!r}")
        try:
            (value,) = tomllib.loads(f"value = {text}").values()
        except ValueError:
            value = text.strip()
        overrides[key.strip()] = value
    return overrides


def config_from(table: Mapping[str, Any]) -> Config:
    table = dict(table)
    settings = table.pop("settings", {})
    if "run_dir" in table:
        raise ConfigError("run_dir is not a key; name the folder with --out")
    config = from_table(Config, table)
    agent = load_agent(config.agent, config.import_paths)
    if agent.settings:
        config.settings = from_table(agent.settings, settings, "settings")
    elif isinstance(settings, dict):
        config.settings = SimpleNamespace(**settings)
    else:
        raise ConfigError(f"settings must be a table, not {settings!r}")
    if config.env.id and config.env.factory:
        raise ConfigError('give env.id or env.factory, not both; "none" clears one')
    if config.env.vector and agent.requirements.single_env:
        raise ConfigError(f"{config.agent} plays single environments; remove env.vector")
    for name in _RUNS_OWN_METRICS.intersection(config.env.metrics):
        raise ConfigError(f"env.metrics: the run has a {name!r} of its own; rename it in the info")
    if config.stop.eval_return is not None and not config.eval.every_steps:
        raise ConfigError("stop.eval_return needs evaluations; set eval.every_steps")
    for role in config.rollout.roles:
        if role == "play" or role not in agent.roles:
            others = agent.roles.keys() - {"play"}
            raise ConfigError(f"rollout.roles: the agent has no {role!r}; {suggest(role, others)}")
    return config


def checked(config: Config) -> Config:
    """A validated copy of the config, which may have been changed since it was loaded."""
    config = copy.copy(config)
    config.agent = named_agent(config.agent)
    config.env = dataclasses.replace(config.env, factory=named(config.env.factory))
    config.settings = copy.copy(config.settings)
    for key in _keys_of_settings(config):
        if isinstance(given := named(getattr(config.settings, key)), Given):
            object.__setattr__(config.settings, key, given)  # Its dataclass may be frozen.
    try:
        table = table_of(config)
    except TypeError as error:
        raise ConfigError(f"the config cannot be written as TOML: {error}") from None
    _name_objects(table)
    return config_from(table)


def _keys_of_settings(config: Config) -> list[str]:
    if dataclasses.is_dataclass(config.settings):
        return [field.name for field in dataclasses.fields(config.settings) if field.init]
    return list(vars(config.settings)) if config.settings else []


def table_of(config: Config) -> dict[str, Any]:
    table = to_table(dataclasses.replace(config, settings=None, run_dir=None))
    if isinstance(config.settings, SimpleNamespace):
        return table | {"settings": plain_value(vars(config.settings))}
    return table | {"settings": to_table(config.settings) if config.settings else {}}


def text_of(config: Config) -> str:
    try:
        return tomli_w.dumps(arguments.with_order_noted(table_of(config)))
    except TypeError as error:
        raise ConfigError(f"the config cannot be written as TOML: {error}") from None


def imports_of(table: Mapping[str, Any]) -> list[str]:
    """The code outside asyncrl that a config would import."""
    env = table["env"] if isinstance(table.get("env"), dict) else {}
    found = [env["factory"]] if env.get("factory") else []
    if table.get("agent", Config.agent) not in built_in_agents():
        found.append(table["agent"])
    if ":" in str(env.get("id")):
        found.append(env["id"])
    if isinstance(settings := table.get("settings"), dict):
        found += [name for name in settings.values() if isinstance(name, str) and names_code(name)]
    return found


def _path_of(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"a config is a file, a name or a dict, not a {type(source).__name__}")
    if str(source) in shipped_configs():
        return shipped_configs()[str(source)]
    path = Path(source).expanduser()
    if not path.is_file():
        hint = suggest(str(source), shipped_configs())
        raise ConfigError(f"no file or shipped config {str(source)!r}; {hint}")
    return path


def _copy_of(table: Mapping[Any, Any]) -> dict[str, Any]:
    copied = {}
    for key, value in table.items():
        if not isinstance(value, Mapping):
            copied[str(key)] = plain_value(value)
        elif arguments.are_arguments(str(key)):
            copied[key] = {str(name): arguments.written(one) for name, one in value.items()}
        else:
            copied[str(key)] = _copy_of(value)
    return copied


def _name_objects(table: dict[str, Any]) -> None:
    if "agent" in table:
        table["agent"] = named_agent(table["agent"])
    if isinstance(env := table.get("env"), dict) and "factory" in env:
        env["factory"] = named(env["factory"])
    if isinstance(settings := table.get("settings"), dict):
        table["settings"] = {key: named(value) for key, value in settings.items()}


def _format_of(path: Path, text: str) -> int | None:
    """The format in the first line of a run's own config. A user's config has none."""
    if not text.startswith(RUN_HEADING):
        return None
    written = text.partition("\n")[0].removeprefix(RUN_HEADING).strip()
    if not written.isdecimal():
        raise ConfigError(f"the first line of {path} must end in a number, not {written!r}")
    if not is_readable(int(written)):
        raise ConfigError(refusal(path, int(written)))
    return int(written)


def _override(table: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        _set(table, [part.strip() for part in str(key).split(".")], value)


def _set(table: dict[str, Any], path: list[str], value: Any) -> None:
    """Set one key. A dict is merged into the table that is there."""
    *parents, last = path
    is_argument = any(map(arguments.are_arguments, parents))
    if is_argument:
        value = arguments.written(value)
    is_table = isinstance(value, Mapping) and not arguments.is_typed(value)
    target = table
    for parent in path if is_table else parents:
        target = target.setdefault(parent, {})
        if not isinstance(target, dict) or arguments.is_typed(target):
            raise ConfigError(f"cannot set {'.'.join(path)}: {parent} is not a table")
    if is_table:
        for key, inner in value.items():
            # In an argument, a dot is a part of the key.
            names = [key] if is_argument else [part.strip() for part in str(key).split(".")]
            _set(table, [*path, *names], inner)
        return
    if path in (["env", "id"], ["env", "factory"]) and value not in (None, "none"):
        target.pop("factory" if last == "id" else "id", None)  # One replaces the other.
    target[last] = value if is_argument else plain_value(value)


def _resolve_imports(table: dict[str, Any], folders: list[Path]) -> None:
    """Record where the user's code is, so that the run's own config works from any folder."""
    agent = table.get("agent")
    given = table.get("import_paths", [])
    if not imports_of(table) or not isinstance(given, list):
        return
    if given:
        folders = [folders[0] / Path(str(path)).expanduser() for path in given]
    if type(agent) is str and agent.endswith(".py"):
        places = [folder / Path(agent).expanduser() for folder in folders]
        found = next((place for place in places if place.is_file()), places[0]).resolve()
        table["agent"], folders = str(found), [*folders, found.parent]
    table["import_paths"] = list(dict.fromkeys(str(folder.resolve()) for folder in folders))
