"""A sweep's `random` section: points drawn from stated ranges, the same for every method."""

import math
import random
from typing import Any

from semalign import limits
from semalign.config.option import Option
from semalign.config.tree import Settings
from semalign.errors import SemAlignError

_RANGES = ("uniform", "log_uniform", "integer")
_POINTS = Option(1, "", minimum=1, maximum=limits.SWEEP_RUNS)
_SEED = Option(0, "", minimum=0)


def random_points(section: Settings) -> list[Settings]:
    """From the flattened section. Each key has its own generator, so more points or keys leave the earlier draws."""
    ranges = {key: value for key, value in section.items() if key not in ("points", "seed")}
    if not section:
        return [{}]
    if "points" not in section or not ranges:
        raise SemAlignError(
            "`random` needs a number of `points`, and a range such as `OPTIM.LR: {log_uniform: [a, b]}`."
        )
    points: list[Settings] = [{} for _ in range(_POINTS.parse("points", section["points"]))]
    for name, values in ranges.items():
        key, _, kind = name.rpartition(".")
        key, kind = (key, kind) if kind in _RANGES else (name, "choice")
        rng = random.Random(f"{_SEED.parse('seed', section.get('seed', 0))} {key}")
        for point in points:
            point[key] = _draw(key, kind, values, rng)
    return points


def _draw(key: str, kind: str, values: Any, rng: random.Random) -> Any:
    if kind == "choice":
        if not (isinstance(values, list) and values) or key.rpartition(".")[2].islower():
            raise SemAlignError(f"Under `random`, {key} needs a list to choose from, or one of {', '.join(_RANGES)}.")
        return rng.choice(values)
    ends = Option((), "", item=int if kind == "integer" else float).parse(key, values)
    if len(ends) != 2 or ends[0] > ends[1] or (kind == "log_uniform" and ends[0] <= 0):
        raise SemAlignError(
            f"The range of {key} must be [low, high], and above 0 if it is log_uniform, unlike {values}."
        )
    if kind == "integer":
        return rng.randint(*ends)
    drawn = rng.uniform(*ends) if kind == "uniform" else math.exp(rng.uniform(*map(math.log, ends)))
    return min(max(float(f"{drawn:.3g}"), ends[0]), ends[1])  # short enough for a folder's name
