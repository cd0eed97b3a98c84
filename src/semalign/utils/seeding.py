"""Random seeds: deriving one for each step, and seeding and restoring the global generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from semalign.utils.devices import available_gpus


def derive_seed(seed: int, position: int, purpose: str) -> int:
    """Return the seed of one random generator at one step or epoch.

    It depends only on the arguments, so resuming a run needs no stored random state.

    Args:
        seed: The run's seed.
        position: The step or the epoch.
        purpose: What the generator is for, such as "weak". Each purpose has its own generator, so all methods see
            the same batches and augmented views, whatever else they draw.
    """
    return int(np.random.SeedSequence([seed, position, *purpose.encode()]).generate_state(1)[0])


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, which methods draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators and `cudnn.benchmark` after the block.

    A run changes both, which must not affect the program that called it.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    cudnn_benchmark = torch.backends.cudnn.benchmark
    devices = available_gpus()
    with torch.random.fork_rng(range(len(devices)), device_type=devices[0].type if devices else "cuda"):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.backends.cudnn.benchmark = cudnn_benchmark
