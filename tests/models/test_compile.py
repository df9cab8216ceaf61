"""`compile=True`, with torch's real compiler."""

import asyncio
import logging

import numpy as np
import pytest
import torch

import asyncrl

pytestmark = pytest.mark.compiles


class Marked(torch.nn.Linear):
    """Its second output says whether compiled code made it."""

    def forward(self, x):
        return super().forward(x), torch.full_like(x[:, 0], torch.compiler.is_compiling())


class Noisy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x), torch.rand_like(x)


async def test_two_keys_compile_beside_each_other_and_a_third_that_samples(server, client, device):
    nets = {"a": Marked(4, 3), "b": Marked(5, 2)}
    for key, net in nets.items():
        server.bind(key, asyncrl.TorchModel(net, device=device, compile=True))
    server.bind("noise", asyncrl.TorchModel(Noisy(8, 1), device=device))
    draws = [(await client.call("noise", torch.zeros(8)))[1].tobytes()]  # A cold card is slow.

    async def call(key, net):
        for rows in (2, 7, 30, 7):
            x = torch.randn(rows, net.in_features)
            got, compiled = await client.model(key).many(x)
            np.testing.assert_allclose(got, net(x)[0].detach(), atol=1e-4)
            assert compiled.all()
            torch.nn.init.normal_(net.bias, generator=torch.Generator().manual_seed(rows))
            await client.model(key).publish(net.state_dict())

    calling = asyncio.gather(*(call(*pair) for pair in nets.items()))
    while not calling.done():
        draws.append((await client.call("noise", torch.zeros(8)))[1].tobytes())
    await calling
    assert len(set(draws)) == len(draws)  # A compilation winds torch's generators back.
    keys = (await client.stats())["keys"]
    assert keys["a"]["paths"] == keys["b"]["paths"] == {"compiled": 5}  # One is the first's trial.


def test_new_versions_and_sizes_reuse_the_compiled_code(device):
    model = asyncrl.TorchModel(Marked(4, 3), device=device, compile=True)
    model.run("forward", (np.ones((2, 4), "f4"),), {})
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in range(3, 15):
            model = model.clone()
            assert model.run("forward", (np.ones((rows, 4), "f4"),), {})[1].all()


def test_compiled_code_draws_from_the_models_own_generator(device):
    def draws():
        model = asyncrl.TorchModel(Noisy(4, 3), device=device, compile=True, seed=3)
        found = [model.run("forward", (np.ones((2, 4), "f4"),), {})[1].tolist() for _ in range(2)]
        assert [way.path for way in model.passes] == ["compiled"]
        return found

    first = draws()
    assert first[0] != first[1]
    assert first == draws()


async def test_without_a_compiler_a_key_runs_eager_and_says_so_once(
    server, client, device, caplog, monkeypatch
):
    def broken(*_, **__):
        raise RuntimeError("no C++ compiler was found")

    class Doubles(torch.nn.Module):
        def forward(self, x):
            return x.mul_(2) @ torch.ones(2, device=x.device)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", broken)
    caplog.set_level(logging.INFO, "asyncrl")
    server.bind("f", asyncrl.TorchModel(Doubles(), device=device, compile=True))
    with pytest.raises(asyncrl.RemoteError):
        await client.call("f", torch.ones(3))
    assert [await client.call("f", torch.ones(2)) for _ in range(3)] == [4, 4, 4]
    (line,) = [line for line in caplog.messages if "a key runs" in line]
    assert line.startswith("a key runs eager") and "does not compile" in line


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
async def test_compiled_code_is_captured_and_still_samples(server, client, device, precision):
    options = {"device": device, "precision": precision, "compile": True, "graphs": True}
    nets = {"marked": Marked(4, 3), "noisy": Noisy(4, 3)}
    for key, net in nets.items():
        server.bind(key, asyncrl.TorchModel(net, **options))
    draws = []
    for rows in (1, 30, 1, 30):
        x, extras = torch.randn(rows, 4), {}
        for key, net in nets.items():
            got, extras[key] = await client.model(key).many(x)
            np.testing.assert_allclose(got, net(x)[0].detach(), atol=0.05)
        assert extras["marked"].all()
        draws += map(bytes, extras["noisy"])
    assert len(set(draws)) == len(draws)
    for key in (await client.stats())["keys"].values():
        assert key["paths"] == {"compiled and captured": 4}
