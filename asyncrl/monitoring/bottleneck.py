"""Which part holds a run back, judged by the share of the time that each part is busy.

The parts are those that can work at the same time: each role's workers, the server's loop, each
model, and the learner. A part is the bottleneck when it hardly ever waits.

A worker's own code, its environments and its inline models share one interpreter. So their sum is
compared with the other parts first, and only then are they compared with each other.

If every part waits most of the time, the limit is what joins them: the room of a queue, or round
trips.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from asyncrl.monitoring.records import KeyRates
from asyncrl.reports import WorkerSeconds

# Shares of the time
_ALWAYS_BUSY = 0.9
_NO_TIME_TO_SPARE = 0.8
_BUSY = 0.5  # below which no part counts as the bottleneck
_QUIET_THREADS = 0.2  # below which they seldom keep the loop from the interpreter's lock

_QUICK_PASS_MS = 2.0  # below which the trip to the server is a large part of a call

_ROLE = "role "  # and its name, as a part


@dataclass(frozen=True)
class Observed:
    """What a server and its run did for a while. The numbers are shares of that time."""

    server: float = 0.0
    keys: Mapping[str, KeyRates] = field(default_factory=dict)
    worker: WorkerSeconds | None = None
    """Where the playing workers' time went, for each second. None if the server has no run."""
    roles: Mapping[str, WorkerSeconds] = field(default_factory=dict)
    """The same for the workers of each other role."""
    learner: float = 0.0
    """The share of the time in which the learner was not waiting for the server."""
    cramped_queue: str | None = None
    """The name of a queue on which writers waited for room while readers waited for items."""
    env_mode: str = "inline"


@dataclass(frozen=True)
class _WorkerShares:
    actors: float
    environment: float
    inline_models: float
    together: float


def busy_shares(seen: Observed) -> dict[str, float]:
    """The share of the time that each part is busy."""
    busy = {"server": seen.server}
    busy["model"] = max((key.busy for key in seen.keys.values()), default=0.0)
    if seen.worker:
        worker = _split(seen.worker, seen.env_mode)
        busy["model"] = max(busy["model"], seen.worker.model, worker.inline_models)
        busy["learner"] = seen.learner
        busy["environment"] = worker.environment
        busy["workers"] = worker.actors
    for role, time in seen.roles.items():
        busy[f"{_ROLE}{role}"] = _split(time, seen.env_mode).together
    return {part: min(share, 1.0) for part, share in busy.items()}


def bottleneck(seen: Observed) -> str:
    """What holds the run back and what to do about it, for the user."""
    part, share = _busiest(seen)
    verdict = _verdict(part, share, seen)
    if _suits_local_inference(seen) and _waits_for_the_server(part, share, seen):
        return f'{verdict} The forward passes are quick, so try rollout.inference = "local".'
    return verdict


def _verdict(part: str, share: float, seen: Observed) -> str:
    if share < _BUSY:
        return _when_nothing_is_busy(seen)
    name, advice = _name_and_advice(part, seen)
    verdict = f"{name} is the bottleneck, busy {share:.0%} of the time; {advice}."
    if share < _NO_TIME_TO_SPARE and seen.cramped_queue:
        return f"{verdict} It also waits for the room of {_room_advice(seen.cramped_queue)}."
    return verdict


def _suits_local_inference(seen: Observed) -> bool:
    """Whether the workers call the server's models, and all of those are quick on a CPU."""
    if seen.worker is None or seen.worker.model:
        return False
    called = [key for key in seen.keys.values() if key.calls_per_second]
    quick = [key.device == "cpu" and key.forward_ms < _QUICK_PASS_MS for key in called]
    return bool(quick) and all(quick)


def _waits_for_the_server(part: str, share: float, seen: Observed) -> bool:
    """Whether quicker calls would help.

    The server and the models always gain. Any other part gains only if it has idle time.
    """
    if part in ("server", "model"):
        return True
    awaits_environments = part == "environment" and seen.env_mode != "inline"
    return share < _NO_TIME_TO_SPARE and not awaits_environments


