"""Every pixel, and every leaf of every kind of space, can change the built-in networks' output."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncrl
from asyncrl.agents.dqn.network import Network as Dqn
from asyncrl.agents.efficientzero.network import ImageTrunk
from asyncrl.agents.ppo.network import Network as Ppo
from asyncrl.agents.selfplay.networks.boards import Residual
from asyncrl.agents.spaces.observations import Observations

SIDES = st.integers(5, 100)
HAS_ANY_NODES = tuple(map(int, gymnasium.__version__.split(".")[:2])) >= (1, 4)


def network_of(agent, space, **env):
    torch.manual_seed(0)
    config = asyncrl.load_config({"agent": agent, "env": env})
    return {"ppo": Ppo, "dqn": Dqn}[agent](asyncrl.Seat(space, spaces.Discrete(3)), config)


def outputs_of(network, inputs):
    if type(network) is Dqn:
        return network(*inputs)
    return network.outputs(network.encode(inputs, None), None)[0]


def unseen_pixels(function, shape):
    """Those without a gradient in any of some random images."""
    images = torch.rand(4, *shape, requires_grad=True)
    function(images).square().sum().backward()
    return int((images.grad.abs().sum(0) == 0).sum())


@settings(max_examples=25)
@given(st.sampled_from(["ppo", "dqn"]), SIDES, SIDES)
def test_every_pixel_can_change_the_output(agent, height, width):
    network = network_of(agent, spaces.Box(0, 1, (2, height, width)), channel_axis="first")
    nothing = torch.zeros(4, 0)
    assert not unseen_pixels(lambda one: outputs_of(network, [nothing, one]), (2, height, width))


@settings(max_examples=10)
@given(SIDES, SIDES)
def test_the_searching_agents_see_every_pixel_too(height, width):
    torch.manual_seed(0)
    shape = 2, height, width
    assert not unseen_pixels(ImageTrunk(shape, 3, 32).eval().represent, shape)
    assert not unseen_pixels(lambda one: Residual(shape, 3, 2, 8, 1)(one)[0], shape)


def test_without_padding_a_go_board_loses_its_edges():
    network = network_of("dqn", spaces.Box(0, 1, (1, 19, 19)), pad_images=False)
    assert unseen_pixels(lambda one: network(torch.zeros(4, 0), one), (1, 19, 19)) == 105


ARRAYS = st.sampled_from(
    [
        spaces.Box(-1, 1, ()),
        spaces.Box(-1, 1, (2, 3)),
        spaces.Box(0, 255, (6, 7), np.uint8),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, 5]]),
        spaces.MultiBinary(3),
    ]
)


def containers(parts):
    lists = st.lists(parts, min_size=1, max_size=3)
    return lists.map(spaces.Tuple) | lists.map(
        lambda found: spaces.Dict({f"key {9 - n}": one for n, one in enumerate(found)})
    )


FIXED = st.recursive(ARRAYS, containers, max_leaves=3)
ITEMS = FIXED if HAS_ANY_NODES else st.sampled_from([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)])
SPACES = st.recursive(
    ARRAYS
    | st.just(spaces.Text(3, min_length=3))
    | st.just(spaces.OneOf([spaces.Box(-1, 1, (2,)), spaces.Text(2, min_length=2)]))
    | st.builds(spaces.Graph, ITEMS, st.none() | ITEMS)
    | st.builds(lambda one: spaces.Sequence(one, stack=True), FIXED),
    lambda parts: containers(parts) | parts.map(spaces.Sequence),
    max_leaves=4,
)


def with_one_change(space):
    """An observation, and for each leaf of it a copy in which only that leaf differs."""
    match space:
        case spaces.Dict():
            base, others = with_one_change(spaces.Tuple(space.values()))
            return dict(zip(space, base, strict=True)), [
                dict(zip(space, other, strict=True)) for other in others
            ]
        case spaces.Tuple():
            bases, changes = zip(*map(with_one_change, space), strict=True)
            places = enumerate(changes)
            return bases, [(*bases[:n], one, *bases[n + 1 :]) for n, all_ in places for one in all_]
        case spaces.Sequence(stack=False):
            base, others = with_one_change(space.feature_space)
            return (base, base), [(base, other) for other in others]
        case spaces.Sequence():
            return in_columns(space.feature_space)
        case spaces.Graph():
            nodes, other_nodes = in_columns(space.node_space)
            edges, other_edges = in_columns(space.edge_space) if space.edge_space else (None, [])
            links = None if edges is None else np.array([[0, 1], [1, 0]])
            pairs = [(one, edges) for one in other_nodes] + [(nodes, one) for one in other_edges]
            graphs = [spaces.GraphInstance(*pair, links) for pair in [(nodes, edges), *pairs]]
            return graphs[0], graphs[1:]
    space.seed(0)
    base, *samples = (space.sample() for _ in range(20))
    return base, [next(one for one in samples if repr(one) != repr(base))]


def in_columns(space):
    """The same for two items, which are batched as a vector environment's observations are."""
    base, others = with_one_change(space)

    def batched(last):
        empty = gymnasium.vector.utils.create_empty_array(space, 2)
        columns = gymnasium.vector.utils.concatenate(space, [base, last], empty)
        assert columns in batch_space(space, 2)
        return columns

    return batched(base), list(map(batched, others))


@settings(max_examples=120)
@given(st.sampled_from(["ppo", "dqn"]), SPACES)
@torch.no_grad()
def test_every_leaf_can_change_the_output(agent, space):
    network = network_of(agent, space)
    base, others = with_one_change(space)
    inputs = asyncrl.to_torch(network.inputs_for([base, *others]))
    if network.encoder.moments is not None:
        network.encoder.moments.update(inputs[0])
    first, *rest = outputs_of(network, inputs)
    assert rest
    assert all((first - one).abs().max() > 1e-7 for one in rest)


def test_text_has_the_same_features_in_every_process():
    program = (
        "from gymnasium.spaces import *; from asyncrl.agents.spaces.observations import *;"
        "print(Observations(Tuple([Text(4), OneOf([Text(2)])])).stack([('abZ9', (0, 'x'))]))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


class Sentences(spaces.Space):
    def __repr__(self):
        return "Sentences()"


@pytest.mark.parametrize(
    "part", [Sentences(), spaces.Sequence(Sentences()), spaces.OneOf([Sentences()])]
)
def test_a_space_that_cannot_be_read_is_named_by_its_key(part):
    space = spaces.Dict(view=spaces.Box(0, 1), task=spaces.Tuple([part]))
    with pytest.raises(asyncrl.ConfigError, match=r"cannot read observation\['task'\]\[0\]"):
        Observations(space)


@pytest.mark.parametrize("value", [-1, 3])
def test_a_discrete_value_outside_its_space_does_not_pass_for_another(value):
    reader = Observations(spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3)))
    with pytest.raises(asyncrl.ConfigError, match=rf"observation\['a'\] holds {value}"):
        reader.stack([{"a": value, "b": 0}])
