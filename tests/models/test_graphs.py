"""What `Graphs` and the gate decide, on the CPU. test_cuda.py has the real captures."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from asyncrl.models.torch.gate import GATE, Declined, Gate, TryLater
from asyncrl.models.torch.graphs import Graphs, padded_size
from asyncrl.models.torch.seeding import Seeded


class Recorder:
    """Stands in for CUDA's capture: a replay writes into the first run's outputs."""

    def __init__(self, error=None):
        self.captures, self.error = 0, error

    def __call__(self, run, generator):
        self.captures += 1
        if self.error:
            raise self.error
        outputs = run()
        return lambda: outputs.copy_(run()), outputs


def replaying(function, recorder=None):
    graphs = Graphs(recorder or Recorder(), itertools.count(), {})

    def plain(call):
        return function(*call[0], **call[1])

    @torch.no_grad()
    def run(*args, **kwargs):
        return GATE.shared(graphs.run, "f", plain, plain, (args, kwargs)).clone()

    return run


def test_at_most_a_third_of_a_padded_batch_is_padding():
    sizes = [padded_size(rows) for rows in range(1, 1025)]
    assert sorted(set(sizes))[:6] == [8, 12, 16, 24, 32, 48]
    assert all(rows <= size <= max(8, 1.5 * rows) for rows, size in enumerate(sizes, 1))


def test_a_graph_serves_every_size_in_its_bucket_and_sees_new_weights():
    net = torch.nn.Embedding(9, 2).requires_grad_(False)
    run = replaying(net, recorder := Recorder())
    for rows in (13, 16, 14, 3, 15):
        net.weight.normal_()
        x = torch.randint(9, (rows,))
        assert torch.equal(run(x), net(x))
    assert recorder.captures == 2


def test_an_option_is_part_of_a_graph():
    run, x = replaying(torch.add), torch.ones(3)
    assert [run(x, x, alpha=alpha)[0].item() for alpha in (1, 2, 1)] == [2, 3, 2]


def test_a_method_that_samples_draws_anew_in_each_replay_and_each_graph():
    run, before = replaying(torch.rand_like), torch.get_rng_state()
    draws = torch.cat([run(torch.zeros(rows)) for rows in (5, 5, 9, 9)])
    assert len(draws.unique()) == len(draws)
    assert torch.equal(before, torch.get_rng_state())


def test_a_draw_on_another_device_is_left_to_that_devices_generator():
    with Seeded(generator := torch.Generator().manual_seed(0)):
        before = generator.get_state()
        assert torch.rand(2, device="meta").is_meta
        assert torch.equal(before, generator.get_state())
    with Seeded(mock.Mock(device=torch.device("cuda"))):
        assert torch.rand(2).shape == (2,)


def test_a_method_that_writes_to_its_input_does_not_spoil_the_padding():
    table = torch.arange(3.0)
    run = replaying(lambda x: table[x.add_(1)])
    for rows in (8, 2, 2, 2):
        assert run(torch.ones(rows, dtype=torch.long)).tolist() == [2] * rows


@pytest.mark.parametrize(
    ("function", "rows", "cause"),
    [
        (lambda x: x - x.mean(), 5, "padding changes"),
        (lambda x: x - x.mean(), 8, "padding changes"),  # This batch itself needs no padding.
        (lambda x: x.view(5), 5, "capture failed: shape"),
        (lambda x: x.sum(), 5, "not all tensors with a row"),
        (lambda x: x.tolist(), 5, "not all tensors with a row"),
        (lambda x, n=itertools.count(): x.long() + next(n), 5, "replay differs"),  # noqa: B008
    ],
)
def test_a_method_that_a_graph_would_get_wrong_is_declined_for_good(function, rows, cause):
    run = replaying(function, recorder := Recorder())
    for _ in range(3):
        with pytest.raises(Declined, match=cause):
            run(torch.arange(float(rows)))
    assert recorder.captures <= 1


def test_a_bad_call_does_not_cost_a_method_its_graphs():
    run = replaying(lambda x: x @ torch.ones(2, 1))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        run(torch.ones(3, 5))
    assert run(torch.ones(3, 2)).tolist() == [[2]] * 3


def test_a_graph_that_does_not_fit_in_memory_costs_only_its_own_size():
    run = replaying(torch.neg, recorder := Recorder(torch.OutOfMemoryError()))
    for _ in range(2):
        with pytest.raises(Declined, match="memory"):
            run(torch.ones(100))
    recorder.error = None
    assert run(torch.ones(2)).tolist() == [-1, -1]
    assert recorder.captures == 2


def test_ragged_rows_stop_at_64_graphs():
    run = replaying(torch.neg)
    for width in range(1, 65):
        run(torch.ones(2, width))
    with pytest.raises(Declined, match="over 64 graphs"):
        run(torch.ones(2, 65))
    assert run(torch.ones(2, 1)).tolist() == [[-1], [-1]]


def alone_in(gate, function=lambda: None):
    with gate.alone(), gate.alone():
        return gate.shared(function)


def test_no_thread_is_inside_the_gate_while_another_is_alone():
    gate, inside = Gate(patience=60), set()

    def look():
        threading.Event().wait(1e-4)
        return set(inside)

    def batch(number, turn):
        if turn % 5 == number:
            assert alone_in(gate, look) == set()
        inside.add(number)
        look()
        inside.remove(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: [gate.shared(batch, n, turn) for turn in range(200)], range(4)))


def test_a_hung_model_keeps_no_other_out_of_the_gate():
    gate, entered, released = Gate(patience=0.05), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gate.shared, lambda: entered.set() or released.wait())
        entered.wait()
        try:
            with pytest.raises(TryLater):
                gate.shared(alone_in, gate)
        finally:
            released.set()
    assert gate.shared(alone_in, gate, lambda: "alone") == "alone"
