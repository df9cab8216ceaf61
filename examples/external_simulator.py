"""A simulator that owns its loop and its threads, and calls a served policy as a plain function.

Start `asyncrl serve --trained RUN` for a CartPole run, then: python external_simulator.py [ADDRESS]
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium

import asyncrl


def simulate(seed, controller):
    """Stands for code that you cannot make async: it calls back for each action."""
    env, total, over = gymnasium.make("CartPole-v1"), 0.0, False
    observation, _ = env.reset(seed=seed)
    while not over:
        observation, reward, terminated, truncated, _ = env.step(controller(observation))
        total, over = total + reward, terminated or truncated
    return total


if __name__ == "__main__":
    address = sys.argv[1] if sys.argv[1:] else "localhost:7750"
    with asyncrl.connect_blocking(address) as client, ThreadPoolExecutor(8) as threads:
        greedy = client.model("policy").method("greedy")
        print("returns:", *threads.map(simulate, range(8), [greedy] * 8))
