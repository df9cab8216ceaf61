"""`Seats` and `Recorder` give each step as its environment made it, whatever kind that is."""

import asyncio
import copy
import itertools
import time
import weakref

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

import asyncrl
from asyncrl.reports import Tally
from asyncrl.rollout.actor import environment_of

ACTIONS = spaces.Discrete(5)
SEEN = spaces.Dict(episode=spaces.Box(0, 1e6, (1,)), time=spaces.Discrete(99))


def mask_at(episode, step):
    return (episode + step + np.arange(5)) % 3 > 0


def length_of(episode):
    return 1 + episode % 7


class Ledger(gymnasium.Env):
    """All that it gives follows from what it shows and from the action. It reuses its buffers."""

    observation_space, action_space = SEEN, ACTIONS

    def __init__(self, masks="info", pause=0.0, fails_in=0):
        self._seen, self._mask = {"episode": np.zeros(1, np.float32)}, np.zeros(5, bool)
        self._has_method, self._pause, self._fails_in = masks == "method", pause, fails_in
        if self._has_method:
            self.action_masks = lambda: self._mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._episode, self._time = int(self.np_random.integers(1000)), 0
        return self._show()

    def step(self, action):
        time.sleep(self._pause * self.np_random.random())
        if self._fails_in and self._time == 2 and not self._episode % self._fails_in:
            raise OSError("the simulator has crashed")
        self._time += 1
        is_over = self._time == length_of(self._episode)
        observation, info = self._show()
        terminated = is_over and self._episode % 2 == 0
        return observation, 10.0 * self._time + action, terminated, is_over and not terminated, info

    def _show(self):
        self._seen["episode"][:], self._seen["time"] = self._episode, self._time
        self._mask[:] = mask_at(self._episode, self._time)
        info = {"twice": 2 * self._time}
        return self._seen, info if self._has_method else info | {"action_mask": self._mask}


class Awaited(Ledger):
    async def reset(self, **options):
        await asyncio.sleep(0)
        return super().reset(**options)

    async def step(self, action):
        await asyncio.sleep(0.002 * self.np_random.random())
        return super().step(action)


class Ledgers:
    """A parallel game of three, who each play a `Ledger`. Each joins a step after the last."""

    possible_agents = (0, 1, 2)

    def __init__(self, **options):
        self._own = [Ledger(**options) for _ in self.possible_agents]

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        self._seed, self.agents, self._to_come = seed, [], [0, 1, 2]
        observations, infos = {}, {}
        self._join(observations, infos)
        return observations, infos

    def step(self, actions):
        outcomes = {agent: self._own[agent].step(action) for agent, action in actions.items()}
        fields = [{agent: outcome[n] for agent, outcome in outcomes.items()} for n in range(5)]
        self.agents = [agent for agent in self.agents if not any(outcomes[agent][2:4])]
        self._join(fields[0], fields[4])
        return tuple(fields)

    def _join(self, observations, infos):
        if self._to_come:
            self.agents.append(agent := self._to_come.pop(0))
            seed = self._seed and self._seed + agent
            observations[agent], infos[agent] = self._own[agent].reset(seed=seed)


def actors_of(factory, count=3, mode="inline", autoreset=None, timeout=60, **kwargs):
    config = asyncrl.load_config({"env": {"factory": factory, "mode": mode, "timeout": timeout}})
    config.env.kwargs = kwargs
    if autoreset:
        config.env.vector = 3
        config.make_actor_env = lambda: SyncVectorEnv(
            [config.make_env] * 3, copy=False, autoreset_mode=autoreset
        )
    tally = Tally()
    return [asyncrl.Actor(number, config, tally) for number in range(count)], tally


def random_turn(ready, recorder, rng):
    recorder.see(ready)
    actions = rng.integers(5, size=len(ready.seats))
    recorder.note({"action": actions, "first": ready.first, "twice": ready.info["twice"]})
    return actions


def assert_follows_the_ledger(steps, longest):
    episodes = steps.observations["episode"][:, 0].astype(int)
    times = steps.observations["time"]
    is_over = times + 1 == length_of(episodes)
    np.testing.assert_equal(steps.rewards, 10 * (times + 1) + steps.notes["action"])
    np.testing.assert_equal(steps.terminated, is_over & (episodes % 2 == 0))
    np.testing.assert_equal(steps.truncated, is_over & (episodes % 2 == 1))
    np.testing.assert_equal(steps.masks, mask_at(episodes[:, None], times[:, None]))
    np.testing.assert_equal(steps.notes["first"], times == 0)
    np.testing.assert_equal(steps.notes["twice"], 2 * times)
    np.testing.assert_equal(steps.info["twice"], 2 * (times + 1))
    assert 0 < steps.lengths.min() <= steps.lengths.max() <= longest
    for number, rows in enumerate(np.split(np.arange(len(times)), steps.lengths.cumsum()[:-1])):
        episode, after = episodes[rows[0]], times[rows[0]] + len(rows)
        assert set(episodes[rows]) == {episode} == {steps.last_observations["episode"][number, 0]}
        assert times[rows].tolist() == list(range(after - len(rows), after))
        assert steps.last_observations["time"][number] == after
        if not steps.terminated[rows[-1]]:
            np.testing.assert_equal(steps.last_masks[number], mask_at(episode, after))


