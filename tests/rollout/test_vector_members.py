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
    action_space = spaces.Dict(tool=spaces.Discrete(3))

    def __init__(self, space, observation, info):
        self.observation_space = space
        self._given = observation, info

    def reset(self, seed=None, options=None):
        return self._given


def actor_of(infos, space=FLAG, observations=(0, 0, 0), vector=3):
    members = itertools.cycle(zip(observations, infos, strict=True))
    env = {"factory": lambda: Constant(space, *next(members)), "vector": vector}
    return asyncrl.Actor(0, asyncrl.load_config({"env": env}))


async def first_turn(*arguments, **options):
    actor = actor_of(*arguments, **options)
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
    ready = await first_turn([{"value": value} for value in values])
    assert ready.info["value"].tolist() == [np.asarray(value).item() for value in values]


@pytest.mark.parametrize("vector", [None, 1])
async def test_none_is_a_missing_value(vector):
    ready = await first_turn([{"value": None}], observations=[0], vector=vector)
    assert np.isnan(ready.info["value"]).tolist() == [True]


@pytest.mark.parametrize("values", list(itertools.permutations([[1, 2], ["a", "bb"], ["ccc", ""]])))
async def test_no_members_numbers_become_text(values):
    actor = actor_of([{"value": np.array(value)} for value in values])
    _, info = await actor.env.reset()
    await actor.env.close()
    assert tuple(row.tolist() for row in info["value"]) == values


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
    observations = [{"action_mask": form(mask)} for mask in MASKS]
    ready = await first_turn([{}] * 3, spaces.Dict(action_mask=space), observations)
    assert ready.masks.tolist() == MASKS


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
async def test_one_key_is_a_dict_for_one_member_and_something_else_for_others(order):
    forms = [{"tool": np.int8(MASKS[0])}, None, np.int8(MASKS[2])]
    ready = await first_turn([{"action_mask": forms[index]} for index in order])
    assert ready.masks.tolist() == [[MASKS[0], [1, 1, 1], MASKS[2]][index] for index in order]
