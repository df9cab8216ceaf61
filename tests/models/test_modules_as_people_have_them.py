"""After a publish, any module answers as the learner's own does."""

import collections
import dataclasses
import functools
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import asyncrl
from asyncrl.models.model import renamed_to_fit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
ROWS = torch.linspace(-1, 1, 12).reshape(3, 4)
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")


class Indirect(nn.Module):
    """`make_head(module)` gives what its `forward` calls."""

    def __init__(self, make_head):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.head = make_head(self)

    def forward(self, x):
        return self.head(x)


class Helper:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


def over_a_parameter(net):
    weight = net.layer.weight
    return lambda x: x @ weight.T


def over_a_list(net):
    steps = [lambda x: net.layer(x), torch.tanh]
    return lambda x: steps[1](steps[0](x))


def over(find, use):
    """A module whose lambda closes over `find(module)`, and gives `use(that, x)`."""

    def make_head(net):
        found = find(net)
        return lambda x: use(found, x)

    return lambda: Indirect(make_head)


def over_a_namespace(net):
    parts = types.SimpleNamespace(layer=net.layer)
    return lambda x: parts.layer(x)


def through_an_attribute(find, use):
    def make_head(net):
        net.found = find(net)
        return lambda x: use(net.found, x)

    return lambda: Indirect(make_head)


def patched():
    net = nn.Linear(4, 2)
    former = net.forward
    net.forward = types.MethodType(lambda self, x: former(x) + self.bias, net)
    return net


def compiled_in_place():
    net = nn.Linear(4, 2)
    net.forward = torch.compile(net.forward, backend="eager")
    return net


def hooked():
    net = nn.Linear(4, 2)
    net.register_forward_hook(lambda _, __, output: output + net.bias)
    return net


def with_an_activation():
    net = nn.Linear(4, 2)
    net.last = {"logits": net(ROWS), "choice": torch.distributions.Categorical(logits=net(ROWS))}
    return net


def with_a_history():
    net = nn.Linear(4, 2)
    net.history = collections.deque([net(ROWS)], maxlen=3)
    return net


@dataclasses.dataclass(slots=True)
class Slotted:
    layer: nn.Module


class Caching(nn.Linear):
    @functools.cached_property
    def doubled(self):
        return 2 * self.weight.T

    def forward(self, x):
        return x @ self.doubled


MODULES = {
    "activations in a deque": with_a_history,
    "an object with slots": over(lambda net: Slotted(net.layer), lambda one, x: one.layer(x)),
    "a cached property": lambda: Caching(4, 2),
    "a lambda over self": lambda: Indirect(lambda net: lambda x: net.layer(x)),
    "a default argument": lambda: Indirect(lambda net: lambda x, layer=net.layer: layer(x)),
    "a decorated method": lambda: Indirect(lambda net: torch.no_grad()(net.layer.forward)),
    "a partial": lambda: Indirect(lambda net: functools.partial(lambda x: net.layer(x))),
    "a helper object": lambda: Indirect(lambda net: Helper(lambda x: net.layer(x))),
    "a parameter": lambda: Indirect(over_a_parameter),
    "a list of lambdas": lambda: Indirect(over_a_list),
    "a namespace": lambda: Indirect(over_a_namespace),
    "a captured helper": over(lambda net: Helper(net.layer), lambda helper, x: helper(x)),
    "a weight's data": over(lambda net: net.layer.weight.data, lambda w, x: x @ w.T),
    "a state_dict": over(lambda net: net.state_dict(), lambda s, x: x @ s["layer.weight"].T),
    "a tensor's method": over(lambda net: net.layer.bias.add, lambda add, x: add(x[:, :2])),
    "a weak reference": over(weakref.ref, lambda net, x: net().layer(x)),
    "a kept weak reference": through_an_attribute(weakref.ref, lambda net, x: net().layer(x)),
    "a kept view": through_an_attribute(lambda net: net.layer.weight.T, lambda w, x: x @ w),
    "a cached method": lambda: Indirect(lambda net: functools.lru_cache(0)(net.layer.forward)),
    "a patched method": patched,
    "compiled in place": compiled_in_place,
    "compiled whole": lambda: torch.compile(nn.Linear(4, 2), backend="eager"),
    "a hook": hooked,
    "an activation": with_an_activation,
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 2)),
}
if HAS_TORCHSCRIPT:
    MODULES["scripted"] = lambda: torch.jit.script(nn.Linear(4, 2))
    MODULES["traced"] = lambda: torch.jit.trace(nn.Linear(4, 2), ROWS)


async def answers_as(client, learner, weights):
    await client.model("f").publish(weights)
    got = await client.model("f").many(ROWS)
    np.testing.assert_allclose(got, learner(ROWS).detach(), atol=1e-6)


@pytest.mark.parametrize("kind", MODULES)
async def test_each_version_answers_with_its_own_weights(server, client, kind):
    original = MODULES[kind]()
    before = original(ROWS).detach()
    server.bind("f", asyncrl.TorchModel(original, device="cpu"))
    async with client.model("f").pinned() as first:
        for _ in range(3):  # a clone, a clone of that, and one that is used again
            learner = MODULES[kind]()
            await answers_as(client, learner, learner.state_dict())
        np.testing.assert_allclose(await first.many(ROWS), before, atol=1e-6)
    assert torch.equal(original(ROWS), before)
    assert all(parameter.requires_grad for parameter in original.parameters())