def _split(time: WorkerSeconds, env_mode: str) -> _WorkerShares:
    model_thread = max(0.0, time.model - time.inline)
    env_threads = 0.0 if env_mode == "inline" else max(0.0, time.threads - model_thread)
    loop = max(time.loop, time.blocked + time.inline)
    if env_threads < _QUIET_THREADS:  # Otherwise a task may be waiting for them to let it run.
        loop = max(loop, time.tasks)
    # Outside inline mode, the loop only hands steps over, and that is the worker's own cost.
    actors = loop - time.inline - (time.blocked if env_mode == "inline" else 0.0)

    # Threads that use more than one core are working outside the interpreter.
    interpreter = loop if env_threads > 1 else loop + env_threads
    if interpreter < _NO_TIME_TO_SPARE and time.awaited > interpreter:
        return _WorkerShares(actors, time.awaited, time.inline, together=time.awaited)
    environment = interpreter - actors - time.inline
    return _WorkerShares(actors, environment, time.inline, together=interpreter)


def _busiest(seen: Observed) -> tuple[str, float]:
    busy = busy_shares(seen)
    loops = {"server": busy["server"]}
    if seen.worker:
        worker = _split(seen.worker, seen.env_mode)
        inside = {
            "workers": worker.actors,
            "environment": worker.environment,
            "local model": worker.inline_models,
        }
        loops[max(inside, key=inside.__getitem__)] = min(worker.together, 1.0)

    # A loop that never rests makes the others look busy: a model waits for the interpreter's lock,
    # and the learner's requests lie unread.
    parts = dict(loops)
    if max(loops.values()) < _ALWAYS_BUSY:
        parts["model"] = busy["model"]
        parts["learner"] = busy.get("learner", 0.0)
        parts |= {part: share for part, share in busy.items() if part.startswith(_ROLE)}
    return max(parts.items(), key=lambda part: part[1])


def _name_and_advice(part: str, seen: Observed) -> tuple[str, str]:
    if part == "server":
        return "The server's loop", "send more rows in each call, or add a replica"
    if part == "learner":
        return "The learner", "set learner.device to a GPU, or raise learner.threads"
    if part in ("model", "local model"):
        return _model_and_advice(part, seen)
    if part.startswith(_ROLE):
        role = part.removeprefix(_ROLE)
        return f"The role {role!r}", f"raise rollout.roles.{role}"
    inline = seen.env_mode == "inline"
    if part == "workers":
        fix = "" if inline else ', or set env.mode = "inline" if steps are short'
        return "The actors' code", f"raise rollout.workers{fix}"
    if inline:
        return "The environment", 'raise rollout.workers, or set env.mode = "thread" if it waits'
    return "The environment", "raise rollout.concurrency, or rollout.workers if it computes"


def _model_and_advice(part: str, seen: Observed) -> tuple[str, str]:
    local = seen.worker.model if seen.worker else 0.0
    if part == "local model" or all(key.busy < local for key in seen.keys.values()):
        return "The workers' local model", "raise rollout.workers, or set rollout.devices to GPUs"
    name, key = max(seen.keys.items(), key=lambda item: item[1].busy)
    is_full = key.mean_batch > 0.8 * key.max_batch
    if seen.worker is None:
        advice = "raise its max_batch, serve it on a GPU," if is_full else "serve it on a GPU,"
        return f"The model {name!r}", f"{advice} or add a replica"
    setting = "its max_batch" if is_full else "rollout.concurrency"
    advice = f"raise {setting} for larger batches, set server.device to a GPU, or add a replica"
    return f"The model {name!r}", advice


def _when_nothing_is_busy(seen: Observed) -> str:
    if seen.cramped_queue:
        return f"Nothing is busy, and the limit is the room of {_room_advice(seen.cramped_queue)}."
    has_local_calls = seen.worker is not None and seen.worker.model > 0
    if has_local_calls or any(key.calls_per_second for key in seen.keys.values()):
        if seen.worker is None:
            return "The server has time to spare; more calls at once would make larger batches."
        return "Round trips are the bottleneck, since nothing is busy; raise rollout.concurrency."
    return "Nothing is busy, and no calls are coming."


def _room_advice(queue: str) -> str:
    return f"the queue {queue!r}; raise its capacity, or the setting that the agent sizes it by"
