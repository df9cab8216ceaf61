"""Reserving room for a whole run on a Ray cluster, before any of it starts.

The run first asks for all of its room as one placement group. Ray grants that whole or not at all,
so a run holds nothing while it waits, and an autoscaler sees all that it needs.

The run then trades that group for one group for the learners, and one for each other process. A
single group would not do for two reasons. Ray replaces the lost bundles of a group only once it has
room for all of them. And it may fill the one node that the server can use before it places the
server.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.log import log
from asyncrl.run.launch.start import learner_count, worker_counts
from asyncrl.run.roles.records import LearnerRole

_LEAST_SHARE = 0.0001
_SETTLE_SECONDS = 3.0  # Ray goes on counting the share of a job that has just ended, for a moment.


@dataclass(frozen=True)
class Resources:
    cpus: float
    gpus: float

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU and {self.gpus:g} GPU"

    def holds(self, other: "Resources") -> bool:
        return other.cpus <= self.cpus and other.gpus <= self.gpus


@dataclass(frozen=True)
class Need:
    """What one process needs."""

    name: str
    kind: str
    resources: Resources
    node: str | None = None
    """The id of the only node that will do."""


Nodes = dict[str, Resources]
"""The room on each node, by its id."""


def worker_name(role: str, index: int) -> str:
    """Unlike its name in the log, no other process has it, even if a role is called "replica"."""
    return f"worker {index} of {role}"


def kinds_of(config: Config) -> dict[str, str]:
    """The kind of each of the run's processes, by its name."""
    kinds = {"server": "server"}
    ranks = learner_count(config)
    for rank in range(ranks):
        kinds[LearnerRole("", rank=rank, ranks=ranks).name] = "learner"
    for index in range(config.ray.replicas):
        kinds[f"replica {index}"] = "replica"
    for role, count in worker_counts(config).items():
        for index in range(count):
            kinds[worker_name(role, index)] = "worker"
    return kinds


def check_shares(config: Config) -> None:
    """Refuse what Ray could grant on no cluster."""
    for key in ("cpus", "server_gpus", "learner_gpus", "worker_gpus"):
        share = getattr(config.ray, key) or 0
        if 0 < share < _LEAST_SHARE:
            raise ConfigError(f"ray.{key} cannot be {share}: use 0, or {_LEAST_SHARE} or more")
        if key != "cpus" and share > 1 and share != int(share):
            raise ConfigError(f"ray.{key} cannot be {share}: above 1, use a whole number")


def needs_of(config: Config, nodes: Nodes, here: str) -> list[Need]:
    table = config.ray
    cards = _total(nodes.values()).gpus
    # Halves, so that one GPU is enough for the server and the learner. Two shares of 0.6 never
    # lie on one card, so each of several learners has its own, with room for a server beside it.
    has_card_each = 1 < learner_count(config) <= cards
    for_learner, for_server = (0.6, 0.4) if has_card_each else (0.5, 0.5)
    asked = {"learner": table.learner_gpus, "worker": table.worker_gpus}
    needs = []
    for name, kind in kinds_of(config).items():
        only = here if kind == "server" and not table.shared_folder else None
        gpus = asked.get(kind, table.server_gpus)
        if gpus is None:
            default = for_learner if kind == "learner" else for_server
            gpus = default if (nodes[only].gpus if only else cards) else 0
        needs.append(Need(name, kind, Resources(table.cpus, gpus), only))
    return needs


