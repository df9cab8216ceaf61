"""A key that does nothing in its combination gets a warning."""

import tomllib

import pytest

import asyncrl
from asyncrl.config.ineffective import warn_of_ineffective
from asyncrl.config.loading import config_from, shipped_configs, text_of

NO_TOUR = {"settings.symmetries": False}
JOB_SHOP = NO_TOUR | {"settings.game": "jobshop"}
BOARD_GAME = NO_TOUR | {"settings.game": "tic_tac_toe", "settings.eval_search": False}


@pytest.fixture
def named(caplog):
    def keys(config, command="train", only=None):
        caplog.clear()
        warn_of_ineffective(config, command, only)
        messages = (record.getMessage() for record in caplog.records if record.name == "asyncrl")
        return [message.partition(" does nothing: ")[0] for message in messages]

    return keys


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_gets_none_even_with_every_default_written_out(named, name):
    resolved = config_from(tomllib.loads(text_of(asyncrl.load_config(name))))
    for command in ("train", "train --serial", "train --ray", "serve"):
        assert not named(resolved, command)


@pytest.mark.parametrize(
    ("name", "key", "value", "idle", "active"),
    [
        ("cartpole", "settings.anneal", True, {"stop.env_steps": "none"}, {}),
        ("cartpole", "eval.pause", True, {}, {"eval.every_steps": 5}),
        ("cartpole", "rollout.devices", ["cpu"], {}, {"rollout.inference": "local"}),
        ("cartpole", "settings.hidden", [8], {"env.id": "MinAtar/Breakout-v1"}, {}),
        ("catch-dqn", "settings.beta", 1, {"settings.alpha": 0}, {}),
        ("catch-dqn", "settings.epsilon_spread", 1, {"rollout.concurrency": 1}, {}),
        ("tsp", "settings.jobs", 5, {}, JOB_SHOP),
        ("tsp", "settings.cities", 5, JOB_SHOP, {}),
        ("tsp", "settings.opening_moves", 5, {}, BOARD_GAME),
    ],
)
def test_a_key_is_named_only_where_it_does_nothing(named, name, key, value, idle, active):
    assert named(asyncrl.load_config(name, {key: value} | idle)) == [key]
    assert not named(asyncrl.load_config(name, {key: value} | active))


def test_a_key_may_need_another_command(named):
    config = asyncrl.load_config("cartpole", {"ray.replicas": 1, "learner.own_cores": True})
    assert named(config, "train") == ["ray.replicas"]
    assert named(config, "train --ray") == ["learner.own_cores"]
    assert named(config, "rollout", only=["stop"]) == ["stop.mean_return"]
    assert not named(config, "rollout", only=[])


def test_an_agent_names_its_own(named, tmp_path):
    (agent := tmp_path / "decaying.py").write_text("""
import dataclasses
def setup(server, config): pass
async def play(client, config, actor): pass
@dataclasses.dataclass
class Settings:
    key: str = "settings.decay"
    decay: float = 0.0
    def ineffective(self, config):
        yield self.key, "set stop.seconds"
""")
    config = config_from({"agent": str(agent), "learner": {"threads": 2}, "settings": {"decay": 1}})
    assert named(config) == ["learner.threads", "settings.decay"]
    config.settings.key = "settings.decai"
    with pytest.raises(asyncrl.ConfigError, match="did you mean 'decay'"):
        named(config)
