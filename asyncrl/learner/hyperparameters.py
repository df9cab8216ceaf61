"""Letting a resumed run change its learning rate, and an optimiser's other settings.

The state of an optimiser or a scheduler includes its settings, so restoring it would undo a change
that the user has made. But a schedule changes the settings too, and those changes must be restored.
To tell the two apart, a checkpoint also has the values that the object was made with. If the object
is now made with other values, the user has changed them.

Most schedulers compute each rate from the one before. A restored rate that had fallen to zero would
therefore stay at zero, whatever the new settings are. So a scheduler with new settings is not
restored. It is stepped forward to where the old one was.
"""

import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from asyncrl.errors import CheckpointError
from asyncrl.nests.nest import Nest

Place = tuple[str | int, ...]
"""The keys that lead to a value in a state."""
Hyperparameters = dict[Place, Any]


def hyperparameters_in(state: Nest) -> Hyperparameters:
    """The settings of each torch optimiser and scheduler, however deep it lies in the state."""
    return dict(_find(state, (), is_setting=False))


def change(state: Nest, before: Hyperparameters, now: Hyperparameters) -> None:
    """Put the settings that the user has changed, from `before` to `now`, into a saved state."""
    saved = hyperparameters_in(state)
    for place in saved.keys() & before.keys() & now.keys():
        if place[-1] == "lr":
            _set(state, place, _scheduled_rate(place, saved, before, now))
        elif now[place] != before[place]:
            _set(state, place, now[place])


def _scheduled_rate(
    place: Place, saved: Hyperparameters, before: Hyperparameters, now: Hyperparameters
) -> float:
    """The new rate, lowered by the same factor as a schedule had lowered the old rate."""
    initial = (*place[:-1], "initial_lr")  # A warm-up may start "lr" itself from zero.
    base = initial if initial in before and initial in now else place
    if now[base] == before[base]:
        return saved[place]
    if saved[place] == before[base] or not before[base]:
        return now[base]
    return now[base] * saved[place] / before[base]


def _find(state: Nest, place: Place, is_setting: bool) -> Iterator[tuple[Place, Any]]:
    if isinstance(state, Mapping):
        is_scheduler = "last_epoch" in state
        for key, value in state.items():
            if key != "params" and isinstance(key, str | int):
                has_settings = is_setting or is_scheduler or key == "param_groups"
                yield from _find(value, (*place, key), has_settings)
    elif isinstance(state, list) and (is_setting or _has_dicts(state)):
        for index, value in enumerate(state):
            yield from _find(value, (*place, index), is_setting)
    elif is_setting and getattr(state, "shape", None) == ():
        yield place, state.item()
    elif is_setting and isinstance(state, int | float | tuple):
        yield place, state


def _has_dicts(items: list[Nest]) -> bool:
    """Looks only at the first item, since a kept list may be very long."""
    return bool(items) and isinstance(items[0], Mapping)


def _set(state: Nest, place: Place, value: Any) -> None:
    for key in place[:-1]:
        state = state[key]
    old = state[place[-1]]
    state[place[-1]] = np.full_like(old, value) if isinstance(old, np.ndarray) else value


def goes_by_steps(kept: Any) -> bool:
    """Whether this is a scheduler whose rate depends only on its number of steps."""
    schedulers = sys.modules.get("torch.optim.lr_scheduler")
    if not (schedulers and isinstance(kept, schedulers.LRScheduler)):
        return False
    return hasattr(kept, "last_epoch") and not isinstance(kept, schedulers.ReduceLROnPlateau)


def advance_scheduler(name: str, scheduler: Any, last_epoch: int) -> None:
    apply_rates(scheduler)  # Its optimiser may have been restored already.
    try:
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
            for _ in range(last_epoch - scheduler.last_epoch):
                scheduler.step()
    except ValueError as error:
        raise CheckpointError(f"the new {name} cannot reach step {last_epoch}: {error}") from error


def apply_rates(scheduler: Any) -> None:
    """Give the optimiser the scheduler's present rates."""
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = rate
