"""Status, metrics, logs, plots and videos."""

import asyncio
import json
import os
import signal
import urllib.request

import imageio.v3
import pytest
from commands import TOY, Command, metrics, run, sets
from fakes import Scale, free_address
from in_process import invoke
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import asyncrl
from asyncrl.run.roles.agent_servers import monitored


def fetch(address, page):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(address.replace("tcp", "http") + page) as reply:
        return reply.read().decode()


def samples(address):
    families = text_string_to_metric_families(fetch(address, "/metrics"))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def status_of(folder, **settings):
    with Command("train", TOY, "--out", folder, *sets(stop__env_steps="none", **settings)) as train:
        train.until(lambda: any(line["updates"] for line in metrics(folder)))
        return json.loads(run("status", folder, "--json").out)


THREADS = {"env__mode": "thread"}
HELD_BACK = {
    "an inline environment": ("The environment", {"env__kwargs__step_seconds": 0.03}),
    "an environment that waits in a thread": (
        "The environment",
        THREADS | {"env__kwargs__step_seconds": 0.1},
    ),
    "actors that compute, beside threads": (
        "The actors' code",
        THREADS | {"settings__actor_seconds": 0.03, "settings__computes": "true"},
    ),
    "actors that block": ("The actors' code", {"settings__actor_seconds": 0.03}),
    "the server's loop": (
        "The server's loop",
        {"settings__server_seconds": 0.03, "settings__computes": "true"},
    ),
    "the model": ("The model 'policy'", {"settings__model_seconds": 0.05}),
    "the learner": ("The learner", {"settings__learn_seconds": 0.2}),
}


@pytest.mark.parametrize("slowed", HELD_BACK)
def test_status_names_what_was_slowed_on_purpose(tmp_path, slowed):
    named, settings = HELD_BACK[slowed]
    status = status_of(tmp_path, **settings)
    assert status["bottleneck"].startswith(f"{named} is the bottleneck"), status["busy"]
    assert (status["workers"], status["queues"]["episodes"]["capacity"]) == (1, 8)
    assert status["keys"]["policy"]["calls_per_second"] > 0
    assert (status["keys"]["policy"]["forward_ms"] >= 50) == (slowed == "the model")


def test_status_sees_a_local_model_and_each_role(tmp_path):
    rollout = {"rollout__inference": "local", "rollout__roles__tick": 1}
    status = status_of(tmp_path, settings__model_seconds=0.05, **rollout)
    assert 0 < status["busy"]["role tick"] < status["busy"]["model"]
    assert status["bottleneck"].startswith("The workers' local model is"), status["busy"]


def test_a_run_is_seen_live_and_afterwards(tmp_path):
    pages, folder = free_address(), tmp_path / "$run_1$"
    options = (
        "--json-logs",
        "--metrics",
        pages.removeprefix("tcp://"),
        *sets(stop__env_steps="none"),
    )
    with Command("train", TOY, "--out", folder, *options) as train:
        train.until(lambda: len(metrics(folder)) > 1)
        assert fetch(pages, "/healthz") == "ok\n"
        figures = samples(pages)
        assert figures["asyncrl_key_rows_total", "policy"] > 0 < figures["asyncrl_env_steps_total",]
        with Command("status", folder, "--watch") as watch:
            watch.until(lambda: watch.output().count("calls/s") == 2)
        train.signal_all(signal.SIGINT)
        train.ends_with(130)
    assert {"serving", "progress"} <= {json.loads(line)["event"] for line in train.err.splitlines()}
    assert run("status", folder).out.startswith("Not running")
    (path,) = (folder / "tensorboard").iterdir()
    events = LegacyEventFileLoader(str(path)).Load()
    drawn = [
        (e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "episodes"
    ]
    assert drawn == [(line["env_steps"], line["episodes"]) for line in metrics(folder)]
    invoke("plot", folder, "--out", tmp_path / "plot.svg")
    assert "$run_1$" in (tmp_path / "plot.svg").read_text()
    with pytest.raises(asyncrl.ConfigError, match="did you mean 'count'"):
        invoke("plot", folder, "--metric", "cont")


async def test_a_users_name_stays_a_label_value(server):
    name, pages = 'a"} 1\nasyncrl_forged 9 #\\', free_address()
    server.bind(name, Scale())
    async with monitored(server, pages, stall_seconds=60):
        figures = await asyncio.to_thread(samples, pages)
    assert figures["asyncrl_key_version", name] == 0
    assert ("asyncrl_forged",) not in figures


def test_eval_records_the_policy_playing(tmp_path):
    invoke("train", "catch-dqn", "--serial", "--out", tmp_path, *sets(stop__env_steps=100))
    for name in ("play.gif", "play.mp4"):
        invoke("eval", tmp_path, "--episodes", 1, "--video", tmp_path / name)
        frames = imageio.v3.imread(tmp_path / name, index=None)
        assert frames.shape[:2] == (9, 240)
        assert frames[0, 24:48].max() > 200 > frames[3, 24:48].max()  # The ball falls.


def test_eval_records_an_environment_that_draws_with_sdl(tmp_path, monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    invoke("train", "cartpole", "--serial", "--out", tmp_path, *sets(stop__env_steps=100))
    invoke("eval", tmp_path, "--episodes", 1, "--video", tmp_path / "play.gif")
    assert "SDL_VIDEODRIVER" not in os.environ  # With "dummy", a window's pixels are all black.
    assert imageio.v3.imread(tmp_path / "play.gif", index=None)[0].std() > 1
