"""Read and validate a sweep's YAML file, and draw the points of its random search.

docs/reproducing.md describes the file.
"""

import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from semalign.config.config import Settings, flatten
from semalign.config.files import find_config, read_settings
from semalign.config.option import Option
from semalign.errors import SemAlignError, unknown_name
from semalign.reports.load import REFERENCES
from semalign.sweeps.grid import Grid, SourceChoice, TrainerEntry, benchmark_domains, refuse_per_run_keys
from semalign.utils import limits
from semalign.utils.files import read_yaml

# The entries of the file that are plain lists. Each is also a field of `Grid`.
_LISTS = {
    "datasets": Option((), "Benchmark names, or dataset config files."),
    "labels_per_class": Option((), "Label budgets, in labels per class and source domain.", item=int, minimum=1),
    "targets": Option((), "Target domains. Empty means each domain of a benchmark in turn."),
    "seeds": Option((1,), "Seeds. Each also decides which images are labeled.", item=int, minimum=0),
}
_TOP_LEVEL_KEYS = ("trainers", "references", *_LISTS, "sources", "settings", "grid", "random")
_TRAINER_KEYS = ("trainer", "label", "config", "settings")

_DISTRIBUTIONS = ("uniform", "log_uniform", "integer")
_NUM_POINTS = Option(1, "Number of points in the random search.", minimum=1, maximum=limits.SWEEP_RUNS)
_SEARCH_SEED = Option(0, "Seed of the random search.", minimum=0)


def read_grid(name: str | Path) -> Grid:
    """Read a sweep's YAML file.

    Args:
        name: The path of the file, or of a shipped sweep such as "configs/sweeps/table1.yaml".

    Returns:
        The sweep's grid. `Grid.runs` expands it into runs.

    Raises:
        SemAlignError: If the file is missing or has an unknown or invalid entry. The message names the file.
    """
    path = find_config(name)
    content = read_yaml(path, only_text=True)
    try:
        return _parse_grid(content)
    except SemAlignError as error:
        raise SemAlignError(f"{path}: {error}") from None


def _parse_grid(content: Mapping[str, Any]) -> Grid:
    _refuse_unknown_keys(content, _TOP_LEVEL_KEYS)
    lists = {key: option.parse(key, content.get(key, option.default)) for key, option in _LISTS.items()}
    trainers = [_parse_trainer(entry) for entry in _as_list(content.get("trainers") or [])]
    trainers += [_reference_row(name) for name in Option((), "").parse("references", content.get("references") or [])]
    sources = [_parse_sources(entry) for entry in _as_list(content.get("sources") or [])]
    random_points = _draw_random_points(_parse_section(content, "random"))
    grid_values = {key: _as_list(values) for key, values in _parse_section(content, "grid").items()}

    required = {"trainers": trainers, "datasets": lists["datasets"], "seeds": lists["seeds"], **grid_values}
    for key, values in required.items():
        if not values:
            raise SemAlignError(f"`{key}` needs at least one entry.")
    if in_both := sorted(grid_values.keys() & random_points[0].keys()):
        raise SemAlignError(f"{in_both[0]} is under both `grid` and `random`. Remove it from one of them.")
    _refuse_unknown_targets(lists["targets"], lists["datasets"])
    settings = _parse_section(content, "settings")
    return Grid(
        trainers, **lists, sources=sources, settings=settings, grid_values=grid_values, random_points=random_points
    )


def _parse_trainer(entry: Any) -> TrainerEntry:
    """Parse an entry of `trainers`: a trainer's name, or a mapping with the keys in `_TRAINER_KEYS`."""
    entry = entry if isinstance(entry, dict) else {"trainer": entry}
    _refuse_unknown_keys(entry, _TRAINER_KEYS)
    trainer, label, config = (Option("", "").parse(key, entry.get(key, "")) for key in ("trainer", "label", "config"))
    if not trainer:
        raise SemAlignError(f"The entry {entry} of `trainers` needs a `trainer`.")
    return TrainerEntry(trainer, label, read_settings(config) if config else {}, _parse_section(entry, "settings"))


