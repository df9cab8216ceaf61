"""`asyncrl serve --model` and `asyncrl publish`."""

import contextlib
import json
import signal
import urllib.request

import numpy as np
import pytest
import torch
from commands import Command, run
from fakes import free_address
from in_process import invoke

import asyncrl
from asyncrl.run.plain_models import Models, serving_models
from asyncrl.run.roles.records import Listening

MODELS = """
import torch

def linear():
    return torch.nn.Linear(2, 1, bias=False)

def double():
    return lambda rows: 2 * rows

def broken():
    raise OSError("no such\\nfile")

def nothing():
    pass

ready = linear()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MODELS)
    asyncrl.save_weights({"weight": np.float32([[1, 2]])}, tmp_path / "a=1.safetensors")
    torch.save({"weight": torch.tensor([[10.0, 20.0]])}, tmp_path / "b.pt")
    torch.save({"weight": torch.zeros(3)}, tmp_path / "wrong.pt")
    torch.save({"weight": torch.full((1, 2), torch.nan)}, tmp_path / "nan.pt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "unused")  # so that sys.path is restored
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return tmp_path


def test_two_keys_with_a_secret_a_replica_metrics_and_a_publish(folder):
    (folder / "secret").write_text(invoke("secret"))
    address, of_replica, pages = (
        free_address(),
        free_address(),
        free_address().removeprefix("tcp://"),
    )
    both = "serve", "--model", "f=my_models:linear", "--secret-file", "secret", "--bind"
    own = "--model=twice=my_models.py:double", "--weights=a=1.safetensors", "--max-batch=7"
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(Command(*both, address, *own, "--metrics", pages))
        stack.enter_context(Command(*both, of_replica, "--follow", address))
        first, second = (
            stack.enter_context(asyncrl.connect_blocking(one, secret=folder / "secret", timeout=60))
            for one in (address, of_replica)
        )
        assert (first.call("twice", 4), second.call("f", torch.ones(2))) == (8, 3)
        assert invoke("publish", "f", "b.pt", "--connect", address, "--secret-file=secret") == "1\n"
        primary.until(lambda: second.call("f", torch.ones(2)) == 30)
        assert (
            'asyncrl_key_max_batch{key="f"} 7.0'
            in urllib.request.urlopen(f"http://{pages}/metrics").read().decode()
        )
        with Command("status", address, "--secret-file=secret", "--json") as status:
            while status.process.poll() is None:
                first.call("twice", 4)
        shown = json.loads(status.out)
        assert (
            min(shown["keys"]["twice"][name] for name in ("batches_per_second", "latency_ms")) > 0
        )
        assert "rollout" not in shown["bottleneck"]
        primary.process.send_signal(signal.SIGINT)
        primary.ends_with(130)


@pytest.mark.parametrize(
    ("flag", "status", "cause"),
    [("f=absent:make", 2, "cannot import absent"), ("f=my_models:broken", 1, "my_models.py:11")],
)
def test_a_model_that_cannot_be_made_gives_one_line(folder, flag, status, cause):
    (line,) = run(
        "serve", "--model", flag, "--bind", free_address(), status=status
    ).err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("names", "weights", "cause"),
    [
        (["my_models:linear"], [], "takes KEY=module:function"),
        (["f=my_models:liner"], [], "did you mean 'linear'"),
        (["f=absent/my_models.py:linear"], [], "there is no file"),
        (["f=my_models:nothing"], [], "returned None"),
        (["f=my_models:linear"] * 2, [], "twice"),
        (["f=my_models:ready"], ["wrong.pt"], r"do not fit 'f': weight has shape \(3,\)"),
        (["f=my_models:ready"], ["f=nan.pt"], "holds NaN"),
        (["f=my_models:ready"], ["absent.pt"], "cannot read weights"),
        (["f=my_models:ready"], ["g=b.pt"], "the keys that have weights are: f"),
        (["f=my_models:ready"], ["b.pt", "b.pt"], "second file"),
        (["f=my_models:double"], ["b.pt"], "the keys that have weights are: none"),
    ],
)
async def test_a_wrong_flag_is_named(folder, names, weights, cause):
    with pytest.raises(asyncrl.ConfigError, match=cause):
        async with serving_models(Models(names, weights, None, None, None), Listening()):
            pass


async def test_two_files_of_one_name_are_two_models(folder):
    for key in "ab":
        (folder / key).mkdir()
        (folder / key / "same.py").write_text(
            f"def make(): return lambda rows: [{key!r}] * len(rows)"
        )
    flags = Models(["a=a/same.py:make", "b=b/same.py:make"], [], None, None, None)
    async with serving_models(flags, Listening()) as server, asyncrl.connect(server) as client:
        assert [await client.call(key, 0) for key in "ab"] == ["a", "b"]


def test_publish_takes_a_run_and_refuses_what_does_not_fit(folder):
    with asyncrl.serve_blocking(directory=folder / "run") as trained:
        trained.bind("policy", asyncrl.TorchModel(net := torch.nn.Linear(2, 1, bias=False)))
        trained.checkpoint()
    with asyncrl.serve_blocking("tcp://127.0.0.1:0") as server:
        server.bind("f", asyncrl.TorchModel(torch.nn.Linear(2, 1, bias=False)))
        for key, file, cause in ("f", "wrong.pt", "do not fit"), ("g", "b.pt", "it serves: f"):
            with pytest.raises(asyncrl.ConfigError, match=cause):
                invoke("publish", key, file, "--connect", server.address)
        assert invoke("publish", "f", "run", "--connect", server.address) == "1\n"
        with asyncrl.connect_blocking(server) as client:
            assert client.model("f").weights()[0]["weight"].tolist() == net.weight.tolist()
        with asyncrl.serve_blocking(directory=folder / "run") as trained:
            for key in "policy", "rival":
                trained.bind(key, asyncrl.TorchModel(net))
            trained.checkpoint()
        with pytest.raises(asyncrl.ConfigError, match="policy, rival all fit"):
            invoke("publish", "f", "run", "--connect", server.address)
