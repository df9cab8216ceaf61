"""One training run of a peer: `python training_peers.py PEER TASK SEED SECONDS`, which prints JSON.

Without SECONDS, it trains until CartPole is solved. Each peer gets the task's networks, batches and
epochs, and one thread for torch unless the network is large enough to gain from more.

PufferLib and rlgym-learn ask for other versions of NumPy and torch than they need. Install them
with `pip install --no-deps --target FOLDER`, and put that folder on PYTHONPATH:

    pufferlib-core==3.0.23 rich-argparse nvidia-ml-py pyro-ppl pyro-api opt_einsum tqdm
    rlgym-learn==2.0.0 rlgym-learn-algos==0.4.2 rlgym rlgym-api
"""

import contextlib
import functools
import json
import multiprocessing
import sys
import tempfile

import numpy as np
from training_tasks import TASKS, RateWatch, SolvingWatch, Uneven, pong

READY_SHARE = 0.25  # of the uneven simulators, for which a peer that can act on a part waits
PUFFER_WORKERS = 16  # Its idle workers spin, so on two cores 8 and 32 are both slower.


def hand_written(task, seed, watch):
    import lock_step

    lock_step.train(task, seed, watch)


def stable_baselines3(task, seed, watch):
    import torch
    from stable_baselines3 import DQN, PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

    class Watching(BaseCallback):
        """It looks once for each collection of steps, after the update on the one before."""

        is_over = False
        returns = ()

        def _on_rollout_start(self):
            if self.num_timesteps >= settings.get("min_size", 0):
                self.is_over = watch.is_over(self.num_timesteps, self.returns)
            self.returns = []

        def _on_step(self):
            self.returns += [i["episode"]["r"] for i in self.locals["infos"] if "episode" in i]
            return not self.is_over

    settings, makers = task.settings, [task.make] * task.count
    if task.make is not pong:
        torch.set_num_threads(1)
    envs = SubprocVecEnv(makers, "fork") if task.make is Uneven else DummyVecEnv(makers)
    policy = "MultiInputPolicy" if hasattr(envs.observation_space, "spaces") else "MlpPolicy"
    policy = "CnnPolicy" if task.make is pong else policy
    if task is TASKS["dqn"]:
        kind = DQN
        options = {
            "batch_size": settings["batch_size"],
            "learning_starts": settings["min_size"],
            "train_freq": 1,
            "gradient_steps": task.count * settings["samples_per_insert"] // settings["batch_size"],
            "policy_kwargs": {"net_arch": settings["hidden"]},
        }
    else:
        kind = PPO
        options = {name: settings[name] for name in ("learning_rate", "gamma", "gae_lambda")}
        options["n_steps"] = settings["batch_size"] // task.count
        options |= {"batch_size": settings["minibatch_size"], "n_epochs": settings["epochs"]}
    if isinstance(watch, SolvingWatch):  # With these it solves CartPole soonest.
        envs = DummyVecEnv([task.make] * 32)
        options |= {"n_steps": 32, "n_epochs": 4, "learning_rate": 3e-3}
    kind(policy, VecMonitor(envs), seed=seed, device="cpu", **options).learn(10**9, Watching())
    envs.close()


