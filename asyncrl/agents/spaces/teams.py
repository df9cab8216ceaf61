"""Which of an environment's agents each key plays, in training and in evaluation."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import asyncrl
from asyncrl.agents.spaces.observations import has_key
from asyncrl.agents.spaces.views import STATE, actors_seat, servers_conventions

SHARED_KEY = "policy"
_HAS_MASKS = "has_masks/"
Policies = Mapping[str, list[str | int]]


class Team(NamedTuple):
    agents: list[Any]
    """The agents that are there at a reset. It is `[None]` for a Gymnasium environment."""
    seat: asyncrl.Seat
    """The spaces that they share, and all of their observations."""


def key_of(agent: Any, policies: Policies) -> str:
    if not policies:
        return SHARED_KEY
    for key, agents in policies.items():
        if str(agent) in map(str, agents):
            return key
    raise asyncrl.ConfigError(f"settings.policies gives the agent {agent!r} no key; list it there")


def keys_by_agent(config: asyncrl.Config) -> Callable[[Any], str] | None:
    """The `team_of` for `Seats`, or None if all agents share one key."""
    policies: Policies = getattr(config.settings, "policies", {})
    return (lambda agent: key_of(agent, policies)) if policies else None


def teams_of(config: asyncrl.Config, resets: int = 0) -> dict[str, Team]:
    """The team of each key. A user's network is tried on real observations, which takes a reset."""
    policies: Policies = getattr(config.settings, "policies", {})
    resets = max(resets, bool(config.settings.network))
    seats = asyncrl.survey(config, resets)
    is_own_key = any(has_key(seat.observation_space, STATE) for seat in seats.values())
    if STATE in getattr(config.settings, "critic_only", ()) and not (is_own_key or None in seats):
        seats = asyncrl.survey(config, resets, state=True)
    _check_names(policies, seats)
    if config.env.vector and None not in seats:
        raise asyncrl.ConfigError("a PettingZoo environment is played singly; remove env.vector")
    teams: dict[str, Team] = {}
    for agent, seat in seats.items():
        key = key_of(agent, policies)
        team = teams.setdefault(key, Team([], dataclasses.replace(seat, observations=[])))
        if difference := seat.difference_from(team.seat):
            raise asyncrl.ConfigError(
                f"of the agents of the key {key!r}, {agent!r} {difference}; "
                "give it a key of its own in settings.policies"
            )
        if agent is None or seat.observations:
            team.agents.append(agent)
        team.seat.observations.extend(seat.observations)
    return teams


def check_evaluations(config: asyncrl.Config, teams: Mapping[str, Team]) -> None:
    """Refuse `eval.env_kwargs` that make an environment which the keys cannot play."""
    if not config.eval.env_kwargs:
        return
    policies: Policies = getattr(config.settings, "policies", {})
    hidden = getattr(config.settings, "critic_only", ())

    def as_seen(seat: asyncrl.Seat) -> asyncrl.Seat:
        return actors_seat(seat, [key for key in hidden if has_key(seat.observation_space, key)])

    try:
        for agent, seat in asyncrl.survey(config.for_evaluation()).items():
            if agent is None and policies:
                raise asyncrl.ConfigError("it has a single agent, and settings.policies has keys")
            in_training = teams[key_of(agent, policies)].seat
            if difference := as_seen(seat).difference_from(as_seen(in_training), "training's"):
                raise asyncrl.ConfigError(f"its agent {difference}")
    except asyncrl.ConfigError as error:
        raise asyncrl.ConfigError(
            f"cannot play the environment of eval.env_kwargs: {error}"
        ) from None


class MaskRecord:
    """Notes in the run's store which keys have met a mask. An export cannot tell from a reset."""

    def __init__(self, client: asyncrl.Client) -> None:
        self._store = client.store
        self._keys: set[str] = set()

    async def note(self, key: str) -> None:
        if key not in self._keys:
            await self._store.set(_HAS_MASKS + key, True)
            self._keys.add(key)


def seat_for_export(
    seat: asyncrl.Seat, key: str, config: asyncrl.Config, checkpoint: asyncrl.Checkpoint
) -> asyncrl.Seat:
    """The seat, which `has_masks` if the key has met one in training."""
    if checkpoint.name == "best" and config.run_dir:  # It may hold only weights.
        checkpoint = asyncrl.load_checkpoint(config.run_dir)
    has_masks = seat.has_masks or _HAS_MASKS + key in checkpoint.store
    return dataclasses.replace(seat, has_masks=has_masks)


def agents_per_game(teams: Mapping[str, Team]) -> int:
    return max(1, sum(len(team.agents) for team in teams.values()))


def _check_names(policies: Policies, seats: Mapping[Any, Any]) -> None:
    if None in seats:
        if policies:
            raise asyncrl.ConfigError(
                "settings.policies is for a PettingZoo environment, and this one has a single agent"
            )
        return
    known = list(map(str, seats))
    for key, agents in policies.items():
        for agent in agents:
            if str(agent) not in known:
                raise asyncrl.ConfigError(
                    f"settings.policies.{key} names {agent!r}, "
                    f"and the agents are: {', '.join(known)}"
                )


async def evaluate(client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor) -> None:
    """The evaluation of ppo and dqn: one greedy episode, with each team played by its key."""
    conventions = await servers_conventions(client)
    has_memory = bool(conventions.state_size)
    team_of = keys_by_agent(config)
    masks = conventions.masks_option(config.settings.masks)
    await asyncrl.play_greedily(client, actor, team_of=team_of, masks=masks, memory=has_memory)
