"""Weights files in any dtype, with the mode that the umask gives."""

import os

import numpy as np
import pytest
import safetensors.torch
import torch

import asyncrl


@pytest.mark.parametrize("dtype", ["?", "u2", ">i4", "f2", ">f8", "g", "c8", "c16"])
def test_an_array_of_any_dtype_comes_back(tmp_path, dtype):
    weights = {"a": np.arange(6).reshape(2, 3).T.astype(dtype), "b": np.ones((), dtype)}
    asyncrl.save_weights(weights, tmp_path / "w.safetensors")
    for name, array in asyncrl.load_weights(tmp_path / "w.safetensors").items():
        assert array.dtype.name == weights[name].dtype.name
        np.testing.assert_array_equal(array, weights.pop(name))
    assert not weights


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_floats_that_numpy_lacks_are_read_and_written_as_float32(tmp_path, dtype):
    weights = {"a": torch.tensor([0.5, -3.0]).to(dtype)}
    safetensors.torch.save_file(weights, tmp_path / "theirs")
    asyncrl.save_weights(weights, tmp_path / "ours")
    for name in ("theirs", "ours"):
        found = asyncrl.load_weights(tmp_path / name)["a"]
        np.testing.assert_array_equal(found, np.float32([0.5, -3]), strict=True)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_a_file_has_the_usual_mode(tmp_path, umask, mode):
    former = os.umask(umask)
    try:
        asyncrl.save_weights({"a": np.zeros(1)}, tmp_path / "w")
    finally:
        os.umask(former)
    assert (tmp_path / "w").stat().st_mode & 0o777 == mode
