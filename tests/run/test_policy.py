"""`load_policy`, beside the served `greedy`."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.run.folder import trained
from asyncrl.run.roles.agent_servers import serving_trained

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("run", "best"),
    [
        ("format-1", True),
        ("format-1-agents/ppo-choices", False),
        ("format-1-agents/ppo-continuous", False),
    ],
)
async def test_a_released_runs_policy_acts_as_it_is_served(run, best):
    policy = asyncrl.load_policy(FIXTURES / run, best=best)
    config, checkpoint = trained(FIXTURES / run, {}, best)
    observation_space, action_space = config.spaces()
    observations = [observation_space.sample().clip(-3, 3) for _ in range(20)]
    async with serving_trained(config, checkpoint) as server, asyncrl.connect(server) as client:
        served = await asyncio.gather(*map(client.model("policy").method("greedy"), observations))
    actions = list(map(policy, observations))
    np.testing.assert_allclose(actions, served, atol=1e-5)
    assert all(map(action_space.contains, actions))
    weights = asyncrl.to_torch(checkpoint.weights["policy"])
    torch.testing.assert_close(dict(policy.module.state_dict()), weights)


def test_what_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(asyncrl.ConfigError, match="is not a run"):
        asyncrl.load_policy(tmp_path)
    with pytest.raises(asyncrl.ConfigError, match="has no method `greedy`"):
        asyncrl.load_policy(FIXTURES / "format-1-agents/efficientzero", key="policy")
    other = asyncrl.load_config("cartpole", {"settings.hidden": [3]})
    with pytest.raises(asyncrl.CheckpointError, match=r"do not fit 'policy': .* has shape"):
        asyncrl.load_policy(FIXTURES / "format-1-agents/ppo-choices", config=other)