KINDS = {
    "inline": {"factory": Ledger},
    "mask method": {"factory": Ledger, "masks": "method"},
    "threads": {"factory": Ledger, "mode": "thread", "pause": 0.002, "masks": "method"},
    "processes": {"factory": Ledger, "mode": "process", "pause": 0.002},
    "async": {"factory": Awaited},
    "pettingzoo": {"factory": Ledgers},
    "pettingzoo in threads": {"factory": Ledgers, "mode": "thread", "pause": 0.001},
    **{mode.value: {"factory": Ledger, "autoreset": mode} for mode in AutoresetMode},
    "vectors in threads": {
        "factory": Ledger,
        "autoreset": AutoresetMode.DISABLED,
        "mode": "thread",
        "masks": "method",
    },
}


@pytest.mark.parametrize("fails_in", [0, 9])
@pytest.mark.parametrize("kind", KINDS)
async def test_every_step_is_recorded_once_as_its_environment_made_it(kind, fails_in, monkeypatch):
    monkeypatch.setattr("asyncrl.rollout.environment.TRIES", 99)
    actors, tally = actors_of(**KINDS[kind], fails_in=fails_in)
    rng, recorders, recorded = np.random.default_rng(0), {}, 0
    team_of = (lambda agent: f"team {agent % 2}") if "pettingzoo" in kind else None

    def take(recorder):
        steps = recorder.take(longest=4)
        assert_follows_the_ledger(steps, longest=4)
        return len(steps.rewards)

    async with asyncrl.Seats(actors, team_of=team_of, info=["twice"]) as seats:
        async for ready in seats:
            assert len(set(ready.seats)) == len(ready.seats) > 0
            assert ready.seats.max() < seats.count <= 9
            recorder = recorders.setdefault(ready.team, asyncrl.Recorder())
            seats.act(random_turn(ready, recorder, rng))
            if recorder.steps and rng.random() < 0.2:
                recorded += take(recorder)
            if recorded > 300 and (tally.env_errors or not fails_in):
                break
    await asyncio.gather(*(actor.env.close() for actor in actors))
    recorded += sum(take(recorder) for recorder in recorders.values() if recorder.steps)
    assert 0 <= tally.steps - recorded <= seats.count * (1 + tally.env_errors)
    assert bool(tally.env_errors) == bool(fails_in)


@pytest.mark.parametrize("factory", [Ledger, Ledgers])
async def test_with_once_each_environment_plays_one_episode_to_its_last_step(factory):
    actors, tally = actors_of(factory)
    rng, recorder = np.random.default_rng(0), asyncrl.Recorder()
    async with asyncrl.Seats(actors, info=["twice"], once=True) as seats:
        async for ready in seats:
            seats.act(random_turn(ready, recorder, rng))
    steps = recorder.take()
    assert_follows_the_ledger(steps, longest=7)
    assert (len(steps.rewards), len(tally.returns)) == (tally.steps, 3)


class OneIsSlow(Ledger):
    made = itertools.count()

    def __init__(self, seconds):
        super().__init__()
        self._seconds = seconds if next(self.made) % 3 == 0 else 0

    def step(self, action):
        time.sleep(self._seconds)
        return super().step(action)


async def test_a_hung_environment_holds_no_other_up_and_is_remade(caplog):
    actors, tally = actors_of(OneIsSlow, mode="thread", seconds=2, timeout=0.3)
    async with asyncrl.Seats(actors) as seats:
        async for ready in seats:
            seats.act(np.zeros(len(ready.seats), int))
            if tally.env_errors:
                break
    await asyncio.gather(*(actor.env.close() for actor in actors))
    assert tally.steps > 10
    assert "over env.timeout, 0.3 s" in caplog.text


async def test_an_environment_that_always_fails_ends_the_block():
    class Broken(Ledger):
        def step(self, action):
            raise OSError("no licence")

    with pytest.raises(RuntimeError, match=r"5 times in a row: OSError: no licence"):
        async with asyncrl.Seats(actors_of(Broken)[0]) as seats:
            async for ready in seats:
                seats.act(np.zeros(len(ready.seats), int))


