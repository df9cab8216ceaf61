"""Every agent's life on a stand-in for a CUDA card, and the library's copies to and from it."""

import asyncio
import multiprocessing
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import lifecycle
import numpy as np
import pytest
import sequences
import stand_in
import torch
from fakes import running, until

import asyncrl
from asyncrl.learner.kept import restore, state_of
from asyncrl.nests.nest import snapshot

pytestmark = pytest.mark.skipif(not stand_in.AVAILABLE, reason="this torch is too old for it")
ON_CARD = {"server.device": stand_in.DEVICE, "learner.device": stand_in.DEVICE}


@pytest.fixture(scope="module")
def on_stand_in():
    """Runs a function in a process that has the stand-in, and returns its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), stand_in.install) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.mark.parametrize("case", lifecycle.CASES)
def test_an_agent_lives_on_a_card(on_stand_in, tmp_path, case):
    assert on_stand_in(lifecycle.live, case, tmp_path, ON_CARD) == {"eager"}


def _with_a_tensor_left_on_the_host(folder):
    def two_hot(numbers, support):
        return (1 - (numbers[..., None] - torch.arange(-support, support + 1)).abs()).clamp(min=0)

    with (
        mock.patch("asyncrl.agents.efficientzero.learning.two_hot", two_hot),
        pytest.raises(Exception) as caught,
    ):
        lifecycle.live("efficientzero", folder, ON_CARD)
    return "".join(traceback.format_exception(caught.value))


def test_a_tensor_left_on_the_host_is_caught(on_stand_in, tmp_path):
    assert "to be on the same device" in on_stand_in(_with_a_tensor_left_on_the_host, tmp_path)


def _serve_frames():
    async def main():
        async with asyncrl.Server("tcp://127.0.0.1:0") as server:
            server.bind("f", asyncrl.TorchModel(torch.nn.ReLU(), device=stand_in.DEVICE))
            async with asyncrl.connect(server.address) as client:
                await asyncio.gather(*map(client.model("f"), rows))
                stand_in.copies_to_pin.clear()  # The trials of the first batches are copied.
                return await asyncio.gather(*map(client.model("f"), rows))

    rows = np.random.default_rng(0).normal(size=(100, 5000)).astype(np.float32)
    np.testing.assert_array_equal(asyncio.run(main()), rows.clip(min=0))
    return stand_in.copies_to_pin


def test_rows_are_gathered_in_pinned_memory_and_answers_are_waited_for(on_stand_in):
    assert on_stand_in(_serve_frames) == []


def _march_with_pasts():
    async def main():
        async with asyncrl.Server() as server, asyncrl.connect(server) as client:
            model = sequences.torch_model(stand_in.DEVICE)
            server.bind("m", model, history=sequences.history(20))
            await sequences.march(client.model("m"), sequences.long_episodes(), 20)
            return server.stats()["keys"]["m"]["batches"]

    return asyncio.run(main())


def test_pasts_on_a_card_give_the_full_pass(on_stand_in):
    assert on_stand_in(_march_with_pasts) == len(sequences.long_episodes())


class Hanging(torch.nn.Module):
    entered, released = threading.Event(), threading.Event()

    def forward(self, x):
        if (x < 0).any():
            self.entered.set()
            self.released.wait()
        return x


def _call_after_a_hang():
    async def main():
        async with asyncrl.Server() as server, asyncrl.connect(server) as client:
            server.bind("f", asyncrl.TorchModel(Hanging(), device=stand_in.DEVICE))
            try:
                async with running(client.call("f", -1)):
                    await until(Hanging.entered.is_set, seconds=60)
                return await asyncio.wait_for(client.call("f", 7), 60)
            finally:
                Hanging.released.set()

    return asyncio.run(main())


def test_a_hung_batch_does_not_keep_the_card_from_later_ones(on_stand_in):
    assert on_stand_in(_call_after_a_hang) == 7


class Scaler:
    def __init__(self, mean):
        self.mean = mean

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def _restore_on(saved_on, resumed_on):
    def resume(before, after):
        restore("kept", after, snapshot(state_of("kept", before)), lambda: resumed_on)

    old, new = torch.ones(2, device=saved_on), torch.zeros(2, device=resumed_on)
    scaler, kept = Scaler(new.clone()), {"mean": new, "host": torch.zeros(1), "grown": []}
    resume(Scaler(old), scaler)
    resume({"mean": old, "host": torch.ones(1), "grown": [old]}, kept)
    assert kept["mean"] is new
    assert new.tolist() == scaler.mean.tolist() == kept["grown"][0].tolist() == [1, 1]
    return [str(tensor.device) for tensor in (scaler.mean, kept["host"], kept["grown"][0])]


@pytest.mark.parametrize(
    ("saved_on", "resumed_on", "grown_on"),
    [(stand_in.DEVICE,) * 3, (stand_in.DEVICE, "cpu", "cpu"), ("cpu", stand_in.DEVICE, "cpu")],
)
def test_kept_tensors_come_back_on_the_right_device(on_stand_in, saved_on, resumed_on, grown_on):
    assert on_stand_in(_restore_on, saved_on, resumed_on) == [resumed_on, "cpu", grown_on]
