"""Reading and loading a module's weights gives what torch's own methods give."""

import copy
from types import MethodType

import pytest
import torch
from torch import nn

from asyncrl.models.torch.state import load_weights, weights_of


def ordinary():
    shared = nn.Linear(2, 2, bias=False)
    net = nn.Sequential(shared, nn.Sequential(nn.Tanh(), shared), nn.Linear(2, 2))
    net.register_buffer("kept", torch.zeros(2))
    net.register_buffer("scratch", torch.zeros(2), persistent=False)
    net.register_buffer("absent", None)
    net.register_module("missing", None)
    return net


def double_bias(module, state, prefix, *_):
    state[f"{prefix}bias"] = 2 * state[f"{prefix}bias"]


def halve_bias(module, *_):
    module.bias.data /= 2


def load_doubled(module, state, prefix, *rest):
    double_bias(module, state, prefix)
    nn.Module._load_from_state_dict(module, state, prefix, *rest)


class Doubling(nn.Linear):
    _load_from_state_dict = load_doubled


CHANGES = {
    "none": lambda layer: None,
    "a hook before saving": lambda layer: layer.register_state_dict_pre_hook(halve_bias),
    "a hook after saving": lambda layer: layer.register_state_dict_post_hook(double_bias),
    "a hook before loading": lambda layer: layer.register_load_state_dict_pre_hook(double_bias),
    "a hook after loading": lambda layer: layer.register_load_state_dict_post_hook(halve_bias),
    "a method of its class": lambda layer: setattr(layer, "__class__", Doubling),
    "a method of its own": lambda layer: setattr(
        layer, "_load_from_state_dict", MethodType(load_doubled, layer)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_keeps_its_say_in_its_state(change):
    ours = ordinary()
    theirs = copy.deepcopy(ours)
    CHANGES[change](ours[2])
    CHANGES[change](theirs[2])
    new = {name: torch.rand_like(value) for name, value in ordinary().state_dict().items()}
    load_weights(ours, {name: value.numpy() for name, value in new.items()})
    theirs.load_state_dict(new)
    found, wanted = weights_of(ours), theirs.state_dict()
    assert list(found) == list(wanted)
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)