class Scout:
    """The scout leaves after one step of four, and is paid 1 and 2 at the next two."""

    possible_agents = ("scout", "guard")
    observation_space = action_space = staticmethod(lambda agent: ACTIONS)

    def __init__(self, length):
        self._length = length

    def reset(self, seed=None, options=None):
        self.agents, self._time = ["scout", "guard"], 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self._time += 1
        self.agents = ["guard"] if self._time < self._length else []
        rewards = {"scout": {2: 1, 3: 2}.get(self._time, 0)}
        return dict.fromkeys(actions, 0), rewards, {}, {}, {}


@pytest.mark.parametrize("length", [3, 20, 1500])
async def test_a_reward_after_an_agent_has_left_goes_to_its_last_step(length):
    actors, tally = actors_of(Scout, count=1, length=length)
    paid = []
    async with asyncrl.Seats(actors, team_of=str) as seats:
        async for ready in seats:
            seats.act(np.zeros(len(ready.seats), int))
            if ready.team == "scout":
                paid += ready.completed.rewards.tolist()
            if len(paid) == 4:
                break
    assert paid == [3, 3, 3, 3]
    assert tally.metrics.take_means() == {"return_scout": 3, "return_guard": 0}


class Couriers:
    """An endless game. A new agent comes at each step, and some are paid after they have left."""

    possible_agents = ()
    observation_space = action_space = staticmethod(lambda agent: ACTIONS)

    def __init__(self, delays):
        self._due = {agent + 1 + delay: agent for agent, delay in delays()}

    def reset(self, seed=None, options=None):
        self.agents = [0]
        return {0: 0}, {}

    def step(self, actions):
        time = self.agents[0] + 1
        self.agents = [time]
        rewards = {self._due[time]: 1} if time in self._due else {}
        return {time: 0}, rewards, {}, {}, {}


async def rewards_of_couriers(delays, turns, **env):
    actors, _ = actors_of(lambda: Couriers(delays.items), count=1)
    vars(environment_of(actors[0]).config.env).update(env)
    rewards = []
    async with asyncrl.Seats(actors) as seats:
        for _ in range(turns):
            rewards += (await anext(seats)).completed.rewards.tolist()
            seats.act([0])
    assert seats.agents == 1
    assert seats.count <= max(66, turns - len(rewards) + 1)
    return rewards


@pytest.mark.parametrize(
    ("delays", "env", "hold"),
    [
        ({}, {}, 0),
        ({0: 60}, {}, 240),
        ({200: 3, 1500: 12}, {}, 48),
        ({1500: 30}, {"late_reward_steps": 30}, 30),
        ({0: 1100}, {"late_reward_steps": 1100}, 1100),
    ],
)
async def test_an_endless_game_learns_late_rewards_and_holds_no_longer_than_it_must(
    delays, env, hold
):
    rewards = await rewards_of_couriers(delays, 2001, **env)
    assert len(rewards) == 2000 - hold
    assert np.flatnonzero(rewards).tolist() == list(delays)


@pytest.mark.parametrize(
    ("delays", "env", "error"),
    [
        ({0: 70}, {}, "agent 0 at step 70 after .*env.late_reward_steps.* try 280"),
        ({1500: 1}, {}, "agent 1500 at step 1 "),
        ({200: 3, 1500: 13}, {}, "at step 13 "),
        ({0: 31}, {"late_reward_steps": 30}, "at step 31 "),
        ({0: 4200}, {"late_reward_steps": 5000}, "paid 0, which is neither among"),
    ],
)
async def test_a_reward_that_cannot_be_learned_is_refused(delays, env, error):
    with pytest.raises(asyncrl.ConfigError, match=error):
        await rewards_of_couriers(delays, 5000, **env)


async def test_the_oldest_leaver_is_paid_in_the_step_that_forgets_it():
    rewards = await rewards_of_couriers({0: 4096}, 4200, late_reward_steps=4096)
    assert np.flatnonzero(rewards).tolist() == [0]


class Respawner(Scout):
    """An endless game. The scout plays one step in four, and is paid once, as it comes back."""

    def step(self, actions):
        self._time += 1
        self.agents = ["guard"] if self._time % 4 else ["guard", "scout"]
        return dict.fromkeys(self.agents, 0), {"scout": self._time == self._length}, {}, {}, {}


async def test_a_rare_reward_as_an_agent_comes_back_goes_to_its_last_step():
    paid = []
    async with asyncrl.Seats(actors_of(Respawner, count=1, length=1200)[0], team_of=str) as seats:
        while len(paid) < 310:
            ready = await anext(seats)
            seats.act(np.zeros(len(ready.seats), int))
            paid += ready.completed.rewards.tolist() if ready.team == "scout" else []
    assert (np.flatnonzero(paid).tolist(), seats.count) == ([299], 2)


