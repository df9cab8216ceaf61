"""What the GPU path decides, tested on the CPU; and the path itself, where there is a GPU."""

import asyncio
import threading

import numpy as np
import pytest
import torch
from fakes import Scale

import asyncrl
from asyncrl.models.torch.graphs import Graphs, padded_size


class Recorder:
    """Stands in for CUDA's capture: a replay writes into the first run's outputs."""

    def __init__(self):
        self.captures = self.replays = 0

    def __call__(self, run):
        self.captures += 1
        outputs = run()

        def replay():
            self.replays += 1
            outputs.copy_(run())

        return replay, outputs


def test_at_most_a_third_of_a_padded_batch_is_padding():
    sizes = [padded_size(rows) for rows in range(1, 1025)]
    assert sorted(set(sizes))[:6] == [8, 12, 16, 24, 32, 48]
    assert all(rows <= size <= max(8, 1.5 * rows) for rows, size in enumerate(sizes, 1))


@torch.no_grad()
def test_a_graph_serves_every_size_in_its_bucket_and_sees_new_weights():
    net, graphs = torch.nn.Embedding(9, 2), Graphs(recorder := Recorder())
    for rows in (13, 16, 14, 3, 15):
        net.weight.normal_()
        x = torch.randint(9, (rows,))
        assert torch.equal(graphs.run("forward", net, (x,), {}), net(x))
    assert (recorder.captures, recorder.replays) == (2, 5)


def test_an_option_is_part_of_a_graph():
    graphs, x = Graphs(Recorder()), torch.ones(3)
    assert [graphs.run("f", torch.add, (x, x), {"alpha": a})[0].item() for a in (1, 2, 1)] == [
        2,
        3,
        2,
    ]


@pytest.mark.parametrize("function", [torch.rand_like, lambda x: x - x.mean(), lambda x: x.view(5)])
def test_a_method_that_a_graph_would_get_wrong_stays_eager(function, caplog):
    graphs, x = Graphs(recorder := Recorder()), torch.arange(5.0)
    for _ in range(3):
        torch.manual_seed(0)
        got = graphs.run("f", function, (x,), {})
        torch.manual_seed(0)
        assert torch.equal(got, function(x))
    assert recorder.captures == caplog.text.count("without CUDA graphs") == 1


async def test_a_batch_that_runs_out_of_memory_is_split_and_later_ones_are_smaller(server, client):
    def hungry(x):
        if len(x) > 20:
            raise torch.OutOfMemoryError("out of memory")
        return -x

    server.bind("f", hungry)
    assert (await client.model("f").many(np.arange(300)) == -np.arange(300)).all()
    assert (await client.stats())["keys"]["f"]["max_batch"] <= 20


async def test_overlapping_batches_that_end_out_of_order_keep_their_rows_in_order(server, client):
    second_ended = threading.Event()

    class Overlapping(Scale):
        overlap = 2

        def run(self, method, args, kwargs):
            assert args[0][0] or second_ended.wait(20)
            if args[0][0] == 8:
                second_ended.set()
            return args[0]

    server.bind("f", Overlapping(), max_batch=4)
    assert (await client.model("f").many(np.arange(12))).tolist() == list(range(12))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"graphs": True}, {"compile": True}])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
async def test_the_gpu_answers_as_the_cpu_does_while_weights_change(
    server, client, options, precision
):
    net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    server.bind("f", asyncrl.TorchModel(net, device="cuda", precision=precision, **options))
    for rows in (1, 7, 300, 7, 300):
        torch.nn.init.normal_(net[2].bias)
        await client.model("f").publish(net.state_dict())
        x = torch.randn(rows, 16)
        got = await asyncio.gather(*map(client.model("f"), x))
        np.testing.assert_allclose(got, net(x).detach(), atol=0.05)
