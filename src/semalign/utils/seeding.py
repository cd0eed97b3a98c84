"""To describe."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from semalign.utils.devices import available_gpus


def derive_seed(seed: int, position: int, purpose: str) -> int:
    """A generator starts from the seed and its step or epoch alone, so resuming needs no random state.

    Each purpose has its own, so that all methods meet the same batches and views.
    """
    return int(np.random.SeedSequence([seed, position, *purpose.encode()]).generate_state(1)[0])


def seed_everything(seed: int) -> None:
    """The generators that methods draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """A run seeds the global generators and tunes cuDNN. The program that called it gets its own back."""
    python_state, numpy_state, tunes = random.getstate(), np.random.get_state(), torch.backends.cudnn.benchmark
    devices = available_gpus()
    with torch.random.fork_rng(range(len(devices)), device_type=devices[0].type if devices else "cuda"):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.backends.cudnn.benchmark = tunes
