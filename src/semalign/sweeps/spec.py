"""Reading a sweep's YAML file. docs/reproducing.md describes it.

A sweep's `random` section: points drawn from stated ranges, the same for every method.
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
from semalign.sweeps.grid import Grid, SourceChoice, TrainerEntry, benchmarks_domains, refuse_coordinates
from semalign.utils import limits
from semalign.utils.files import read_yaml

_LISTS = {
    "datasets": Option((), "benchmarks' keys, or dataset config files"),
    "labels_per_class": Option((), "for each source domain", item=int, minimum=1),
    "targets": Option((), "empty is every domain of a benchmark"),
    "seeds": Option((1,), "each decides a split", item=int, minimum=0),
}
_ROW_KEYS = ("trainer", "label", "config", "settings")

_RANGES = ("uniform", "log_uniform", "integer")
_POINTS = Option(1, "", minimum=1, maximum=limits.SWEEP_RUNS)
_SEED = Option(0, "", minimum=0)


def read_grid(name: str | Path) -> Grid:
    path = find_config(name)
    content = read_yaml(path, only_text=True)
    try:
        _refuse_other_keys(content, ["trainers", "references", *_LISTS, "sources", "settings", "grid", "random"])
        lists = {key: option.parse(key, content.get(key, option.default)) for key, option in _LISTS.items()}
        rows = [_read_row(entry) for entry in _as_list(content.get("trainers") or [])]
        rows += [_reference(name) for name in Option((), "").parse("references", content.get("references") or [])]
        sources = [_read_sources(entry) for entry in _as_list(content.get("sources") or [])]
        drawn = random_points(_read_section(content, "random"))
        varied = {key: _as_list(values) for key, values in _read_section(content, "grid").items()}
        for key, values in {"trainers": rows, "datasets": lists["datasets"], "seeds": lists["seeds"], **varied}.items():
            if not values:
                raise SemAlignError(f"`{key}` needs at least one entry.")
        if both := sorted(varied.keys() & drawn[0].keys()):
            raise SemAlignError(f"{both[0]} is under both `grid` and `random`. Keep one.")
        domains = [benchmarks_domains(name) for name in lists["datasets"]]
        known = [domain for each in domains for domain in each]
        if all(domains) and (strangers := [name for name in lists["targets"] if name not in known]):
            raise unknown_name("target of this sweep", strangers[0], known)
        settings = _read_section(content, "settings")
        return Grid(rows, **lists, sources=sources, settings=settings, varied=varied, drawn=drawn)
    except SemAlignError as error:
        raise SemAlignError(f"{path}: {error}") from None


def _read_row(entry: Any) -> TrainerEntry:
    entry = entry if isinstance(entry, dict) else {"trainer": entry}
    _refuse_other_keys(entry, _ROW_KEYS)
    trainer, label, config = (Option("", "").parse(key, entry.get(key, "")) for key in _ROW_KEYS[:3])
    if not trainer:
        raise SemAlignError(f"The entry {entry} of `trainers` needs a `trainer`.")
    return TrainerEntry(trainer, label, read_settings(config) if config else {}, _read_section(entry, "settings"))


def _reference(name: str) -> TrainerEntry:
    if name not in REFERENCES:
        raise unknown_name("reference", name, REFERENCES)
    label, settings = REFERENCES[name]
    return TrainerEntry("ERM", label, {}, settings)


def _read_sources(entry: Any) -> SourceChoice:
    if isinstance(entry, list) and entry:
        return Option((), "").parse("sources", entry)
    if not (isinstance(entry, str) and entry.isdecimal() and int(entry)):
        raise SemAlignError(f"`sources` takes numbers of them, or lists as in [[photo], [photo, sketch]], not {entry}.")
    return int(entry)


def _read_section(content: Mapping[str, Any], name: str) -> Settings:
    section = content.get(name) or {}
    if not isinstance(section, dict):
        raise SemAlignError(f"`{name}` must hold `KEY: value` lines.")
    refuse_coordinates(flatten(section), f"`{name}`")
    return flatten(section)


def _refuse_other_keys(content: Mapping[Any, Any], known: Sequence[str]) -> None:
    for key in content:
        if key not in known:
            raise unknown_name("entry", str(key), known)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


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
