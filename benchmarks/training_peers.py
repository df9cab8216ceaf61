"""One training run of a peer: `python training_peers.py PEER TASK SEED`, which prints JSON.

Sample Factory and RLlib need other versions of NumPy and Gymnasium, so this file imports nothing
from asyncrl, and can run in their own environments.
"""

import collections
import json
import logging
import statistics
import sys
import tempfile
import time

import gymnasium
import numpy as np

TARGET, CARTPOLE_SECONDS, PONG_SECONDS = 475, 60, 40


class Watch:
    """Times from the first step until the last 100 training episodes average the target."""

    def __init__(self):
        self.recent, self.start, self.steps = collections.deque([0], 100), None, 0

    def is_over(self, returns, steps):
        self.start, self.steps = self.start or time.perf_counter(), steps
        self.recent.extend(returns)
        self.seconds = time.perf_counter() - self.start
        solved = (
            len(returns) and len(self.recent) == 100 and statistics.fmean(self.recent) >= TARGET
        )
        return solved or self.seconds > CARTPOLE_SECONDS

    def result(self):
        mean = statistics.fmean(self.recent)
        return {"seconds": self.seconds, "env_steps": self.steps, "mean_return": mean}


def stable_baselines3(task, seed):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    class Native(DummyVecEnv):
        """Gymnasium's native vector CartPole, reset on the spot as Stable-Baselines3 expects."""

        def __init__(self, count):
            super().__init__([lambda: gymnasium.make("CartPole-v1")] * count)
            self._env = gymnasium.make_vec("CartPole-v1", count, "vector_entry_point").unwrapped

        def reset(self):
            return self._env.reset(seed=seed)[0]

        def step_wait(self):
            env, infos = self._env, [{} for _ in range(self.num_envs)]
            observations, rewards, terminated, truncated, _ = env.step(self.actions)
            for i in np.flatnonzero(terminated | truncated):
                infos[i]["terminal_observation"] = observations[i].copy()
                infos[i]["TimeLimit.truncated"] = not terminated[i]
                observations[i] = env.state[:, i] = env.np_random.uniform(-0.05, 0.05, 4)
                env.steps[i], env.prev_done[i] = 0, False
            return observations, rewards, terminated | truncated, infos

    class Stop(BaseCallback):
        def _on_step(self):
            ended = [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
            return not watch.is_over(ended, self.num_timesteps)

    torch.set_num_threads(1)  # Faster than two, on a network this small.
    envs = VecMonitor(Native(32)) if task == "vector" else make_vec_env("CartPole-v1", 32, seed)
    tuned = {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "gamma": 0.98, "gae_lambda": 0.8}
    watch = Watch()
    PPO("MlpPolicy", envs, 3e-3, seed=seed, device="cpu", **tuned).learn(10**7, Stop())
    return watch.result()


def rllib(task, seed):
    import ray
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig

    torch.set_num_threads(1)
    ray.init(num_cpus=2, include_dashboard=False, logging_level=logging.ERROR)
    watch, ended = Watch(), []
    tuned = {"train_batch_size_per_learner": 1024, "minibatch_size": 512, "num_epochs": 4}
    tuned |= {"lr": 3e-3, "gamma": 0.98, "lambda_": 0.8, "use_kl_loss": False, "clip_param": 0.2}
    algorithm = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=32)
        .training(vf_clip_param=1e9, grad_clip=0.5, **tuned)
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
        .callbacks(
            on_episode_end=lambda episode, prev_episode_chunks=(), **_: ended.append(
                sum(chunk.get_return() for chunk in [episode, *(prev_episode_chunks or ())])
            )
        )
        .debugging(seed=seed)
        .build_algo()
    )
    steps = 0
    while not watch.is_over(ended, steps):
        ended.clear()
        steps = algorithm.train()["num_env_steps_sampled_lifetime"]
    ray.shutdown()
    return watch.result()


def make_for_sample_factory(name, cfg=None, env_config=None, render_mode=None):
    if name == "cartpole":
        return gymnasium.make("CartPole-v1")
    env = gymnasium.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0, obs_type="ram")
    env.observation_space = gymnasium.spaces.Box(0, 255, (210, 160, 3), np.uint8)
    env = gymnasium.wrappers.FrameStack(gymnasium.wrappers.AtariPreprocessing(env), 4)
    return gymnasium.wrappers.TransformObservation(env, np.asarray)


def sample_factory(task, seed):
    from sample_factory.algo.runners.runner import AlgoObserver
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import make_runner

    name, watch, trained = "pong" if task == "pong" else "cartpole", Watch(), []
    options = {"env": name, "seed": seed, "device": "cpu", "use_rnn": False, "train_dir": folder}
    if task == "pong":  # The pong config's batches and epochs, on the same network.
        options |= {"num_workers": 2, "num_envs_per_worker": 8, "rollout": 64, "batch_size": 256}
        options |= {"num_batches_per_epoch": 4, "num_epochs": 4, "normalize_input": False}
        options |= {"encoder_conv_architecture": "convnet_atari", "obs_scale": 255}
    else:
        options |= {"serial_mode": True, "async_rl": False, "num_workers": 1, "rollout": 32}
        options |= {"num_envs_per_worker": 32, "worker_num_splits": 1, "batched_sampling": True}
        options |= {"batch_size": 512, "num_batches_per_epoch": 2, "num_epochs": 4, "gamma": 0.98}
        options |= {"gae_lambda": 0.8, "learning_rate": 3e-3, "exploration_loss_coeff": 0}
        options |= {
            "nonlinearity": "tanh",
            "ppo_clip_ratio": 0.2,
            "actor_critic_share_weights": False,
        }
    words = [f"--{key}={value}" for key, value in options.items()]
    words += ["--encoder_mlp_layers", "64", "64"]
    register_env(name, make_for_sample_factory)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))

    def on_episode(runner, message, policy):
        returns = np.ravel(message["episodic"]["reward"])
        if (
            task != "pong"
            and not runner.stopped
            and watch.is_over(returns, runner.env_steps.get(0, 0))
        ):
            runner.cfg.train_for_env_steps, final[:] = 0, final or [watch.result()]

    class Steps(AlgoObserver):
        def on_training_step(self, runner, training_iteration_since_resume):
            trained.append(time.perf_counter())
            if task == "pong" and trained[-1] - trained[0] > PONG_SECONDS:
                runner.cfg.train_for_env_steps = 0

    final = []
    runner.register_episodic_stats_handler(on_episode)
    runner.register_observer(Steps())
    runner.init()
    runner.run()
    if task != "pong":
        return final[0]
    return {"steps_per_second": (len(trained) - 1) * 1024 / (trained[-1] - trained[0])}


if __name__ == "__main__":
    peer, task, seed = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        print("\n" + json.dumps(globals()[peer](task, int(seed))))
