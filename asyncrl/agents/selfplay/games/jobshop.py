"""Job-shop scheduling as a game of one player.

Each job visits every machine once, in an order of its own, and a machine does one operation at a
time. The score is minus the makespan, the time at which the last job ends.

The moves are those of Giffler and Thompson. Of the jobs' next operations, one could end first. The
player gives its machine to one of the jobs that could start there before then. Some shortest
schedule can always be made in this way.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LONGEST_OPERATION = 99


class Shop(NamedTuple):
    """One instance."""

    routes: list[list[int]]
    """For each job, its machines in turn."""
    times: list[list[int]]
    """For each job, how long each of its operations takes."""
    grid: NDArray[np.float32]
    """An observation, with the parts that never change filled in."""

    @classmethod
    def of(cls, routes: NDArray[np.int64], times: NDArray[np.int64]) -> "Shop":
        grid = np.zeros((*routes.shape, 6), np.float32)
        turns = routes.argsort(1)
        grid[:, :, 0] = np.take_along_axis(times, turns, 1)
        grid[:, :, 1] = np.take_along_axis(times.cumsum(1) - times, turns, 1)
        return cls(routes.tolist(), times.tolist(), grid)


class Schedule(NamedTuple):
    shop: Shop
    placed: tuple[int, ...]
    """How many of each job's operations are scheduled."""
    job_free: tuple[int, ...]
    machine_free: tuple[int, ...]
    contenders: tuple[int, ...] = ()
    """The jobs between which the player chooses."""

    @classmethod
    def empty(cls, shop: Shop) -> "Schedule":
        jobs = len(shop.routes)
        machines = len(shop.routes[0])
        return cls(shop, (0,) * jobs, (0,) * jobs, (0,) * machines)

    def waiting(self) -> list[tuple[int, int, int, int]]:
        """Each unfinished job's next operation: its earliest end and start, job and machine."""
        operations = []
        for job, turn in enumerate(self.placed):
            if turn < len(self.machine_free):
                machine = self.shop.routes[job][turn]
                start = max(self.job_free[job], self.machine_free[machine])
                operations.append((start + self.shop.times[job][turn], start, job, machine))
        return operations

    def place(self, job: int) -> "Schedule":
        """The job's next operation, as early as it can go."""
        placed, job_free, machine_free = map(list, (self.placed, self.job_free, self.machine_free))
        machine, time = self.shop.routes[job][placed[job]], self.shop.times[job][placed[job]]
        job_free[job] = machine_free[machine] = max(job_free[job], machine_free[machine]) + time
        placed[job] += 1
        return Schedule(self.shop, tuple(placed), tuple(job_free), tuple(machine_free))

    def at_next_choice(self) -> "Schedule":
        """Schedule operations until a machine is contested, and the player has a choice."""
        schedule = self
        while waiting := schedule.waiting():
            first_end, _, _, wanted = min(waiting)
            jobs = [job for _, start, job, on in waiting if on == wanted and start < first_end]
            if len(jobs) > 1:
                return Schedule(*schedule[:4], tuple(jobs))
            schedule = schedule.place(jobs[0])
        return schedule


class JobShop:
    players = 1
    cost = "makespan"

    def __init__(self, jobs: int, machines: int) -> None:
        self.jobs = self.moves = jobs
        self.machines = machines

    def start(self, rng: np.random.Generator) -> Schedule:
        """A random instance in Taillard's manner: random routes, and times from 1 to 99."""
        routes = rng.permuted(np.tile(np.arange(self.machines), (self.jobs, 1)), axis=1)
        times = rng.integers(1, LONGEST_OPERATION, routes.shape, endpoint=True)
        schedule = Schedule.empty(Shop.of(routes, times)).at_next_choice()
        return schedule if schedule.contenders else self.start(rng)

    def legal(self, schedule: Schedule) -> list[bool]:
        return [job in schedule.contenders for job in range(self.jobs)]

    def play(self, schedule: Schedule, move: int) -> Schedule:
        return schedule.place(move).at_next_choice()

    def outcome(self, schedule: Schedule) -> float | None:
        return None if schedule.contenders else -max(schedule.job_free)

    def observe(self, schedule: Schedule) -> NDArray[np.float32]:
        """An array of (jobs, machines, 6).

        Each operation has its time, its job's work before it, its job's scheduled work, when its
        job is free, when its machine is free, and whether its job is a contender.
        """
        shop = schedule.shop
        grid = schedule.shop.grid.copy()
        work_placed = [sum(times[:n]) for times, n in zip(shop.times, schedule.placed, strict=True)]
        by_channel = grid.T
        by_channel[2], by_channel[3] = work_placed, schedule.job_free
        grid[:, :, 4] = schedule.machine_free
        by_channel[5] = self.legal(schedule)
        return grid

    def show(self, schedule: Schedule) -> str:
        lines, shop = [], schedule.shop
        for job, turn in enumerate(schedule.placed):
            left = zip(shop.routes[job][turn:], shop.times[job][turn:], strict=True)
            needs = ", ".join(f"machine {machine} for {time}" for machine, time in left)
            lines.append(f"job {job}, free at {schedule.job_free[job]}: {needs or 'done'}")
        return "\n".join([*lines, f"The machines are free at {list(schedule.machine_free)}."])

    def name_of_move(self, schedule: Schedule, move: int) -> str:
        return f"job {move}"

    def baselines(self, start: Schedule) -> dict[str, float]:
        """Shortest processing time first, and most work remaining first."""
        return {
            "spt_makespan": dispatched(start.shop, lambda times_left: times_left[0]),
            "mwkr_makespan": dispatched(start.shop, lambda times_left: -sum(times_left)),
        }


def dispatched(shop: Shop, rank: Callable[[list[int]], int]) -> int:
    """The makespan if no machine idles while a job waits for it. The lowest rank goes first."""
    schedule = Schedule.empty(shop)
    while waiting := schedule.waiting():
        _, _, job = min(
            (start, rank(shop.times[job][schedule.placed[job] :]), job)
            for _, start, job, _ in waiting
        )
        schedule = schedule.place(job)
    return max(schedule.job_free)
