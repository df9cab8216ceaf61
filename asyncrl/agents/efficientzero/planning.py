"""Search in the learned model, for play, evaluation and reanalysis alike."""

from typing import Any

import numpy as np

import asyncrl
from asyncrl import search
from asyncrl.agents.efficientzero.settings import Settings


async def plan(
    model: asyncrl.ModelHandle,
    root: tuple[Any, ...],
    settings: Settings,
    rng: np.random.Generator | None,
    temperature: float = 1.0,
) -> search.Result:
    """`root` is what `initial` returned. Pin `model`: a hidden state belongs to one version."""
    recurrent, blank = model.method("recurrent"), np.zeros((2, settings.lstm_width), np.float32)

    async def expand(state: tuple[Any, ...], action: int) -> search.Node:
        hidden, memory, prefix, depth = state
        if depth % settings.prefix_horizon == 0:
            memory, prefix = blank, 0.0
        hidden, logits, value, next_prefix, memory = await recurrent(hidden, action, memory)
        state = hidden, memory, next_prefix, depth + 1
        return search.Node(state, logits, value, float(next_prefix - prefix))

    hidden, logits, value = root
    return await search.puct(
        search.Node((hidden, blank, 0.0, 0), logits, value),
        expand,
        settings.simulations,
        rng,
        temperature=temperature,
        discount=settings.gamma,
    )