def pufferlib(task, seed, watch):
    import torch
    from lock_step import network
    from pufferlib import emulation, pufferl, vector

    class ActorCritic(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = network(2), network(1)

        def forward_eval(self, observations, state=None):
            return self.actor(observations), self.critic(observations)

        forward = forward_eval

    def make(buf=None, seed=0):
        return emulation.GymnasiumPufferEnv(env=task.make(), buf=buf)

    torch.set_num_threads(1)
    settings = task.settings
    backend = {"backend": vector.Serial}
    if task.make is Uneven:
        backend = {
            "backend": vector.Multiprocessing,
            "num_workers": PUFFER_WORKERS,
            "overwork": True,
        }
        backend |= {"batch_size": int(READY_SHARE * task.count), "zero_copy": True}
    envs = vector.make(make, num_envs=task.count, **backend)

    config = {name: settings[name] for name in ("batch_size", "minibatch_size", "learning_rate")}
    config |= {name: settings[name] for name in ("gamma", "gae_lambda")}
    config |= {"update_epochs": settings["epochs"], "max_minibatch_size": settings["batch_size"]}
    config |= {"bptt_horizon": settings["batch_size"] // task.count, "total_timesteps": 10**9}
    config |= {"optimizer": "adam", "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_eps": 1e-5}
    config |= {"clip_coef": 0.2, "vf_coef": 0.5, "vf_clip_coef": 1e3, "max_grad_norm": 0.5}
    config |= {"ent_coef": settings["entropy_weight"], "prio_alpha": 0.0, "prio_beta0": 1.0}
    config |= {"vtrace_rho_clip": 1.0, "vtrace_c_clip": 1.0, "checkpoint_interval": 10**9}
    config |= {"env": "cartpole", "seed": seed, "device": "cpu", "precision": "float32"}
    config |= {"data_dir": ".", "compile_mode": "default", "torch_deterministic": True}
    config |= dict.fromkeys(("cpu_offload", "use_rnn", "anneal_lr", "compile"), False)
    config["compile_fullgraph"] = False

    pufferl.compute_puff_advantage = _advantages_in_numpy
    pufferl.PuffeRL.print_dashboard = lambda *_, **__: None
    trainer = pufferl.PuffeRL(config, envs, ActorCritic())
    while True:
        trainer.evaluate()
        trainer.train()
        if watch.is_over(trainer.global_step):
            break
    trainer.close()


def _advantages_in_numpy(values, rewards, dones, ratio, advantages, gamma, gae_lambda, *_):
    """PufferLib's own kernel needs a CUDA build of torch. Each tensor is (unrolls, steps)."""
    value, reward, result = values.numpy(), rewards.numpy(), advantages.numpy()
    discount = gamma * (1 - dones.numpy()[:, 1:])
    surprise = reward[:, 1:] + discount * value[:, 1:] - value[:, :-1]
    later = 0.0
    for step in range(surprise.shape[1] - 1, -1, -1):
        later = result[:, step] = surprise[:, step] + gae_lambda * discount[:, step] * later
    return advantages


class _ForRlgym:
    """A Gymnasium environment as one of rlgym's, with a single agent."""

    AGENT = "agent"

    def __init__(self, make):
        self._env = make()
        self.agents = [self.AGENT]
        self.observation_spaces = {self.AGENT: self._env.observation_space.shape[0]}
        self.action_spaces = {self.AGENT: int(self._env.action_space.n)}
        self.state = None
        self.shared_info = {}
        self.close = self._env.close

    def reset(self):
        return {self.AGENT: self._env.reset()[0]}

    def step(self, actions):
        observation, reward, terminated, truncated, _ = self._env.step(actions[self.AGENT].item())
        outcome = observation, float(reward), bool(terminated), bool(truncated)
        return tuple({self.AGENT: part} for part in outcome)


def rlgym_learn(task, seed, watch):
    import rlgym_learn as library
    import torch
    from rlgym_learn.pyany_serde import PyAnySerdeType as Serde
    from rlgym_learn_algos import ppo
    from rlgym_learn_algos.util.circular_buffers import TensorCircularBuffer

    class Controller(ppo.PPOAgentController):
        def _learn(self):
            super()._learn()
            if watch.is_over(self.cumulative_timesteps):
                raise KeyboardInterrupt  # It takes this as the order to stop.

    def networks(inputs, actions, dtype, device, _):
        actor = ppo.DiscreteFF(inputs, actions, (64, 64), dtype, device)
        return ppo.SeparateActorCritic(actor, ppo.BasicCritic(inputs, (64, 64), dtype, device))

    def optimizers(both, *_):
        adam = functools.partial(torch.optim.Adam, lr=settings["learning_rate"], fused=True)
        return [adam(both.actor.parameters()), adam(both.critic.parameters())]

    torch.set_num_threads(1)
    settings = task.settings
    # Its buffers ask for pinned memory, which a torch without CUDA refuses.
    TensorCircularBuffer.pin_memory = property(lambda _: False, lambda *_: None)
    serdes = {"agent_id": Serde.STRING(), "reward": Serde.FLOAT()}
    serdes |= {"obs": Serde.NUMPY(np.float32), "action": Serde.NUMPY(np.int64)}
    serdes |= {"obs_space": Serde.INT(), "action_space": Serde.INT()}
    types = library.SerdeTypesModel(**{f"{name}_serde_type": one for name, one in serdes.items()})
    gae = ppo.GAETrajectoryProcessorConfigModel(
        gamma=settings["gamma"], lmbda=settings["gae_lambda"]
    )
    learning = ppo.PPOAgentControllerConfigModel(
        timesteps_per_iteration=settings["batch_size"],
        learner_config=ppo.PPOLearnerConfigModel(
            n_epochs=settings["epochs"],
            batch_size=settings["minibatch_size"],
            n_minibatches=1,
            ent_coef=settings["entropy_weight"],
        ),
        experience_buffer_config=ppo.ExperienceBufferConfigModel(
            max_size=settings["batch_size"], trajectory_processor_config=gae
        ),
    )
    config = library.LearningCoordinatorConfigModel(
        base_config=library.BaseConfigModel(timestep_limit=10**9, serde_types=types),
        process_config=library.ProcessConfigModel(
            n_proc=task.count, min_frac_process_responses_per_collection=READY_SHARE
        ),
        agent_controller_config=learning,
    )
    controller = Controller(
        actor_critic_factory=networks,
        optimizers_factory=optimizers,
        experience_buffer=ppo.NumpyExperienceBuffer(ppo.GAETrajectoryProcessor()),
    )
    multiprocessing.set_forkserver_preload(["training_tasks", "rlgym_learn"])  # a quicker start
    make = functools.partial(_ForRlgym, task.make)
    library.LearningCoordinator(make, controller, config=config).start()


def torchrl(task, seed, watch):
    """It only collects. Quick environments step as one vector, and uneven ones in threads."""
    import gymnasium
    import torch
    from lock_step import network
    from tensordict.nn import TensorDictModule
    from torchrl import collectors
    from torchrl.envs import GymWrapper

    class Sampling(torch.nn.Sequential):
        def forward(self, observations):
            return super().forward(observations).softmax(-1).multinomial(1).squeeze(-1)

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    policy = TensorDictModule(Sampling(network(2)), ["observation"], ["action"])
    wrap = functools.partial(GymWrapper, categorical_action_encoding=True)
    options = {"policy": policy, "frames_per_batch": task.settings["batch_size"]}
    if task.make is Uneven:
        options |= {"env_backend": "threading", "max_batch_size": task.count}
        makers = [lambda: wrap(task.make())] * task.count
        collector = collectors.AsyncBatchedCollector(makers, server_timeout=0.001, **options)
    else:
        same_step = gymnasium.vector.AutoresetMode.SAME_STEP
        envs = gymnasium.vector.SyncVectorEnv([task.make] * task.count, autoreset_mode=same_step)
        collector = collectors.Collector(wrap(envs), **options)
    steps = 0
    for batch in collector:
        steps += batch.numel()
        if watch.is_over(steps):
            break
    collector.shutdown()


def main(peer, task, seed, seconds=None):
    watch = RateWatch(float(seconds)) if seconds else SolvingWatch()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        globals()[peer](TASKS[task], int(seed), watch)
    print("\n" + json.dumps(watch.result()))


if __name__ == "__main__":
    main(*sys.argv[1:])
