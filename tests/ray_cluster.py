"""Trains on a Ray cluster of two nodes, and kills the second, then the server.

Run it in a network namespace of its own: Ray probes a public address to find its own.
"""

import os
import signal
import sys
from pathlib import Path

from commands import TOY, Command, metrics, sets
from ray.cluster_utils import Cluster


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


def main(folder):
    small = {"object_store_memory": 80 << 20, "num_cpus": 5}
    cluster = Cluster(True, head_node_args=small | {"include_dashboard": False})
    second = cluster.add_node(**small)
    options = sets(stop__env_steps="none", rollout__workers=2, ray__replicas=1)
    options += sets(checkpoint__every_seconds=0.5, server__session_timeout=5)
    with Command(
        "train", TOY, "--out", folder, "--ray-address", cluster.address, *options
    ) as train:
        grows(train, folder)
        assert '"secret": true' in (folder / "server.json").read_text()
        cluster.remove_node(second, allow_graceful=False)
        train.until(lambda: "restarting name=" in train.read())
        grows(train, folder)
        os.kill(process_named("server", os.getsid(0)), signal.SIGKILL)
        train.until(lambda: "restarting the run" in train.read())
        grows(train, folder)
        train.process.terminate()
        train.ends_with(130)
    cluster.shutdown()
    print(train.err)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