def _reference_row(name: str) -> TrainerEntry:
    if name not in REFERENCES:
        raise unknown_name("reference", name, REFERENCES)
    label, settings = REFERENCES[name]
    return TrainerEntry("ERM", label, {}, settings)


def _parse_sources(entry: Any) -> SourceChoice:
    if isinstance(entry, list) and entry:
        return Option((), "").parse("sources", entry)
    if not (isinstance(entry, str) and entry.isdecimal() and int(entry)):
        raise SemAlignError(
            "`sources` takes numbers of source domains, as in [1, 2], or lists of domains, as in "
            f"[[photo], [photo, sketch]]. It cannot take the entry {entry}."
        )
    return int(entry)


def _parse_section(content: Mapping[str, Any], name: str) -> Settings:
    """Return a section of config keys, such as `settings` or `grid`, flattened to dotted keys."""
    section = content.get(name) or {}
    if not isinstance(section, dict):
        raise SemAlignError(f"`{name}` must hold `KEY: value` lines.")
    settings = flatten(section)
    refuse_per_run_keys(settings, f"`{name}`")
    return settings


def _refuse_unknown_keys(content: Mapping[Any, Any], known: Sequence[str]) -> None:
    for key in content:
        if key not in known:
            raise unknown_name("entry", str(key), known)


def _refuse_unknown_targets(targets: Sequence[str], datasets: Sequence[str]) -> None:
    """Refuse a target that no dataset has. This can be checked only if all the datasets are benchmarks."""
    domains_by_dataset = [benchmark_domains(name) for name in datasets]
    known = [domain for domains in domains_by_dataset for domain in domains]
    if all(domains_by_dataset) and (unknown := [name for name in targets if name not in known]):
        raise unknown_name("target of this sweep", unknown[0], known)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _draw_random_points(section: Settings) -> list[Settings]:
    """Draw the points of a random search from the flattened `random` section. Every trainer gets the same points.

    Each key has its own random generator, so adding points or keys does not change the earlier draws.
    """
    if not section:
        return [{}]
    ranges = {key: value for key, value in section.items() if key not in ("points", "seed")}
    if "points" not in section or not ranges:
        raise SemAlignError(
            "`random` needs a number of `points`, and a range such as `OPTIM.LR: {log_uniform: [a, b]}`."
        )
    points: list[Settings] = [{} for _ in range(_NUM_POINTS.parse("points", section["points"]))]
    seed = _SEARCH_SEED.parse("seed", section.get("seed", 0))
    for name, values in ranges.items():
        # Flattening turned `OPTIM.LR: {uniform: [a, b]}` into the name "OPTIM.LR.uniform".
        key, _, distribution = name.rpartition(".")
        if distribution not in _DISTRIBUTIONS:
            key, distribution = name, "choice"
        rng = random.Random(f"{seed} {key}")
        for point in points:
            point[key] = _draw_value(key, distribution, values, rng)
    return points


def _draw_value(key: str, distribution: str, values: Any, rng: random.Random) -> Any:
    if distribution == "choice":
        is_misspelt_distribution = key.rpartition(".")[2].islower()  # config keys are in upper case
        if not (isinstance(values, list) and values) or is_misspelt_distribution:
            raise SemAlignError(
                f"Under `random`, {key} needs a list to choose from, or one of {', '.join(_DISTRIBUTIONS)}."
            )
        return rng.choice(values)
    bounds = Option((), "", item=int if distribution == "integer" else float).parse(key, values)
    if len(bounds) != 2 or bounds[0] > bounds[1] or (distribution == "log_uniform" and bounds[0] <= 0):
        raise SemAlignError(f"The range of {key} is {values}, but it must be [low, high], and above 0 for log_uniform.")
    low, high = bounds
    if distribution == "integer":
        return rng.randint(low, high)
    drawn = (
        rng.uniform(low, high) if distribution == "uniform" else math.exp(rng.uniform(math.log(low), math.log(high)))
    )
    return min(max(float(f"{drawn:.3g}"), low), high)  # three significant digits keep the run's folder name short
