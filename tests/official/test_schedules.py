"""The learning rate that Dassl's schedules give in each epoch."""

import pytest
import torch
from support import needs_dassl

from official.stored import store_if_asked, stored
from semalign.setup.resolve import build_config
from semalign.training.optim import Schedule, Timeline

EPOCHS, EPOCH_STEPS = 20, 3
SHARED = {"LR": 0.003, "MAX_EPOCH": EPOCHS}
CASES = {
    "cosine": {"LR_SCHEDULER": "cosine"},
    "single_step": {"LR_SCHEDULER": "single_step", "STEPSIZE": (6,)},
    "multi_step": {"LR_SCHEDULER": "multi_step", "STEPSIZE": (3, 11)},
}


@needs_dassl
@pytest.mark.parametrize("name", CASES)
def test_dassl_gives_the_stored_rates(name):
    from dassl.config import get_cfg_default
    from dassl.optim import build_lr_scheduler

    options = get_cfg_default().OPTIM
    options.update(SHARED | CASES[name])
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], options.LR)
    scheduler, rates = build_lr_scheduler(optimizer, options), []
    for _ in range(EPOCHS):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    store_if_asked(f"schedule_{name}", rates)
    assert rates == pytest.approx(stored(f"schedule_{name}"), rel=1e-10, abs=0)


@pytest.mark.parametrize("name", CASES)
def test_our_schedule_gives_the_stored_rate_in_every_step_of_an_epoch(name):
    options = build_config({f"OPTIM.{key}": value for key, value in (SHARED | CASES[name]).items()}).OPTIM
    timeline = Timeline(EPOCH_STEPS, 300)  # These schedules follow MAX_EPOCH, whatever the run's number of steps.
    rates = [Schedule.from_node(options).learning_rate(step, timeline) for step in range(EPOCHS * EPOCH_STEPS)]
    expected = [rate for rate in stored(f"schedule_{name}") for _ in range(EPOCH_STEPS)]
    assert rates == pytest.approx(expected, rel=1e-10, abs=0)
