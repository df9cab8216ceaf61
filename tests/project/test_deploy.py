"""The commands in deploy/, run as they are written, in a network namespace of their own."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from commands import TOY, Command, in_own_network, metrics, run, summary

DEPLOY = Path(__file__).parents[2] / "deploy"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def test_the_manifests_match_kubernetes_schema():
    manifests = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.31", strict=True)
    assert [one["kind"] for one in manifests] == [
        "PersistentVolumeClaim",
        "Service",
        "Job",
        "Deployment",
    ]


@pytest.mark.timeout(300)
def test_the_containers_commands_train_cartpole(tmp_path):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    *_, job, deployment = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    (server,), (worker,) = (
        one["spec"]["template"]["spec"]["containers"] for one in (job, deployment)
    )
    assert server["args"] == services["server"]["command"]
    health = services["server"]["healthcheck"]["test"][1:]
    assert "{port}{path}".format(**server["livenessProbe"]["httpGet"]) in health[-1]
    default = json.loads(re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])
    (tmp_path / "hosts").write_text("127.0.0.1 localhost server asyncrl\n")
    (tmp_path / "run").mkdir()  # The commands resume it, so this makes their run a short one.
    (tmp_path / "run/config.toml").write_text('env.id = "CartPole-v1"\nstop.seconds = 6')
    script = f"""set -e
        mount --bind hosts /etc/hosts
        asyncrl {shlex.join(server["args"])} & a=$!
        until {shlex.join(health)} 2>/dev/null; do kill -0 $a; sleep 0.5; done
        asyncrl {shlex.join(worker["args"])} & b=$!
        asyncrl {shlex.join(services["worker"]["command"])}
        wait $a; wait $b
        asyncrl {shlex.join(default)}
    """
    environment = {"PATH": PATH, "ASYNCRL_SECRET": "for this test"}
    program = in_own_network("unshare", "--mount", "sh", "-c", script)
    with Command(program=program, cwd=tmp_path, env=environment) as containers:
        containers.ends_with(0, 280)
    assert summary(tmp_path / "run")["version"] > 1


def test_the_slurm_script_resumes_after_it_is_stopped(tmp_path):
    for name, body in {"srun": 'shift; exec "$@"', "scontrol": 'echo "$@" > requeued'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    text = Path(TOY).read_text().replace("env_steps = 2000", "seconds = 3")
    (tmp_path / "toy.toml").write_text(f"import_paths = [{str(Path(TOY).parent)!r}]\n{text}")
    slurm = {"SLURM_CPUS_PER_TASK": "2", "SLURMD_NODENAME": "localhost", "SLURM_JOB_ID": "7"}
    options = {"cwd": tmp_path, "env": slurm | {"PATH": f"{tmp_path}:{PATH}"}}
    options["program"] = in_own_network(DEPLOY / "slurm.sh", "toy.toml", "run")
    folder, steps = tmp_path / "run", 0
    for number in (signal.SIGTERM, signal.SIGUSR1):
        with Command(**options) as job:
            job.until(lambda steps=steps: any(m["env_steps"] > steps for m in metrics(folder)))
            job.process.send_signal(number)
            job.ends_with(130)
        assert summary(folder)["env_steps"] > steps
        assert (tmp_path / "requeued").exists() == (number == signal.SIGUSR1)
        steps = summary(folder)["env_steps"]
    run(**options)
    assert summary(folder)["stopped_by"] == "seconds"
