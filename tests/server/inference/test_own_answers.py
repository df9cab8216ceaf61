"""Each caller gets its own row of the output, or an error."""

import asyncio

import numpy as np
import pytest
import torch

import asyncrl


class Stateful(torch.nn.GRU):
    def forward(self, rows):
        return super().forward(rows[None])[1]


class Unbatched(torch.nn.GRU):
    def forward(self, rows):
        return super().forward(rows)[1]


async def stacked_later(rows):
    return np.stack([rows, -rows, 2 * rows])


WRONG_AXES = {
    "a GRU's state": lambda: asyncrl.TorchModel(Stateful(5, 4, num_layers=3), device="cpu"),
    "rows as a sequence": lambda: asyncrl.TorchModel(Unbatched(5, 4, num_layers=3), device="cpu"),
    "a stack": lambda: lambda rows: np.stack([rows, -rows, 2 * rows]),
    "an async stack": lambda: stacked_later,
    "a constant beside the rows": lambda: lambda rows: (rows, np.arange(3.0)),
}


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("kind", WRONG_AXES)
async def test_another_axis_as_long_as_the_batch_is_an_error(server, client, kind, inline):
    server.bind("f", WRONG_AXES[kind](), min_batch=3, max_wait=60, inline=inline)
    rows = np.random.default_rng(0).random((3, 5), np.float32)
    for _ in range(2):
        with pytest.raises(asyncrl.RemoteError, match="leading axis"):
            await client.model("f").many(rows)
    answers = await asyncio.gather(*map(client.model("f"), rows), return_exceptions=True)
    assert [type(answer) for answer in answers] == [asyncrl.RemoteError] * 3


async def test_a_right_output_is_tried_at_a_second_size_only_once(server, client):
    sizes = []
    server.bind("f", lambda rows: sizes.append(len(rows)) or (rows, -rows))
    for _ in range(3):
        _, negated = await client.model("f").many(np.eye(4))
        assert (negated == -np.eye(4)).all()
    assert sizes == [4, 2, 4, 4]


async def test_a_model_that_takes_batches_of_one_size_is_served(server, client):
    server.bind("f", lambda rows: rows.reshape(4, 4), min_batch=4, max_batch=4, max_wait=60)
    assert (await client.model("f").many(np.eye(4)) == np.eye(4)).all()


@pytest.mark.parametrize(
    "column",
    [
        np.array(["up", "down", "", "right"]),
        np.array([b"a", b"bcd", b"", b"ef"]),
        np.array([1.5, 2.5, 3.5, 4.5], ">f4"),
        np.array([1, 2, 3, 4], "datetime64[D]"),
        np.array([["a", "bb"], ["ccc", "d"], ["e", "f"], ["", "g"]]),
    ],
    ids=lambda column: f"{column.dtype}{column.shape}",
)
async def test_a_column_beside_text_keeps_its_values(server, client, column):
    server.bind("f", lambda label, values: (label, values))
    labels = np.array(["a", "bb", "c", "d"], object)
    got = await client.model("f").many(labels, column)
    np.testing.assert_array_equal(got[0], labels)
    np.testing.assert_array_equal(got[1], column, strict=True)


async def test_a_state_with_layers_first_is_refused_beside_a_squeezed_output(server, client):
    server.bind("f", lambda rows: (rows.sum(1).squeeze(), np.stack([rows, rows])))
    with pytest.raises(asyncrl.RemoteError, match="leading axis"):
        await client.model("f").many(np.eye(2))