class Room:
    """The room of a run's processes. Ray takes it back when this process leaves the cluster."""

    def __init__(self, config: Config) -> None:
        self.needs = {need.name: need for need in needs_of(config, _nodes(), _here())}
        self._wait_seconds = config.ray.wait_seconds
        # Read first, since Ray counts a request that it could not place as held for a moment.
        self._free = _room(ray.available_resources())
        self._bundles: dict[str, PlacementGroupSchedulingStrategy] = {}
        # Ray refuses an empty bundle. The server has the fewest choices, and then the large shares.
        self._sized = [need for need in self.needs.values() if any(_bundle(need).values())]
        self._sized.sort(key=lambda need: (need.node is None, -need.resources.gpus))

    async def reserve(self) -> None:
        if any(need.node and not _nodes()[need.node].holds(need.resources) for need in self._sized):
            raise self._refusal(
                "the server does not fit on this node",
                "Start the run on a larger node, lower ray.cpus or ray.server_gpus, or set "
                "ray.shared_folder=true if every node sees the run's folder.",
            )
        if not self._sized or await self._take(_SETTLE_SECONDS):
            return
        if seconds := self._wait_seconds:
            needed = _total(need.resources for need in self._sized)
            log.warning(
                "waiting for room", seconds=seconds, needed=str(needed), free=str(self._free)
            )
            deadline = time.monotonic() + seconds
            while (left := deadline - time.monotonic()) > 0:
                if await self._take(left):
                    return
        raise self._refusal(
            "the run does not fit the Ray cluster" + (f" after {seconds:g} s" if seconds else ""),
            "A process lies on one node, and a share of a GPU on one GPU.\n"
            "Lower rollout.workers, learner.processes, ray.replicas or the shares in [ray], or add "
            "nodes. To wait for other jobs or an autoscaler, give more ray.wait_seconds.",
        )

    def options(self, name: str) -> dict[str, Any]:
        """The options that put a Ray actor in the room of this process."""
        need = self.needs[name]
        unreserved = NodeAffinitySchedulingStrategy(need.node, False) if need.node else "SPREAD"
        return {
            "num_cpus": need.resources.cpus,
            "num_gpus": need.resources.gpus,
            "scheduling_strategy": self._bundles.get(name, unreserved),
        }

    async def _take(self, seconds: float) -> bool:
        """Take the room of every process within `seconds`, or of none."""
        largest_first = sorted(self._sized, key=lambda need: -need.resources.gpus)
        whole = placement_group([_bundle(need) for need in largest_first], "SPREAD")
        fits = await _is_granted(whole, seconds)
        remove_placement_group(whole)
        return fits and await self._take_in_groups()

    async def _take_in_groups(self) -> bool:
        together = defaultdict(list)
        for need in self._sized:
            together["learners" if need.kind == "learner" else need.name].append(need)
        groups = []
        for needs in together.values():
            labels = [{"ray.io/node-id": need.node} if need.node else {} for need in needs]
            bundles = [_bundle(need) for need in needs]
            groups.append(placement_group(bundles, "SPREAD", bundle_label_selector=labels))
            if not await _is_granted(groups[-1], _SETTLE_SECONDS):
                for group in groups:
                    remove_placement_group(group)
                await asyncio.sleep(1)  # Let Ray count the room as free, and others take it.
                return False
            for index, need in enumerate(needs):
                self._bundles[need.name] = PlacementGroupSchedulingStrategy(groups[-1], index)
        return True

    def _refusal(self, cause: str, fix: str) -> ConfigError:
        needs, nodes, here = self.needs.values(), _nodes(), _here()
        lines = [f"{cause}.", f"It needs {_total(need.resources for need in needs)}:"]
        alike = Counter((need.kind, need.resources, need.node) for need in needs)
        for (kind, share, node), count in alike.items():
            lines.append(f"  {count} × {kind} with {share}{', on this node' if node else ''}")
        lines.append(f"The cluster has {_total(nodes.values())}:")
        lines.append(f"  this node with {nodes.pop(here)}")
        lines += [f"  {n} × other node with {room}" for room, n in Counter(nodes.values()).items()]
        lines.append(f"At the start, {self._free} were free.")
        return ConfigError("\n".join([*lines, fix]))


async def _is_granted(group: PlacementGroup, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    pause = 0.001
    while placement_group_table(group)["state"] != "CREATED":
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.25)
    return True


def _bundle(need: Need) -> dict[str, float]:
    return {"CPU": need.resources.cpus, "GPU": need.resources.gpus}


def _total(parts: Iterable[Resources]) -> Resources:
    parts = list(parts)
    cpus, gpus = sum(part.cpus for part in parts), sum(part.gpus for part in parts)
    return Resources(round(cpus, 4), round(gpus, 4))


def _here() -> str:
    return ray.get_runtime_context().get_node_id()


def _nodes() -> Nodes:
    return {node["NodeID"]: _room(node["Resources"]) for node in ray.nodes() if node["Alive"]}


def _room(amounts: Mapping[str, float]) -> Resources:
    return Resources(amounts.get("CPU", 0), amounts.get("GPU", 0))
