"""Sample Factory's asynchronous PPO on the uneven simulators: `python uneven_factory.py SEED`.

A worker steps its environments one after another, so each gets its two as one environment with two
agents, which steps them in threads. On two cores, 32 workers are its fastest.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
from uneven import ENVIRONMENTS, SECONDS, SETTINGS, Uneven

WORKERS = 32
SETTLING_SECONDS = 5  # after its first update, since its workers start one by one


class Together(gymnasium.Env):
    is_multiagent, num_agents = True, ENVIRONMENTS // WORKERS

    def __init__(self, *_, **__):
        self._envs = [Uneven() for _ in range(self.num_agents)]
        self._threads = ThreadPoolExecutor(self.num_agents)
        self.observation_space = self._envs[0].observation_space
        self.action_space = self._envs[0].action_space

    def reset(self, **_):
        return tuple(map(list, zip(*(env.reset() for env in self._envs), strict=True)))

    def step(self, actions):
        outcomes = self._threads.map(_step_or_reset, self._envs, actions)
        return tuple(map(list, zip(*outcomes, strict=True)))


def _step_or_reset(env, action):
    observation, reward, terminated, truncated, info = env.step(int(action))
    if terminated or truncated:
        observation, _ = env.reset()
    return observation, reward, terminated, truncated, info


def main(seed, folder):
    from sample_factory.algo.runners.runner import AlgoObserver
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import make_runner

    batch, minibatch = SETTINGS["batch_size"], SETTINGS["minibatch_size"]
    options = {name: SETTINGS[name] for name in ("learning_rate", "gamma", "gae_lambda")}
    options |= {"env": "uneven", "seed": seed, "device": "cpu", "train_dir": folder}
    options |= {"num_workers": WORKERS, "num_envs_per_worker": 1, "worker_num_splits": 1}
    options |= {"rollout": batch // ENVIRONMENTS, "batch_size": minibatch, "reward_scale": 0.1}
    options |= {"num_batches_per_epoch": batch // minibatch, "num_epochs": SETTINGS["epochs"]}
    options |= {"recurrence": 1, "nonlinearity": "tanh", "exploration_loss_coeff": 0}
    options |= {"decorrelate_experience_max_seconds": 0}
    turned_off = "use_rnn actor_critic_share_weights normalize_input normalize_returns "
    turned_off += "decorrelate_envs_on_one_worker set_workers_cpu_affinity"
    words = [f"--{key}={value}" for key, value in options.items()]
    words += [f"--{key}=False" for key in turned_off.split()]
    words += ["--encoder_mlp_layers", "64", "64"]
    register_env("uneven", Together)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
    updates = []

    class Updates(AlgoObserver):
        def on_training_step(self, runner, training_iteration_since_resume):
            if runner.cfg.train_for_env_steps:
                updates.append(time.perf_counter())
            if updates[-1] - updates[0] > SETTLING_SECONDS + SECONDS:
                runner.cfg.train_for_env_steps = 0

    runner.register_observer(Updates())
    runner.init()
    runner.run()
    counted = [moment for moment in updates if moment >= updates[0] + SETTLING_SECONDS]
    rate = (len(counted) - 1) * batch / (counted[-1] - counted[0])
    print("\n" + json.dumps({"steps_per_second": rate, "seconds": updates[-1] - updates[0]}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]), folder)
