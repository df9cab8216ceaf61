"""Takes a Ray cluster through one of two stories, which its first argument names.

Run it in a network namespace of its own: Ray probes a public address to find its own. The GPUs are
only numbers that Ray counts.
"""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import ray
from commands import Command, metrics, run, sets
from ray.cluster_utils import Cluster
from ray.util.placement_group import PlacementGroup

import asyncrl
from asyncrl.run.launch.ray_room import Room

INSTALLED = [sys.executable, "-P", "-m", "asyncrl"]  # Like `asyncrl`, it has no "." on its path.
SMALL = {"object_store_memory": 80 << 20, "num_cpus": 5}


@ray.remote(num_cpus=3)
class OtherJob:
    def started(self):
        pass


@ray.remote
def cards():
    return ray.get_gpu_ids()


def process_named(name, cluster_session):
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            line = (folder / "cmdline").read_text().split("\0")
            ours = os.getsid(int(folder.name)) == cluster_session
        except OSError:
            continue
        if ours and "asyncrl.run.roles.child" in line and name in line:
            return int(folder.name)
    return None


def grows(train, folder):
    lines = len(metrics(folder))
    train.until(lambda: len({line["updates"] for line in metrics(folder)[lines:]}) > 2, 120)


def demands():
    groups = ray.util.placement_group_table().values()
    return [list(group["bundles"].values()) for group in groups if group["state"] == "PENDING"]


def refuses_shares_that_only_fit_in_sum(training, where):
    shares = sets(ray__server_gpus=0.6, ray__learner_gpus=0.6, ray__worker_gpus=0.6)
    error = run(*training, *shares, status=2, **where).err
    assert "the run does not fit" in error, error
    assert "It needs 3 CPU and 1.8 GPU" in error, error
    assert "this node with 5 CPU and 2 GPU" in error, error


def gives_up_on_room_that_is_held(training, where):
    error = run(*training, *sets(ray__wait_seconds=0.5), status=2, **where).err
    assert "does not fit the Ray cluster after 0.5 s" in error, error
    assert "At the start, 2 CPU and 2 GPU were free" in error, error


def reserved(overrides):
    room = Room(asyncrl.load_config("cartpole", overrides))
    asyncio.run(room.reserve())
    return room


def free_cpus_become(count):
    deadline = time.monotonic() + 30
    while ray.available_resources().get("CPU", 0) != count:
        assert time.monotonic() < deadline, ray.available_resources()
        time.sleep(0.05)


def release_all():
    for group in ray.util.placement_group_table():
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))
    free_cpus_become(5)


def gives_each_learner_a_card():
    room = reserved({"learner.processes": 2, "ray.cpus": 0})
    names = "learner 0", "learner 1", "worker 0 of play"
    first, second, none = ray.get([cards.options(**room.options(name)).remote() for name in names])
    assert (len({*first, *second}), none) == (2, [])
    release_all()


def keeps_the_servers_node_for_it_and_replaces_what_has_room(cluster):
    second = cluster.add_node(**SMALL | {"num_cpus": 4}, num_gpus=2)
    reserved({"ray.server_gpus": 1, "ray.learner_gpus": 2, "rollout.workers": 4})
    free_cpus_become(3)
    cluster.remove_node(second)
    free_cpus_become(0)  # The lost workers have room, although the learner has none.
    release_all()


def one_learner(cluster, folder, where):
    """Refusals, a wait for a new node, and the loss of that node and of the server."""
    training = "train", "toy.toml", "--out", folder, "--ray-address", cluster.address
    refuses_shares_that_only_fit_in_sum(training, where)

    ray.init(cluster.address)
    gives_each_learner_a_card()
    keeps_the_servers_node_for_it_and_replaces_what_has_room(cluster)
    other_job = OtherJob.remote()
    ray.get(other_job.started.remote())
    gives_up_on_room_that_is_held(training, where)
    assert not (folder / "config.toml").exists()

    options = sets(stop__env_steps="none", rollout__workers=2, ray__replicas=1)
    options += sets(checkpoint__every_seconds=0.5, server__session_timeout=5)
    with Command(*training, *options, *sets(ray__wait_seconds="inf"), **where) as train:
        (demand,) = train.until(demands)  # An autoscaler would read this, and add a node.
        assert sum(bundle["CPU"] for bundle in demand) == 5
        assert not process_named("server", os.getsid(0))
        second = cluster.add_node(**SMALL, num_gpus=1)
        grows(train, folder)
        assert not demands()
        assert '"secret": true' in (folder / "server.json").read_text()
        ray.kill(other_job)
        cluster.remove_node(second, allow_graceful=False)
        train.until(lambda: "restarting name=" in train.read())
        grows(train, folder)
        os.kill(process_named("server", os.getsid(0)), signal.SIGKILL)
        train.until(lambda: "restarting the run" in train.read())
        grows(train, folder)
        train.process.terminate()
        train.ends_with(130)
    print(train.err)


def two_learners(cluster, folder, where):
    """They start on two nodes, and one of those is lost."""
    second = cluster.add_node(**SMALL)
    ray.init(cluster.address)
    training = "train", "pole.toml", "--out", folder, "--ray-address", cluster.address
    options = sets(learner__processes=2, ray__server_gpus=0, ray__learner_gpus=0)
    with Command(*training, *options, **where) as train:
        train.until(lambda: any(line["updates"] for line in metrics(folder)), 120)
        ranks = [psutil.Process(process_named(f"learner {n}", os.getsid(0))) for n in (0, 1)]
        assert len({rank.parent().ppid() for rank in ranks}) == 2  # the raylets of their hosts
        cluster.remove_node(second, allow_graceful=False)
        train.until(lambda: "restarting name='learner" in train.read())
        grows(train, folder)
        train.ends_with(0, 200)
    print(train.err)


def main(story, root):
    # Only the command sees the user's files in project/. The nodes see what is under the mount.
    mount = f'mount --bind {root}/code {root}/project && cd {root}/project && exec "$@"'
    where = {"program": ["unshare", "--mount", "sh", "-c", mount, "sh", *INSTALLED]}
    cluster = Cluster(True, head_node_args=SMALL | {"num_gpus": 2, "include_dashboard": False})
    story(cluster, root / "run", where)
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    main(globals()[sys.argv[1]], Path(sys.argv[2]))
