"""Path planning's learner: it hands out episodes, and trains on them with PPO."""

import asyncio
from typing import Any

import numpy as np
import torch
from torch import Tensor

import asyncrl
from asyncrl.agents.nn.losses import adam, advantages, anneal, clipped_loss, descend, reset_settings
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

    def hand_out() -> asyncio.Task[list[asyncrl.Episode]]:
        parameters = [draw_parameters(settings, rng) for _ in range(settings.episodes_per_batch)]
        first, counters["episodes"] = counters["episodes"], counters["episodes"] + len(parameters)
        return asyncio.create_task(asyncrl.run_episodes(client, "policy", parameters, first=first))

    await client.model("policy").publish(network.state_dict())
    playing = hand_out()
    try:
        while True:
            episodes = await playing
            playing = hand_out()
            if settings.anneal:
                anneal(optimizer, learner.env_steps, config)
            # In a thread, so that this loop can hand the next episodes out in the meantime.
            batch = asyncrl.to_torch(prepare(episodes, settings), learner.device)
            figures = await asyncio.to_thread(update, network, optimizer, batch, settings)
            await client.model("policy").publish(network.state_dict())
            await learner.report(**figures, **asyncrl.mean_metrics(episodes))
    finally:
        playing.cancel()


def prepare(episodes: list[asyncrl.Episode], settings: Settings) -> dict[str, Any]:
    def column(name: str) -> list[Any]:
        return [row for episode in episodes for row in episode.experience[name]]

    # One long unroll, in which each episode's last step is terminal.
    last = np.zeros((1, len(column("at"))), bool)
    last[0, np.cumsum([len(episode.experience["at"]) for episode in episodes]) - 1] = True
    rewards, values = (np.array([column(name)], np.float32) for name in ("reward", "value"))
    uncut = np.zeros_like(last), np.zeros(0, np.float32)
    (gains,) = advantages(rewards, values, last, *uncut, settings.gamma, settings.gae_lambda)
    calls = zip(*map(column, ("nodes", "at", "allowed", "memory")), strict=True)
    return {
        "inputs": collate(list(calls)),
        "actions": np.array(column("action")),
        "log_probabilities": np.array(column("log_probability")),
        "advantages": (gains - gains.mean()) / (gains.std() + 1e-8),
        "returns": gains + values[0],
    }


def update(
    network: Network, optimizer: torch.optim.Optimizer, batch: dict[str, Any], settings: Settings
) -> dict[str, Tensor]:
    """Each step starts from the LSTM state that it was played with."""
    count = len(batch["actions"])
    for _ in range(settings.epochs):
        order = torch.randperm(count, device=batch["actions"].device)
        for rows in order.tensor_split(max(1, count // settings.minibatch_size)):
            log_p, values, _ = network(*(column[rows] for column in batch["inputs"]))
            chosen = log_p.gather(1, batch["actions"][rows, None]).squeeze(1)
            log_ratio = chosen - batch["log_probabilities"][rows]
            gains = batch["advantages"][rows]
            policy_loss = clipped_loss(log_ratio, gains, settings.clip)
            value_loss = (values - batch["returns"][rows]).square().mean()
            entropy = -(log_p.exp() * log_p).sum(1).mean()
            loss = policy_loss + settings.value_weight * value_loss
            descend(optimizer, loss - settings.entropy_weight * entropy, settings.max_gradient_norm)
    return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
