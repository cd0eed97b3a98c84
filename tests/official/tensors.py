"""Seeded weights and random draws for both programs, and summaries of tensors that are small enough to store.

All numbers come from numpy, because torch's depend on its version, the processor and the precision.
"""

import math
import zlib
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def uniform(name, shape):
    """Values between -1 and 1 that depend only on the name and the shape. They are equal in float32 and float64."""
    return torch.from_numpy(2 * generator(name).random(tuple(shape), dtype=np.float32) - 1)


@torch.no_grad()
def set_seeded_weights(tensors):
    """Overwrite each named tensor with values that follow from its name, at the scale of He initialisation."""
    for name, tensor in tensors.items():
        values = uniform(name, tensor.shape).double()
        if tensor.ndim > 1:
            tensor.copy_(values * math.sqrt(6 / tensor[0].numel()))
        else:  # BatchNorm's scales and variances lie around 1, and biases and means around 0.
            tensor.copy_(values / 10 + name.endswith(("weight", "running_var")))


@contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def seeded_noise():
    """Take Gaussian noise and dropout masks from numpy. Programs that draw in the same order get the same numbers."""
    rng = generator("noise")

    def randn(*shape):
        return torch.tensor(rng.standard_normal(shape), dtype=torch.get_default_dtype())

    def dropout(values, p=0.5, training=True, inplace=False):
        return values * torch.from_numpy(rng.random(values.shape) >= p) / (1 - p) if training else values

    with (
        mock.patch("torch.randn", randn),
        mock.patch("torch.randn_like", lambda like: randn(*like.shape)),
        mock.patch("torch.nn.functional.dropout", dropout),
    ):
        yield


def summaries(tensors):
    """Each tensor's norm, and its projections on two seeded directions.

    The directions' entries have variance 1, so an error in a tensor moves a projection by about the error's norm.
    """
    result = {}
    for name in sorted(tensors):
        values = tensors[name].detach().double().flatten()
        directions = uniform(f"directions for {name}", (2, len(values))).double()
        result[name] = [values.norm().item(), *(math.sqrt(3) * directions @ values).tolist()]
    return result


def assert_close(actual, expected, tolerance):
    """Compare summaries one tensor at a time, so that a large tensor cannot hide an error in a small one."""
    assert actual.keys() == expected.keys(), f"Only one side has {sorted(actual.keys() ^ expected.keys())}."
    for name, summary in expected.items():
        np.testing.assert_allclose(actual[name], summary, rtol=0, atol=tolerance * summary[0], err_msg=name)


def overall_distance(actual, expected):
    """The relative distance between two sets of summaries, over all their tensors together."""
    actual, expected = (np.array([each[name] for name in expected]) for each in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
