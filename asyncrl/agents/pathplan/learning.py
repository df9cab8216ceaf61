"""Path planning's learner: it hands out episodes, and trains on them with PPO."""

import asyncio
from typing import Any

import numpy as np
import torch
from torch import Tensor

import asyncrl
from asyncrl.agents.nn.losses import (
    adam,
    advantages,
    anneal,
    clipped_loss,
    dealt,
    descend,
    reset_settings,
)
from asyncrl.agents.nn.ranks import ALONE, Ranks, ranks_of
from asyncrl.agents.pathplan.network import Network, collate
from asyncrl.agents.pathplan.settings import Settings
from asyncrl.agents.pathplan.world import draw_parameters


async def learn(client: asyncrl.Client, config: asyncrl.Config, learner: asyncrl.Learner) -> None:
    settings: Settings = config.settings
    network = Network(settings).to(learner.device)
    optimizer = adam(network, settings.learning_rate)
    rng = np.random.default_rng(config.seed)
    counters = {"episodes": 0}
    await learner.keep(network=network, optimizer=optimizer, rng=rng, counters=counters)
    reset_settings(optimizer)
    ranks = ranks_of(learner)
    shard = ranks.shard(ranks.share(settings.episodes_per_batch, "episodes_per_batch"))

    def hand_out() -> asyncio.Task[list[asyncrl.Episode]]:
        parameters = [draw_parameters(settings, rng) for _ in range(shard.size)]
        first = counters["episodes"] + shard.first
        counters["episodes"] += shard.total
        return asyncio.create_task(asyncrl.run_episodes(client, "policy", parameters, first=first))

    await client.model("policy").publish(network.state_dict())
    await learner.gather()  # No rank hands episodes out before that publish.
    playing = hand_out()
    try:
        while True:
            episodes = await playing
            playing = hand_out()
            await learner.gather()  # `prepare` would wait for the others with the loop blocked.
            if settings.anneal:
                anneal(optimizer, learner.env_steps, config)
            # In a thread, so that this loop can hand the next episodes out in the meantime.
            batch = asyncrl.to_torch(prepare(episodes, settings, ranks), learner.device)
            shuffling = np.random.default_rng([config.seed, counters["episodes"]])
            figures = await asyncio.to_thread(
                update, network, optimizer, batch, settings, shuffling, ranks
            )
            await client.model("policy").publish(network.state_dict())
            await learner.report(**figures, **asyncrl.mean_metrics(episodes))
    finally:
        playing.cancel()


def prepare(
    episodes: list[asyncrl.Episode], settings: Settings, ranks: Ranks = ALONE
) -> dict[str, Any]:
    def column(name: str) -> list[Any]:
        return [row for episode in episodes for row in episode.experience[name]]

    # One long unroll, in which each episode's last step is terminal.
    last = np.zeros((1, len(column("at"))), bool)
    last[0, np.cumsum([len(episode.experience["at"]) for episode in episodes]) - 1] = True
    rewards, values = (np.array([column(name)], np.float32) for name in ("reward", "value"))
    uncut = np.zeros_like(last), np.zeros(0, np.float32)
    (estimates,) = advantages(rewards, values, last, *uncut, settings.gamma, settings.gae_lambda)
    of_all, _ = ranks.joined(estimates)
    calls = zip(*map(column, ("nodes", "at", "allowed", "memory")), strict=True)
    return {
        "inputs": collate(list(calls)),
        "actions": np.array(column("action")),
        "log_probabilities": np.array(column("log_probability")),
        "advantages": (estimates - of_all.mean()) / (of_all.std() + 1e-8),
        "returns": estimates + values[0],
    }


def update(
    network: Network,
    optimizer: torch.optim.Optimizer,
    batch: dict[str, Any],
    settings: Settings,
    rng: np.random.Generator,
    ranks: Ranks = ALONE,
) -> dict[str, Tensor]:
    """Each step starts from the LSTM state that it was played with."""
    shard = ranks.shard(len(batch["actions"]))
    count = max(1, shard.total // settings.minibatch_size)
    for _ in range(settings.epochs):
        for rows, is_stand_in in dealt(shard, count, rng, batch["actions"].device):
            log_p, values, _ = network(*(column[rows] for column in batch["inputs"]))
            chosen = log_p.gather(1, batch["actions"][rows, None]).squeeze(1)
            log_ratio = chosen - batch["log_probabilities"][rows]
            policy_loss = clipped_loss(log_ratio, batch["advantages"][rows], settings.clip)
            value_loss = (values - batch["returns"][rows]).square().mean()
            entropy = -(log_p.exp() * log_p).sum(1).mean()
            loss = policy_loss + settings.value_weight * value_loss
            loss = loss - settings.entropy_weight * entropy
            descend(optimizer, loss, settings.max_gradient_norm, ranks.idle(is_stand_in), len(rows))
    return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
