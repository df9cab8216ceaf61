"""Choosing a device, among cards that are made up."""

import logging

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.models.torch import devices


@pytest.fixture
def cards(monkeypatch, caplog):
    """A list to fill: for each card, None or the error that its first kernel raises."""
    faults = []

    def try_out(device):
        if faults[device.index]:
            raise RuntimeError(faults[device.index])

    monkeypatch.setattr(devices, "_try_out", try_out)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(faults))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"Card {index}")
    caplog.set_level(logging.INFO, "asyncrl")
    devices._first_that_works.cache_clear()
    yield faults
    devices._first_that_works.cache_clear()


def test_auto_says_once_what_it_chose_and_why_it_passed_over_a_card(cards, caplog):
    cards += ["no kernel image is available\nmore", "CUDA out of memory. Tried to...", None, None]
    assert devices.pick_device() == devices.pick_device() == torch.device("cuda:2")
    assert caplog.messages == [
        "passing over a card device='cuda:0' cause='no kernel image is available'",
        "passing over a card device='cuda:1' cause='CUDA out of memory'",
        "chose a device device='cuda:2' card='Card 2'",
    ]


@pytest.mark.parametrize(("faults", "cause"), [([], "CUDA"), (["it is busy"], "no card works")])
def test_auto_says_why_it_chose_the_cpu(cards, caplog, faults, cause):
    cards += faults
    assert devices.pick_device() == torch.device("cpu")
    assert caplog.messages[-1].startswith("chose a device device='cpu' cause=")
    assert cause in caplog.messages[-1]


def test_a_named_card_is_the_only_one_tried_and_is_refused_with_the_cause(cards):
    cards += ["no kernel image is available", None]
    assert devices.pick_device("cuda:1") == torch.device("cuda:1")
    with pytest.raises(asyncrl.ConfigError, match="device 'cuda': no kernel image"):
        devices.pick_device("cuda")


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has it")
def test_mps_is_refused_by_name_where_there_is_none():
    with pytest.raises(asyncrl.ConfigError, match="'mps': it needs Apple silicon"):
        asyncrl.TorchModel(torch.nn.Identity(), device="mps")


def test_float64_is_narrowed_for_mps_alone(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    dtypes = [asyncrl.to_torch(np.ones(1), torch.device(name)).dtype for name in ("mps", "cuda")]
    assert dtypes == [torch.float32, torch.float64]
