"""A SimPy workshop, in which ppo picks the next job whenever a machine is free.

Jobs arrive over time. A machine needs a set-up before a job of another family than its last, and a
late job costs its weight for each minute. Train with `asyncrl train examples/dispatching.toml`.
"""

import numpy as np
import simpy
from gymnasium import spaces

import asyncrl

JOBS, MACHINES, FAMILIES, SETUP = 60, 3, 5, 6.0
JOB_FEATURES = "work", "setup", "slack", "weight", "family_waiting", "family_machines"


def simulate(decide, rng):
    arrival = rng.exponential(2.5, JOBS).cumsum()
    work = rng.uniform(2, 10, JOBS)
    due = arrival + work + rng.uniform(5, 40, JOBS)
    weight = rng.integers(1, 6, JOBS)
    family = rng.integers(FAMILIES, size=JOBS)
    finish = np.full(JOBS, np.inf)
    set_up_for = rng.integers(FAMILIES, size=MACHINES)

    clock = simpy.Environment()
    queue, jobs_waiting = [], simpy.Container(clock)
    last_decision = 0.0

    def cost_until(time):
        return weight @ (np.minimum(finish, time) - due).clip(min=0)

    def reward():
        return cost_until(last_decision) - cost_until(clock.now)

    def observe(machine):
        kinds = family[queue]
        features = (
            work[queue],
            SETUP * (kinds != set_up_for[machine]),
            due[queue] - work[queue] - clock.now,
            weight[queue],
            np.bincount(kinds, weight[queue])[kinds],
            np.bincount(set_up_for, minlength=FAMILIES)[kinds],
        )
        return {
            "jobs": np.float32(features).T,
            "to_come": np.float32([np.sum(arrival > clock.now)]),
        }

    def arrive():
        for job, gap in enumerate(np.diff(arrival, prepend=0)):
            yield clock.timeout(gap)
            queue.append(job)
            jobs_waiting.put(1)

    def run(machine):
        nonlocal last_decision
        while True:
            yield jobs_waiting.get(1)
            job = queue.pop(decide(observe(machine), reward(), minutes=clock.now - last_decision))
            last_decision = clock.now
            minutes = work[job] + SETUP * (family[job] != set_up_for[machine])
            finish[job], set_up_for[machine] = clock.now + minutes, family[job]
            yield clock.timeout(minutes)

    clock.process(arrive())
    for machine in range(MACHINES):
        clock.process(run(machine))
    clock.run()
    return reward()


def workshop():
    jobs = spaces.Sequence(spaces.Box(-np.inf, np.inf, (len(JOB_FEATURES),)), stack=True)
    observations = spaces.Dict(jobs=jobs, to_come=spaces.Box(0, JOBS, (1,)))
    return asyncrl.CallbackEnv(simulate, observations, spaces.Discrete(JOBS))