async def test_a_hook_keeps_its_own_list(server, client):
    net, seen = nn.Linear(4, 2), []
    net.register_forward_hook(lambda *_: seen.append(net.out_features))
    server.bind("f", asyncrl.TorchModel(net, device="cpu"))
    await client.model("f")(ROWS[0])
    assert seen == [2]


async def test_a_hook_keeps_its_own_trainer(server, client):
    trainer = types.SimpleNamespace(net=nn.Linear(4, 2), seen=[])
    trainer.net.register_forward_hook(lambda *_: trainer.seen.append(1))
    server.bind("f", asyncrl.TorchModel(trainer.net, device="cpu"))
    await client.model("f")(ROWS[0])
    assert trainer.seen == [1]


def test_a_class_that_closes_over_its_layer_is_refused():
    layer = nn.Linear(4, 2)

    class Local(nn.Sequential):
        def forward(self, x):
            return layer(x)

    with pytest.raises(asyncrl.ConfigError, match="would keep its old weights"):
        asyncrl.TorchModel(Local(layer), device="cpu")


def test_only_the_methods_that_may_run_must_not_close_over_a_layer():
    layer = nn.Linear(4, 2)

    class Local(nn.Sequential):
        def greedy(self, x):
            return self.body(x)

        def body(self, x):
            return layer(x)

    asyncrl.TorchModel(Local(layer), device="cpu")
    with pytest.raises(asyncrl.ConfigError, match="would keep its old weights"):
        asyncrl.TorchModel(Local(layer), device="cpu", methods=["greedy"])


def a_helper_that_closes_over(layer):
    class Local:
        def __call__(self, x):
            return layer(x)

    return Local()


UNCOPYABLE = {
    "closes over": a_helper_that_closes_over,
    "NumPy view": lambda layer: layer.weight.detach().numpy().T,
}
if HAS_TORCHSCRIPT:
    UNCOPYABLE["traced layer"] = lambda layer: [torch.jit.trace(layer, ROWS)]
    UNCOPYABLE["scripted method"] = lambda layer: torch.jit.script(layer).forward


@pytest.mark.parametrize("cause", UNCOPYABLE)
def test_what_a_publish_could_not_reach_is_refused(cause):
    with pytest.raises(asyncrl.ConfigError, match=cause):
        asyncrl.TorchModel(Indirect(lambda net: UNCOPYABLE[cause](net.layer)), device="cpu")


def test_a_function_over_a_global_module_is_refused():
    notebook = {"net": nn.Linear(4, 2)}
    exec("net.head = lambda x: x @ net.weight.T", notebook)
    with pytest.raises(asyncrl.ConfigError, match="uses the global 'net'"):
        asyncrl.TorchModel(notebook["net"], device="cpu")


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "_orig_mod.module."])
async def test_the_prefixes_of_compile_and_data_parallel_are_dropped(server, client, prefix):
    server.bind("f", asyncrl.TorchModel(nn.Linear(4, 2), device="cpu"))
    learner = nn.Linear(4, 2)
    await answers_as(client, learner, learner.state_dict(prefix=prefix))
    assert set((await client.model("f").weights())[0]) == {"weight", "bias"}


async def test_a_compiled_part_takes_the_weights_of_a_plain_one(server, client):
    served = nn.Sequential(torch.compile(nn.Linear(4, 2), backend="eager"))
    server.bind("f", asyncrl.TorchModel(served, device="cpu"))
    learner = nn.Sequential(nn.Linear(4, 2))
    await answers_as(client, learner, learner.state_dict())


@pytest.mark.parametrize(
    ("served", "offered"),
    [
        (["actor.weight"], ["actor.module.weight"]),
        (["module.weight"], ["weight"]),
        (["module.weight", "weight"], ["module.module.weight", "module.weight"]),
    ],
)
def test_wrapped_parts_and_parts_named_module_find_their_weights(served, offered):
    renamed = renamed_to_fit(dict.fromkeys(served), {name: name for name in offered})
    assert renamed == dict(zip(served, offered, strict=True))


async def test_a_wrapped_learner_that_misfits_is_told_the_real_cause(server, client):
    server.bind("f", asyncrl.TorchModel(nn.Linear(4, 2), device="cpu"))
    with pytest.raises(asyncrl.RequestError, match=r"fit: bias is missing$"):
        await client.model("f").publish(nn.Linear(4, 2, bias=False).state_dict(prefix="module."))


async def test_two_names_for_one_weight_are_refused(server, client):
    server.bind("f", asyncrl.TorchModel(nn.Linear(4, 2), device="cpu"))
    both = nn.Linear(4, 2).state_dict() | nn.Linear(4, 2).state_dict(prefix="module.")
    with pytest.raises(asyncrl.RequestError, match=r"module\.weight is unexpected"):
        await client.model("f").publish(both)
