"""The reference leaves nothing out.

An *entry* is code in the first cell of a table's row. That of a function or a class may instead
open a paragraph. A name is documented if it has an entry in its own section: a mention in a
sentence or an example does not count.
"""

import dataclasses
import inspect
import re
import types

import pytest
from pages import COMMANDS, PAGES, flags_of, sections_of

import asyncrl
from asyncrl import search
from asyncrl.client.blocking import BlockingModel
from asyncrl.client.jobs import JobsHandle
from asyncrl.client.queue import QueueHandle
from asyncrl.client.replay import ReplayHandle
from asyncrl.client.store import StoreHandle
from asyncrl.config.agents import built_in_agents, load_agent
from asyncrl.config.loading import shipped_configs
from asyncrl.models.model import Traits
from asyncrl.protocol import stats
from asyncrl.protocol.messages import Notice, Op

# The page and the section of each public function and class, apart from the errors.
HOMES = {
    ("api.md", "Nests"): [asyncrl.to_torch, asyncrl.to_bytes, asyncrl.from_bytes],
    ("api.md", "Server"): [asyncrl.Server],
    ("api.md", "Sessions"): [asyncrl.SessionHandle],
    ("api.md", "Models"): [asyncrl.TorchModel, asyncrl.copy_module],
    ("api.md", "Your own model"): [asyncrl.Model],
    ("api.md", "Client"): [asyncrl.connect, asyncrl.Client],
    ("api.md", "Without `await`"): [
        asyncrl.serve_blocking,
        asyncrl.connect_blocking,
        BlockingModel.submit,
    ],
    ("api.md", "Model handles"): [asyncrl.ModelHandle],
    ("api.md", "Store"): [StoreHandle],
    ("api.md", "Queues"): [QueueHandle],
    ("api.md", "Jobs"): [JobsHandle],
    ("api.md", "Replay"): [asyncrl.Replay, ReplayHandle, asyncrl.Sample],
    ("api.md", "Arena"): [asyncrl.arena, asyncrl.work_arena, asyncrl.Verdict],
    ("api.md", "Episodes"): [
        asyncrl.run_episodes,
        asyncrl.work_episodes,
        asyncrl.mean_metrics,
        asyncrl.Episode,
    ],
    ("api.md", "Stats"): [stats.ServerStats],
    ("api.md", "Stats of a key"): [stats.KeyStats],
    ("api.md", "Stats of a queue"): [stats.QueueStats],
    ("api.md", "Stats of a replay"): [stats.ReplayStats],
    ("api.md", "Stats of jobs"): [stats.JobsStats],
    ("api.md", "Stats of the store"): [stats.StoreStats],
    ("api.md", "Runs"): [
        asyncrl.load_config,
        asyncrl.train,
        asyncrl.load_checkpoint,
        asyncrl.Checkpoint,
        asyncrl.save_weights,
        asyncrl.load_weights,
    ],
    ("policies.md", "In Python"): [asyncrl.load_policy, asyncrl.Policy],
    ("own-simulators.md", "CallbackEnv"): [asyncrl.CallbackEnv],
    ("models-with-state.md", "History"): [asyncrl.History],
    ("models-with-state.md", "Past"): [asyncrl.Past],
    ("limits.md", "Sizes"): [asyncrl.Limits],
    ("search.md", "Tree search"): [search.Node],
    ("search.md", "The result"): [search.Result],
    ("search.md", "Gumbel"): [search.gumbel],
    ("search.md", "pUCT"): [search.puct],
    ("search.md", "Many roots at once"): [search.gumbel_many, search.puct_many],
    ("search.md", "Rollout search"): [search.rollouts, search.Estimates],
    ("search.md", "Moves that cannot be listed"): [asyncrl.sample_top_p],
    ("search.md", "Over worker processes"): [search.spread_rollouts, search.work_rollouts],
    ("search.md", "The game"): [search.Game],
    ("seats.md", "Seats"): [asyncrl.Seats],
    ("seats.md", "A turn"): [asyncrl.Ready],
    ("seats.md", "Transitions"): [asyncrl.Transitions],
    ("seats.md", "Recording"): [asyncrl.Recorder],
    ("seats.md", "Steps"): [asyncrl.Steps],
    ("seats.md", "A greedy episode"): [asyncrl.play_greedily],
    ("seats.md", "Masks"): [asyncrl.Masks],
    ("writing-an-agent.md", "`requirements`"): [asyncrl.Requirements],
    ("writing-an-agent.md", "`config`"): [asyncrl.Config, asyncrl.load_object],
    ("writing-an-agent.md", "Several agents"): [asyncrl.survey, asyncrl.Seat],
    ("writing-an-agent.md", "`actor`"): [asyncrl.Actor],
    ("writing-an-agent.md", "`learner`"): [asyncrl.Learner],
}
# Users make these classes themselves, so their entries show the constructor's arguments.
CONSTRUCTED = (asyncrl.Server, asyncrl.TorchModel, asyncrl.Replay, asyncrl.Seats, asyncrl.History)
# Each argument of these also has a row in a table of arguments.
WITH_A_TABLE = (*CONSTRUCTED, asyncrl.connect, search.gumbel, search.puct, search.rollouts)
# The searches' first arguments are explained in the text.
IN_THE_TEXT = {"root", "expand", "simulations", "game", "state", "candidates", "policy", "rng"}
# Members and arguments that only asyncrl's own parts use. A documented name is a promise.
INTERNAL = {"begin_era", "needs", "add_state", "drop_state", "storage", "consume", "as_bytes"}
INTERNAL |= {"identity", "stay_with", "refuse_publishes", "server_settings"}
INTERNAL |= {"entry_arrays", "layout", "leaves"}
ENTRY = re.compile(
    r"(?:await |async with |async for \w+ in )?(?:\w+\.)?(\w+)(?:\((.*)\))?(?: as \w+)?"
)


