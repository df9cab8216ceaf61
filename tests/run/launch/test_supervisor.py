"""What starts and what restarts, with a launcher whose roles the test plays by hand."""

import asyncio
import signal

import pytest
from fakes import running, until

import asyncrl
from asyncrl.monitoring.records import Summary
from asyncrl.run.launch.launcher import Launched, Watcher
from asyncrl.run.launch.supervisor import Backoff, Roster, supervise
from asyncrl.run.roles.records import (
    Event,
    Failed,
    Finished,
    Listening,
    Measured,
    ServerRole,
    Serving,
    from_line,
    to_line,
)

SUMMARY = Summary(1, 1, 1.0, 1.0, None, 0, 0, 0, "env_steps")


class Puppet(Launched):
    def __init__(self, role):
        super().__init__(role.name, Watcher())
        self.role, self.told = role, None

    def request_stop(self, cause):
        self.told = cause
        if self.name != "server":
            self.exit(0)

    def kill(self):
        self.exit(-signal.SIGKILL)

    def exit(self, status, *events):
        if not self.exited.is_set():
            for event in events:
                self.hear(event)
            self.status = status
            self.exited.set()


class Stage:
    def __init__(self, **plan):
        self.started = []
        self.stop = asyncio.get_running_loop().create_future()
        self.plan = Roster(
            server=ServerRole(Listening()), learner=True, workers={"play": 1}, **plan
        )

    def launch(self, role):
        self.started.append(Puppet(role))
        return self.started[-1]

    def run(self):
        return supervise(self.plan, self.launch, self.stop)

    async def role(self, name, start=1):
        def find():
            return [one for one in self.started if one.name == name][start - 1 :]

        return (await until(find))[0]


async def test_workers_wait_for_each_address_and_start_again_for_a_new_replica():
    stage = Stage(replicas=1)
    async with running(stage.run()):
        (await stage.role("server")).hear(Serving("primary"))
        replica = await stage.role("replica 0")
        assert "worker 0" not in [one.name for one in stage.started]
        replica.hear(Serving("first"))
        assert (await stage.role("worker 0")).role.servers == ["primary", "first"]
        replica.kill()
        (await stage.role("replica 0", 2)).hear(Serving("second"))
        assert (await stage.role("worker 0", 2)).role.servers == ["primary", "second"]
    assert all(one.exited.is_set() for one in stage.started)


async def test_a_killed_learner_has_the_server_save_the_run_before_the_error():
    stage = Stage(address="known")
    run = asyncio.create_task(stage.run())
    server, learner = await stage.role("server"), await stage.role("learner")
    server.hear(Serving("known"))
    learner.kill()
    assert await until(lambda: server.told) == "failure"
    assert not (await stage.role("worker 0")).exited.is_set()
    server.exit(0, Finished(SUMMARY))
    with pytest.raises(asyncrl.RunError, match="learner was killed by SIGKILL"):
        await run


async def test_where_machines_get_lost_a_killed_learner_and_server_start_again():
    stage = Stage(address="known", may_lose_machines=True)
    run = asyncio.create_task(stage.run())
    (await stage.role("learner")).kill()
    await stage.role("learner", 2)
    (await stage.role("server")).kill()
    await stage.role("worker 0", 2)
    (await stage.role("server", 2)).exit(0, Finished(SUMMARY))
    assert await run == SUMMARY


async def test_a_worker_that_fails_as_the_server_closes_does_not_fail_a_finished_run():
    stage = Stage(address="known")
    run = asyncio.create_task(stage.run())
    server, worker = await stage.role("server"), await stage.role("worker 0")
    server.hear(Finished(SUMMARY))
    worker.exit(1, Failed("the server has shut down", is_unreachable=True))
    await until(lambda: worker.told)  # The supervisor has seen it.
    server.exit(0)
    assert await run == SUMMARY


@pytest.mark.parametrize(("failed", "restarts"), [(True, 2), (False, 8)])
def test_a_role_that_keeps_dying_is_given_up_unless_it_lived_long(failed, restarts):
    backoff = Backoff()
    pauses = [backoff.pause_after(1, failed) for _ in range(restarts)]
    assert pauses == sorted(set(pauses))
    assert backoff.pause_after(1, failed) is None
    assert backoff.pause_after(31, failed) == pauses[0]


@pytest.mark.parametrize(
    "event",
    [Failed("a file named \udcff\n"), Measured({"loss": float("inf"), "n": 1}), Finished(SUMMARY)],
    ids=["text", "line", "summary"],
)
def test_an_event_crosses_a_pipe_as_one_line(event):
    (line,) = to_line(event).encode().splitlines()
    assert from_line(line, Event) == event
