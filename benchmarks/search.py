"""Simulations a second in Connect Four self-play, beside OpenSpiel's Python MCTS.

Both use the network of the connect-four config, on one thread, and as many simulations a move.
"""

import asyncio
import gc
import time

import numpy as np
from measuring import alternate, arguments, from_another_process, in_another_process, print_rates

import asyncrl
from asyncrl.agents.selfplay.board import BoardGame

gc.set_threshold(20_000, 20, 20)  # as in asyncrl's workers, and here for both
CONFIG = asyncrl.load_config("connect-four")


def network():
    import torch

    from asyncrl.agents.selfplay.network import network_for

    torch.set_num_threads(1)
    torch.manual_seed(0)
    return network_for(CONFIG.settings).eval().requires_grad_(False)


async def serve(pipe):
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        server.bind("newcomer", asyncrl.TorchModel(network(), device="cpu"))
        pipe.send(server.address)
        await server.serve_forever()


async def ours(pipe, address, simulations, seconds):
    game, rng, done = BoardGame(CONFIG.settings), np.random.default_rng(0), 0

    async def play(model):
        nonlocal done
        while time.perf_counter() < start + seconds:
            state = game.game.new_initial_state()
            while not state.is_terminal() and time.perf_counter() < start + seconds:
                found = await game.think(model, state, simulations, rng)
                state.apply_action(found.action)
                done += found.visits.sum()

    async with asyncrl.connect(address) as client:
        start = time.perf_counter()
        await asyncio.gather(*(play(client.model("newcomer")) for _ in range(256)))
        pipe.send(done / (time.perf_counter() - start))


async def theirs(pipe, simulations, seconds):
    import torch
    from open_spiel.python.algorithms import mcts

    game, net, answers = BoardGame(CONFIG.settings), network(), {}

    class Evaluator(mcts.Evaluator):
        """With a cache, as OpenSpiel's own AlphaZero has: it asks twice about each node."""

        def infer(self, state):
            row = game.inputs(state)
            if (key := row.tobytes()) not in answers:
                logits, value = net(torch.from_numpy(row)[None])
                answers[key] = logits[0].softmax(0).tolist(), value.item()
            return answers[key]

        def evaluate(self, state):
            value = self.infer(state)[1] * (1 - 2 * state.current_player())
            return [value, -value]

        def prior(self, state):
            chances = self.infer(state)[0]
            return [(action, chances[action]) for action in state.legal_actions()]

    bot = mcts.MCTSBot(
        game.game,
        1.25,
        simulations + 1,  # It counts the root's evaluation as one.
        Evaluator(),
        solve=False,
        child_selection_fn=mcts.SearchNode.puct_value,
        dirichlet_noise=(0.25, 0.3),
    )
    done, start = 0, time.perf_counter()
    with torch.inference_mode():
        while time.perf_counter() < start + seconds:
            state = game.game.new_initial_state()
            answers.clear()  # In training, new weights would make them stale.
            while not state.is_terminal():
                root = bot.mcts_search(state)
                state.apply_action(root.best_child().action)
                done += root.explore_count - 1
    pipe.send(done / (time.perf_counter() - start))


def main():
    args = arguments(__doc__, seconds=8.0, simulations=CONFIG.settings.simulations)
    work = args.simulations, args.seconds
    with in_another_process(serve) as address:
        sides = {
            "asyncrl, 256 games": lambda: from_another_process(ours, address, *work),
            "OpenSpiel's Python MCTS": lambda: from_another_process(theirs, *work),
        }
        print_rates("Connect Four", "Simulations/s", alternate(sides, args.rounds))


if __name__ == "__main__":
    main()
