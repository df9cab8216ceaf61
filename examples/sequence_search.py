"""A tree search over a small transformer, whose nodes share their prefixes on the server.

The transformer learns to predict strings of brackets. The search then uses it as a prior, to close
a prompt's brackets in exactly the room that is left.

    python examples/sequence_search.py
"""

import asyncio
import random

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

import asyncrl
from asyncrl import search

TOKENS, CLOSER = "([)]", {"(": ")", "[": "]"}
LENGTH, WIDTH = 12, 32
PROMPT = "([(["


class Transformer(nn.Module):
    """One layer with one head. A step's entry is its key and its value."""

    def __init__(self):
        super().__init__()
        self.token, self.place = nn.Embedding(len(TOKENS), WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, len(TOKENS)))

    def whole(self, tokens):
        """For training: the logits of the next token, after each of (rows, steps)."""
        x = self.token(tokens) + self.place.weight[: tokens.shape[1]]
        return self.head(x + attend(*self.project(x).chunk(3, 2), is_causal=True))

    def forward(self, token, past):
        """For the search: the same for one more token, given the entries of those before it."""
        (keys, values), mask = past
        x = (self.token(token) + self.place(mask.sum(1)))[:, None]
        query, key, value = self.project(x).chunk(3, 2)
        keys, values = torch.cat([keys, key], 1), torch.cat([values, value], 1)
        mask = torch.cat([mask, mask.new_ones(len(mask), 1)], 1)
        logits = self.head(x + attend(query, keys, values, mask[:, None]))
        return logits[:, 0], (key[:, 0], value[:, 0])


def balanced(length):
    if not length:
        return ""
    opener, inside = random.choice("(["), 2 * random.randrange(length // 2)
    return opener + balanced(inside) + CLOSER[opener] + balanced(length - 2 - inside)


def unclosed(text):
    """What is left of the text once its matching pairs are taken out."""
    while "()" in text or "[]" in text:
        text = text.replace("()", "").replace("[]", "")
    return text


def trained():
    network = Transformer()
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(200):
        tokens = torch.tensor([[*map(TOKENS.index, balanced(LENGTH))] for _ in range(64)])
        logits = network.whole(tokens[:, :-1])
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
    return network


async def main():
    history = asyncrl.History(entry=(torch.zeros(WIDTH), torch.zeros(WIDTH)), window=LENGTH)
    async with asyncrl.Server() as server, asyncrl.connect(server) as client:
        server.bind("model", asyncrl.TorchModel(trained(), device="cpu"), history=history)
        model = client.model("model")

        async def expand(state, token):
            text, past = state
            text += TOKENS[token]
            left = unclosed(text)
            if not set(left) <= set(CLOSER) or len(left) > LENGTH - len(text):
                return search.Node((text, None), reward=-1.0)
            if len(text) == LENGTH:
                return search.Node((text, None), reward=1.0)
            logits, past = await model(token, past=past)
            return search.Node((text, past), logits)

        root = search.Node(("", None))
        for token in PROMPT:
            root = await expand(root.state, TOKENS.index(token))
        result = await search.puct(root, expand, simulations=400, in_flight=8)
        stats = server.stats()["keys"]["model"]
        print(f"The tree has {stats['pasts']} pasts, in {stats['past_bytes']:,} bytes.")

        while (root := result.subtree(result.action)).logits is not None:
            result = await search.puct(root, expand, simulations=100, in_flight=8)
        print(root.state[0])

        del root, result
        await asyncio.sleep(0.5)
        print(f"Without the tree, there are {server.stats()['keys']['model']['pasts']}.")


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    asyncio.run(main())