class Passers:
    """An endless game, in which a new agent takes the place of the last at each step."""

    possible_agents = ()
    observation_space = action_space = staticmethod(lambda agent: ACTIONS)

    def __init__(self, names):
        self._names = names

    def reset(self, seed=None, options=None):
        self.agents = [Name()]
        self._names().add(self.agents[0])
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        return self.reset()[0], dict.fromkeys(actions, 1), {}, {}, {}


class Name:
    pass


async def test_an_endless_game_forgets_the_agents_that_left_long_ago():
    names = weakref.WeakSet()
    actors, _ = actors_of(lambda: Passers(lambda: names), count=1)
    async with asyncrl.Seats(actors) as seats:
        for _ in range(10_000):
            await anext(seats)
            seats.act([0])
        assert len(names) < 5000


class Mixed(Scout):
    def observation_space(self, agent):
        return spaces.Discrete(3 if agent == "scout" else 4)


async def test_agents_that_one_network_cannot_read_are_refused_as_one_team():
    actors, _ = actors_of(Mixed, count=1, length=3)
    with pytest.raises(
        asyncrl.ConfigError, match=r"'guard' observes Discrete\(4\), and the others"
    ):
        async with asyncrl.Seats(actors) as seats:
            await anext(seats)


@pytest.mark.parametrize("vector", [None, 2])
@pytest.mark.parametrize("mode", ["inline", "thread"])
async def test_a_factory_that_gives_one_object_twice_is_named(mode, vector):
    env = Ledger()
    actors, _ = actors_of(lambda: gymnasium.Wrapper(env), count=1 if vector else 2, mode=mode)
    for actor in actors:
        actor._environment.config.env.vector = vector
    with pytest.raises(asyncrl.ConfigError, match=r"env\.factory gave the same Ledger twice"):
        for actor in actors:
            await actor.env.reset()


async def test_one_object_may_be_given_again_once_it_has_been_closed():
    env = Ledger()
    for actor in actors_of(lambda: env)[0]:
        assert (await actor.env.reset())[0]["time"] == 0
        await actor.env.close()


async def test_a_turn_without_its_actions_or_with_too_few_is_refused():
    async with asyncrl.Seats(actors_of(Ledger)[0]) as seats:
        ready = await anext(seats)
        with pytest.raises(RuntimeError, match=r"call seats\.act"):
            await anext(seats)
        with pytest.raises(ValueError, match="3 seats are ready, and got 2 actions"):
            seats.act([0, 0])
        seats.act([0, 0, 0])
        assert len((await anext(seats)).completed.seats) == 3
    recorder = asyncrl.Recorder()
    recorder.see(ready)
    with pytest.raises(ValueError, match=r"3 seats were ready, and a note has shape \(2,\)"):
        recorder.note(np.zeros(2))


class Echo(gymnasium.Env):
    """Shows its last action, and then spoils it. Its episodes take one or two steps."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = self.np_random.integers(1, 3)
        return self.observation_space.sample(), {}

    def step(self, action):
        shown, self._left = copy.deepcopy(action), self._left - 1
        if isinstance(action, np.ndarray):
            action -= 1
        return shown, 0.0, not self._left, False, {}


@pytest.mark.parametrize("autoreset", [None, *AutoresetMode])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (2,)),
        spaces.Box(0, 1, ()),
        spaces.Tuple([ACTIONS, ACTIONS, ACTIONS]),
        spaces.Dict(kind=ACTIONS, size=spaces.Box(0, 1, (2,))),
    ],
)
async def test_each_seat_gets_its_own_action_and_cannot_change_the_agents(space, autoreset):
    actors, _ = actors_of(Echo, count=2, autoreset=autoreset, space=space)
    recorder = asyncrl.Recorder()
    async with asyncrl.Seats(actors) as seats:
        for _ in range(10):
            recorder.see(ready := await anext(seats))
            actions = [space.sample() for _ in ready.seats]
            batch = concatenate(space, actions, create_empty_array(space, len(actions)))
            recorder.note(batch)
            seats.act(batch if isinstance(space, spaces.Box) else actions)
    steps = recorder.take(longest=1)
    np.testing.assert_equal(steps.last_observations, steps.notes)


async def test_a_list_in_place_of_a_number_fails_the_environment():
    class Wrong(Ledger):
        def _show(self):
            return {"episode": np.zeros(1, np.float32), "time": (1, 2)}, {}

    with pytest.raises(RuntimeError, match=r"has shape \(2,\), but its space declares \(\)"):
        async with asyncrl.Seats(actors_of(Wrong)[0]) as seats:
            await anext(seats)
