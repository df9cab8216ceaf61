"""After a publish, a module answers as one that was made with those weights, or is refused."""

import functools
import math

import numpy as np
import pytest
import torch
from torch import nn

import asyncrl
from asyncrl.models.torch.attributes import AsBound

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
ROWS = torch.linspace(-1, 1, 12).reshape(3, 4)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.LayerNorm(4)])

    def forward(self, x):
        return self.layers[1](x @ self.table)


class Transposed(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", self.layers[0].weight.detach().T.clone(), persistent=False)


class ThroughLocals(Base):
    def __init__(self):
        super().__init__()
        squared = self.layers[0].weight.detach().square()
        self.table = squared / squared.sum()


class ThroughAMethod(Base):
    def __init__(self):
        super().__init__()
        self.table = self._folded()

    @torch.no_grad()
    def _folded(self):
        first = self.layers[0]
        return self.layers[0](torch.eye(first.in_features))


class OfOnes(Base):
    def __init__(self):
        super().__init__()
        self.table = self.layers[1].weight.detach().diag()


class ANumber(Base):
    def __init__(self):
        super().__init__()
        self.gain = self.layers[0].bias.exp().sum().item()

    def forward(self, x):
        return self.gain * x


def from_outside(compute):
    net = Base()
    net.table = compute(net.layers[0].weight)
    return net


STALE = {
    **{one.__name__: one for one in (Transposed, ThroughLocals, ThroughAMethod, OfOnes, ANumber)},
    "copied from outside": lambda: from_outside(lambda weight: weight.detach().flip(0)),
    "computed from outside": lambda: from_outside(torch.tanh),
}


class Positions(Base):
    """Constants that take only their form from a weight, or happen to equal one."""

    def __init__(self):
        super().__init__()
        weight = self.layers[0].weight
        steps = torch.arange(weight.shape[0] * len(self.layers[0].weight)).to(weight)
        self.register_buffer("table", steps.sin().view_as(weight), persistent=False)
        self.ones = torch.ones_like(self.layers[1].weight)
        self.scale = 1 / math.sqrt(self.layers[0].in_features)

    def forward(self, x):
        steps = self.layers[0](x)
        return super().forward(steps) * self.ones * self.scale


class Lazily(Base):
    def __init__(self):
        super().__init__()
        self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = 2 * self.layers[0].weight.detach()
        return super().forward(x)


class IfMissing(Base):
    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = 2 * self.layers[0].weight.detach()
        return super().forward(x)


class InADict(Base):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def forward(self, x):
        return x @ self.cache.setdefault(x.dtype, 2 * self.layers[0].weight)


class CachedMethod(Base):
    @functools.cache  # noqa: B019
    def doubled(self):
        return 2 * self.layers[0].weight

    def forward(self, x):
        return x @ self.doubled()


class Refreshing(Transposed):
    def load_state_dict(self, *args, **kwargs):
        super().load_state_dict(*args, **kwargs)
        self.table.copy_(self.layers[0].weight.detach().T)


class KeepsAnActivation(Base):
    def forward(self, x):
        self.last = self.layers[0](x)
        return self.last


class NormedLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.weight_norm(nn.LSTM(4, 4), "weight_hh_l0")

    def forward(self, x):
        return self.layer(torch.stack([x, x]))[0][1]


RIGHT = Positions, Lazily, IfMissing, CachedMethod, Refreshing, KeepsAnActivation


class BehindAFlag(Base):
    def __init__(self):
        super().__init__()
        self.length = 0
        self.table = None

    def forward(self, x):
        if self.length < 4:
            self.length = 4
            self.table = self.layers[0].weight.detach().tanh()
        return x @ self.table


class AlsoAFirstWeight(Base):
    def __init__(self):
        super().__init__()
        x = self.layers[0](torch.zeros(1, 4))
        self.scale = 0.3 / x.nelement()
        x = torch.arange(1.0, 17).view(4, 4)
        self.table = x.sin()
        self.learnt = nn.Parameter(self.table.clone())

    def forward(self, x):
        return self.scale * x @ (self.table + self.learnt)


class Keeping(Base):
    def forward(self, x):
        return self.kept(x) if callable(self.kept) else x * self.kept[0]


class ByAlias(Keeping):
    def __init__(self):
        super().__init__()
        layer = nn.Linear(4, 4)
        self.other = layer
        self.kept = 0.3 * layer.weight.detach()


class InALoop(Keeping):
    def __init__(self):
        super().__init__()
        self.kept = [layer.weight.detach().norm() for layer in self.layers]


class InPlace(Keeping):
    def __init__(self):
        super().__init__()
        self.kept = torch.empty(4, 4)
        self.kept.copy_(0.3 * self.layers[0].weight.detach())


def halved():
    net = Keeping()
    net.kept = net.layers[0].weight.detach().half()
    return net


def in_a_closure():
    net = Keeping()
    weight = net.layers[0].weight.detach().clone()
    net.kept = lambda x: x @ weight
    return net


@pytest.mark.parametrize("make", [ByAlias, InALoop, InPlace, halved, in_a_closure])
async def test_a_copy_is_found_however_it_was_made(server, client, make):
    server.bind("f", asyncrl.TorchModel(make(), device="cpu"))
    with pytest.raises(asyncrl.RequestError, match="computed its `kept`"):
        await client.model("f").publish(trained(make).state_dict())


def trained(make):
    """A module whose weights all differ from any other's, and which has never run."""
    net = make()
    net.load_state_dict({name: torch.randn_like(one) for name, one in net.state_dict().items()})
    return net


@pytest.mark.parametrize("kind", STALE)
async def test_a_publish_that_would_leave_a_copy_stale_is_refused(server, client, kind):
    net = STALE[kind]()
    server.bind("f", asyncrl.TorchModel(net, device="cpu"))
    await client.model("f").publish(net.state_dict())
    with pytest.raises(asyncrl.RequestError, match=r"computed its `\w+` from layers.*in `forward`"):
        await client.model("f").publish(trained(Base).state_dict())
    np.testing.assert_allclose(await client.model("f").many(ROWS), net(ROWS).detach(), atol=1e-6)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("make", [*RIGHT, InADict, NormedLstm, BehindAFlag, AlsoAFirstWeight])
async def test_constants_and_caches_follow_each_publish(server, client, make, has_run):
    net = make()
    if has_run:
        net(ROWS)
    server.bind("f", asyncrl.TorchModel(net, device="cpu"))
    for _ in range(4):  # The later ones load into models that have served before.
        await client.model("f").many(ROWS)
        newer = trained(make)
        await client.model("f").publish(newer.state_dict())
        got = await client.model("f").many(ROWS)
        np.testing.assert_allclose(got, newer(ROWS).detach(), atol=1e-5)


class Counts(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("seen", torch.zeros(8), persistent=False)

    def forward(self, places):
        self.seen[places] = 1
        return self.seen.sum().expand(len(places))


async def test_each_version_starts_with_the_buffers_that_were_bound(server, client):
    server.bind("f", asyncrl.TorchModel(Counts(), device="cpu"))
    for version in range(4):
        assert [await client.call("f", 2 * version + n) for n in (0, 1)] == [1, 2]
        await client.model("f").publish(Counts().state_dict())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this Python has no TorchScript")
async def test_a_frozen_module_is_served_and_takes_no_publish(server, client):
    frozen = torch.jit.freeze(torch.jit.script(nn.Linear(4, 2).eval()))
    server.bind("f", asyncrl.TorchModel(frozen, device="cpu"))
    np.testing.assert_allclose(await client.model("f").many(ROWS), frozen(ROWS), atol=1e-6)
    with pytest.raises(asyncrl.RequestError, match=r"torch\.jit\.freeze"):
        await client.model("f").publish(frozen.state_dict())


def test_a_lazy_module_is_refused_until_it_has_run():
    net = nn.LazyLinear(2)
    with pytest.raises(asyncrl.ConfigError, match="call it once"):
        asyncrl.TorchModel(net)
    net(ROWS)
    assert asyncrl.TorchModel(net, device="cpu").run("forward", (ROWS,), {}).shape == (3, 2)


def test_a_cached_property_that_was_never_used_costs_no_graphs_at_a_publish():
    class Cached(Base):
        table = functools.cached_property(lambda self: self.layers[0].weight.T.clone())

    module = Cached()
    as_bound = AsBound(module, ())
    assert not as_bound.restore(module)
    module(ROWS)
    assert as_bound.restore(module)