def code_in(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def rows_of(text, head=""):
    """The cells of each row of the tables whose first column's head matches this pattern."""
    bodies = re.findall(rf"^\| {head}.*\n\|[-|]+\n((?:\|.*\n)*)", text, re.MULTILINE)
    return [re.split(r"(?<!\\)\|", row)[1:-1] for body in bodies for row in body.splitlines()]


def entries_of(text, head="(?!Argument)"):
    return code_in(" ".join(row[0] for row in rows_of(text, head)))


def openings_of(text):
    return code_in(" ".join(re.findall(r"(?:\A\n*|\n\n)(`[^`]+`)", text)))


def has_entry(entries, name, arguments=None):
    """With `arguments`, the entry must show exactly those, in their order."""
    for entry in entries:
        if (match := ENTRY.fullmatch(entry)) and match[1] == name:
            shown = re.findall(r"(?:^|, )\**(\w+)", match[2] or "")
            if arguments is None or (match[2] is not None and shown == arguments):
                return True
    return False


def arguments_of(function):
    return [
        name for name in inspect.signature(function).parameters if name not in {"self", *INTERNAL}
    ]


def members_of(kind):
    """The public members by name: a method's arguments, or None for a field or a property."""
    if kind in (asyncrl.TorchModel, asyncrl.CallbackEnv):  # They have a Model's, or Gymnasium's.
        return {}
    assigned = set(re.findall(r"self\.(\w+)(?=(?:: [^=\n]+)? = )", inspect.getsource(kind)))
    if kind in CONSTRUCTED:
        assigned -= set(arguments_of(kind))
    names = [*vars(kind), *inspect.get_annotations(kind), *assigned]
    if kind is asyncrl.Model:
        names += [field.name for field in dataclasses.fields(Traits)]
    public = [name for name in names if not name.startswith("_") and name not in INTERNAL]
    members = {name: getattr(kind, name, None) for name in public}
    if kind is asyncrl.Policy:
        members["policy"] = kind.__call__
    if kind is asyncrl.ModelHandle:
        members["model"] = kind.__call__
    return {
        name: arguments_of(member) if isinstance(member, types.FunctionType) else None
        for name, member in members.items()
    }


def exported():
    names = [getattr(asyncrl, name) for name in asyncrl.__all__ if name != "search"]
    return names + [getattr(search, name) for name in search.__all__]


def gaps_in_a_section(section, thing):
    """What a function or a class lacks in its section."""
    entries = entries_of(section)
    has_signature = inspect.isfunction(thing) or thing in CONSTRUCTED
    if has_signature or thing in exported():
        arguments = arguments_of(thing) if has_signature else None
        if not has_entry(entries + openings_of(section), thing.__name__, arguments):
            yield thing.__name__
    if thing in WITH_A_TABLE:
        explained = {*entries_of(section, "Argument"), *IN_THE_TEXT}
        yield from (name for name in arguments_of(thing) if name not in explained)
    if inspect.isclass(thing):
        for name, arguments in members_of(thing).items():
            if not has_entry(entries, name, arguments):
                yield name


def gaps_in_the_library(pages):
    for (page, heading), things in HOMES.items():
        section = sections_of(pages[page])[heading]
        for thing in things:
            yield from (f"{page}, {heading}: {name}" for name in gaps_in_a_section(section, thing))
    housed = [thing for things in HOMES.values() for thing in things]
    errors = entries_of(sections_of(pages["api.md"])["Errors"])
    for thing in exported():
        if thing not in housed and not has_entry(errors, thing.__name__):
            yield f"api.md: {thing.__name__} is neither in HOMES nor among the errors"


def config_keys():
    for name, value in vars(asyncrl.Config()).items():
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        elif name != "run_dir":
            yield "[settings]" if name == "settings" else name


def gaps_in_the_tables(pages):
    config, protocol = sections_of(pages["config.md"]), sections_of(pages["protocol.md"])
    wanted = [
        ("config.md", config["Keys"], config_keys()),
        ("config.md", config["Shipped configs"], shipped_configs()),
        ("protocol.md", protocol["Requests"], [op for op in Op if op != Op.INFER]),
        (
            "protocol.md",
            protocol["Sessions"] + protocol["Bundles and pieces"] + protocol["Requests"],
            Notice,
        ),
    ]
    for agent in built_in_agents():
        page = f"agents/{agent}.md"
        fields = dataclasses.fields(load_agent(agent).settings)
        wanted.append((page, sections_of(pages[page])["Settings"], [f.name for f in fields]))
    for page, section, names in wanted:
        entries = entries_of(section)
        yield from (f"{page}: {name}" for name in names if name not in entries)


def gaps_in_the_command_line(pages):
    sections = sections_of(pages["cli.md"])
    listed = [entry.split()[0] for entry in entries_of(sections["Commands"])]
    yield from (f"cli.md: {name}" for name in COMMANDS if name not in listed)
    documented = {
        (command.strip(" `").split()[0], entry.split()[0])
        for flags, commands, _ in rows_of(sections["Flags"])
        for entry in code_in(flags)
        for command in commands.split(",")
    }
    real = {(name, flag) for name, command in COMMANDS.items() for flag in flags_of(command)}
    yield from (f"cli.md: {name} {flag}" for name, flag in sorted(real ^ documented))


def gaps_in(pages):
    finders = (gaps_in_the_library, gaps_in_the_tables, gaps_in_the_command_line)
    return [gap for finder in finders for gap in finder(pages)]


def test_the_reference_leaves_nothing_out():
    assert gaps_in(PAGES) == []


@pytest.mark.parametrize(
    ("page", "entry", "in_its_place", "missed"),
    [
        ("api.md", "| `RunError` |", "| RunError |", "RunError"),
        ("api.md", "| `await get_many(keys)` |", "| |", "Store: get_many"),  # Queues have one too.
        ("api.md", "| `model.version` |", "| |", "Model handles: version"),
        ("api.md", "`add_queue(name, capacity=64)`", "`add_queue(name)`", "add_queue"),
        ("api.md", "| `prefer` |", "| |", "Client: prefer"),
        ("api.md", "| `address` | `tcp", "| | `tcp", "Server: address"),  # It is a property too.
        ("api.md", "| `overlap` |", "| |", "overlap"),
        ("api.md", "| `held` |", "| |", "held"),
        ("config.md", "| `eval.timeout` |", "| `timeout` |", "eval.timeout"),
        (
            "cli.md",
            "| `--json` | eval, rate, status, compare |",
            "| `--json` | eval, rate, compare |",
            "status --json",
        ),
        ("agents/ppo.md", "| `max_lag` |", "| |", "max_lag"),  # The text still mentions it.
    ],
)
def test_a_deleted_entry_is_missed(page, entry, in_its_place, missed):
    (gap,) = gaps_in(PAGES | {page: PAGES[page].replace(entry, in_its_place)})
    assert missed in gap
