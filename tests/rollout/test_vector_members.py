"""A vector of single environments gives each member's info and mask as that member did."""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import asyncrl

FLAG = spaces.Discrete(2)
MASKS = [[1, 1, 0], [1, 0, 0], [0, 1, 1]]


class Constant(gymnasium.Env):
    action_space = spaces.Discrete(3)

    def __init__(self, mask_space, mask, value):
        self.observation_space = spaces.Dict(action_mask=mask_space)
        self._given = {"action_mask": mask}, {"value": value}

    def reset(self, seed=None, options=None):
        return self._given


async def first_turn(mask_space, masks, values):
    members = itertools.cycle(zip(masks, values, strict=True))
    env = {"factory": lambda: Constant(mask_space, *next(members)), "vector": 3}
    actor = asyncrl.Actor(0, asyncrl.load_config({"env": env}))
    async with asyncrl.Seats([actor], info=["value"]) as seats:
        ready = await anext(seats)
    await actor.env.close()
    return ready


@pytest.mark.parametrize(
    "values",
    [
        [0, 0.9, 2],
        [True, 3, 0.25],
        [np.int8(1), 300, -0.5],
        [np.float16(1), 1e6, 0.1],
        [np.array([2]), np.array([0.5]), np.array([1])],
    ],
)
async def test_no_members_number_is_cast_to_the_type_of_anothers(values):
    ready = await first_turn(spaces.MultiBinary(3), np.int8(MASKS), values)
    assert ready.info["value"].tolist() == [np.asarray(value).item() for value in values]


@pytest.mark.parametrize(
    ("space", "form"),
    [
        (spaces.Sequence(FLAG, stack=True), np.array),
        (spaces.Sequence(FLAG), tuple),
        (spaces.Tuple([FLAG] * 3), tuple),
        (spaces.MultiBinary(3), np.int8),
    ],
)
async def test_each_member_keeps_the_mask_in_its_observation(space, form):
    ready = await first_turn(space, map(form, MASKS), [0] * 3)
    assert ready.masks.tolist() == MASKS
